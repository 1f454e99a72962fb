"""From trained tensors to saved ones: the merged weights, and the adapter."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from ..checkpoint.folder import Checkpoint
from ..files import write_json
from ..names import layer_prefix
from ..options import Recipe
from .student import lora_config

ADAPTER_FOLDER = "adapter"  # never the model's own folder, where it would be applied again on load


def adapter_tensors(trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By the model's tensor names, without PEFT's run-time wrappers."""
    return {f"model.{name}".replace(".modules_to_save", "").replace(".default", ""): t for name, t in trained.items()}


def merged_layer(checkpoint: Checkpoint, adapter: Mapping[str, Tensor], layer: int) -> dict[str, Tensor]:
    """Merged in fp32 and rounded once; in bf16, most of the update would round away."""
    merged = {}
    for name, tensor in adapter.items():
        if not name.startswith(layer_prefix(layer)) or ".lora_B." in name:
            continue
        target = name.replace(".lora_A.", ".")
        if target != name:
            tensor = checkpoint.weights.read(target).float() + adapter[name.replace(".lora_A.", ".lora_B.")] @ tensor
        merged[target] = tensor.to(checkpoint.weights.dtype(target))
    return merged


def write_adapter(
    folder: Path, checkpoint: Checkpoint, recipe: Recipe, adapter: Mapping[str, Tensor], base: str | None
) -> None:
    folder = folder / ADAPTER_FOLDER
    folder.mkdir(exist_ok=True)
    tensors = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in adapter.items()}
    (folder / "adapter_model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    config = lora_config(checkpoint, recipe).to_dict() | {"base_model_name_or_path": base, "inference_mode": True}
    write_json(folder / "adapter_config.json", config | {"target_modules": sorted(config["target_modules"])})
