"""From trained tensors to saved ones: the merged weights, and the adapter."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from ..checkpoint.checkpoint import Checkpoint
from ..families.architecture import Architecture
from ..families.names import is_bias
from ..files import write_json
from ..lazy import Lazy, Tensors
from ..options import Recipe
from ..results.privacy import public_name
from .student import LORA_A, LORA_B, lora_config

ADAPTER_FOLDER = "adapter"  # never the model's own folder, where it would be applied again on load
_PEFT_WRAPPERS = re.compile(r"\.(modules_to_save|default)")


def adapter_tensors(trained: Mapping[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    """The trained tensors by the model's names, without PEFT's run-time wrappers."""
    return {architecture.decoder_path + _PEFT_WRAPPERS.sub("", name): tensor for name, tensor in trained.items()}


def with_adapter(tensors: Tensors, adapter: Mapping[str, Tensor]) -> Tensors:
    """The tensors with the adapter merged in fp32 and rounded once. In bf16, most of the update would round away."""

    def merge(target: str, name: str) -> Tensor:
        tensor = adapter[name]
        if LORA_A in name:
            tensor = tensors[target].load().float() + adapter[name.replace(LORA_A, LORA_B)] @ tensor
        elif LORA_B in name:
            tensor = tensors[target].load().float() + tensor
        return tensor.to(tensors[target].dtype)

    made = {}
    for name in adapter:
        if LORA_B not in name or is_bias(name):
            target = name.replace(LORA_A, ".").replace(LORA_B, ".")
            entry = tensors[target]
            made[target] = Lazy(entry.shape, entry.dtype, partial(merge, target, name))
    return {**tensors, **made}


def write_adapter(
    folder: Path, checkpoint: Checkpoint, recipe: Recipe, adapter: Mapping[str, Tensor], base: str | None
) -> None:
    folder = folder / ADAPTER_FOLDER
    folder.mkdir(exist_ok=True)
    tensors = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in adapter.items()}
    (folder / "adapter_model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    config = lora_config(checkpoint, recipe).to_dict()
    config |= {"base_model_name_or_path": base and public_name(base), "inference_mode": True}
    write_json(folder / "adapter_config.json", config)
