"""What a script written for the source gets wrong on the converted model."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch.optim import Optimizer
from transformers import PreTrainedConfig

from ..errors import InputError
from ..files import read_json
from .parts import decoder, is_converted, is_gain, setting, unwrapped
from .stored import stored_names

_LOAD_AGAIN = "Load it with AutoModelForCausalLM, or the Auto class of its task."


def refuse_dropped_norms(model: nn.Module) -> None:
    if not is_converted(model):
        return
    names = [name for name, _ in decoder(model).named_parameters() if is_gain(name)]
    needs_temperature = setting(model, "qk_norm_style") in ("per-head", "cosine")
    if not names or (needs_temperature and not any("temperature" in name for name in names)):
        cause = f"This converted model was loaded as {type(unwrapped(model)).__name__}, which drops its QK-norm."
        raise InputError(cause, _LOAD_AGAIN)


def refuse_mismatched_checkpoint(model: nn.Module, folder: Path) -> None:
    """Converting rewrites q and k, so they go only with their own norms. The weights' names tell, at any step."""
    names = [name for name in stored_names(folder) if "lora_" not in name]
    has_norms = any(is_gain(name) for name, _ in unwrapped(model).named_parameters())
    stores_norms = any(map(is_gain, names))
    if stores_norms and not has_norms:
        cause = f"{folder} has QK-norm, but the model that resumes from it has none, so the norms would be dropped."
        raise InputError(cause, f"Load the model from {folder} too, with AutoModelForCausalLM.")
    if is_converted(model) and ((names and not stores_norms) or _adapts_unconverted_heads(folder)):
        raise InputError(
            f"{folder} is from before the conversion, so resuming from it puts the old q and k under the new norms.",
            "Load the model again, and set resume_from_checkpoint to the converted folder or to a checkpoint saved "
            "since. True takes the last checkpoint in output_dir, which may be an old one.",
        )


def _adapts_unconverted_heads(folder: Path) -> bool:
    """An adapter holds no norms either way, but it names the model that it was trained on."""
    settings, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    if not (settings.is_file() and weights.is_file()):
        return False
    with safe_open(weights, "pt") as tensors:
        if not _any_holds(tensors.keys(), ".q_proj.", ".k_proj.", ".qkv_proj."):
            return False
    if not (base := read_json(settings).get("base_model_name_or_path")):
        return False
    try:
        config, _ = PreTrainedConfig.get_config_dict(base, local_files_only=True)
    except OSError:  # the base has gone, so nothing tells
        return False
    return bool(config) and "qk_norm_ballast" not in config | config.get("text_config", {})


def _any_holds(names: Iterable[str], *parts: str) -> bool:
    return any(part in name for name in names for part in parts)


def refuse_stale_fsdp_policy(model: nn.Module, plugin: Any) -> None:
    """`plugin` is accelerate's, or None. It stops too, but says only that it can't find the class."""
    if plugin is None or not is_converted(model) or plugin.auto_wrap_policy is not transformer_auto_wrap_policy:
        return
    present = {cls.__name__ for module in model.modules() for cls in type(module).__mro__}
    if stale := [name for name in plugin.transformer_cls_names_to_wrap or () if name not in present]:
        raise InputError(
            f"FSDP is told to wrap {stale[0]}, which the converted model doesn't have.",
            f"Set transformer_layer_cls_to_wrap to {_layer_class(model)}, or leave it out.",
        )


def unwrapped_layers_warning(model: nn.Module) -> list[str]:
    """In a loop of one's own, a policy that matches nothing is no error."""
    units = [module for module in model.modules() if isinstance(module, FSDPModule | FullyShardedDataParallel)]
    if len(units) != 1 or not is_converted(model):
        return []
    return [
        "FSDP wraps the whole model as one unit, so every process gathers all of its weights at once. "
        f"If your policy names the source's layers, name {_layer_class(model)} instead."
    ]


def _layer_class(model: nn.Module) -> str:
    return next(type(module).__name__ for module in decoder(model).modules() if "self_attn" in module._modules)


def decayed_gains_warning(model: nn.Module, optimizer: Optimizer) -> list[str]:
    if not is_converted(model):
        return []
    groups = (group for group in optimizer.param_groups if group.get("weight_decay"))
    decayed = {parameter for group in groups for parameter in group["params"] if parameter.requires_grad}
    if not any(is_gain(name) and parameter in decayed for name, parameter in decoder(model).named_parameters()):
        return []
    return [
        "The gains of the QK-norms are under weight decay, which slowly flattens attention. "
        "Put every parameter with q_norm or k_norm in its name in a group with weight_decay=0."
    ]
