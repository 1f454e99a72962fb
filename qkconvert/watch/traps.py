"""What a script written for the source gets wrong on the converted model."""

from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from transformers import PreTrainedConfig

from ..errors import InputError
from ..families.names import is_gain, is_qk_projection
from ..families.refusals import LOAD_WITH_AUTO
from ..files import read_json
from ..results.record import RECORD_FILE
from .checkpoints import stored_names
from .parts import decoder, is_converted, qk_norms, setting, unwrapped


def refuse_dropped_norms(model: nn.Module) -> None:
    if not is_converted(model):
        return
    norms = qk_norms(model)
    needs_temperature = setting(model, "qk_norm_style") in ("per-head", "cosine")
    if not norms or (needs_temperature and not any(hasattr(norm, "temperature") for norm in norms)):
        cause = f"This converted model was loaded as {type(unwrapped(model)).__name__}, which drops its QK-norm."
        raise InputError(cause, LOAD_WITH_AUTO)


def refuse_mismatched_checkpoint(model: nn.Module, folder: Path) -> None:
    """Converting rewrites q and k, so they go only with their own norms. The weights' names tell, at any step."""
    names = stored_names(folder)
    stores_norms = any(map(is_gain, names))
    if stores_norms and not _has_any_norm(model):
        raise norms_would_be_dropped(folder)
    has_old_weights = any(map(is_qk_projection, names)) and not stores_norms and not _holds_adapter(folder)
    if is_converted(model) and (has_old_weights or _adapts_unconverted_heads(folder)):
        raise InputError(
            f"{folder} is from before the conversion, so resuming from it puts the old q and k under the new norms.",
            "Load the model again, and set resume_from_checkpoint to the converted folder or to a checkpoint saved "
            "since. True takes the last checkpoint in output_dir, which may be an old one.",
        )


def refuse_rescued_reference(reference: nn.Module | None) -> None:
    """DPO and its like load their reference model from the policy's path, which would change their objective."""
    folder = Path(getattr(getattr(reference, "config", None), "name_or_path", ""))
    if reference is not None and (folder / RECORD_FILE).is_file():
        resume = read_json(folder / RECORD_FILE).get("resume") or {}
        if resume.get("has_reference"):
            raise InputError(
                f"The reference model is {folder}, the run's own rescued model, so training would have another aim.",
                "Load the model that the run began from, as before, and resume with LogitWatch(rescue=True).",
            )


def norms_would_be_dropped(folder: Path) -> InputError:
    cause = f"{folder} has QK-norm, but the model that resumes from it has none, so the norms would be dropped."
    line = f'model = AutoModelForCausalLM.from_pretrained("{folder}")'
    return InputError(cause, f"Load the model from {folder} too: {line}")


def _has_any_norm(model: nn.Module) -> bool:
    """A vision tower's count too, as they do among the stored names."""
    return any(is_gain(name) for name, _ in unwrapped(model).named_modules())


def _holds_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def _adapts_unconverted_heads(folder: Path) -> bool:
    """An adapter holds no norms either way, but it names the model that it was trained on."""
    weights = folder / "adapter_model.safetensors"
    if not (_holds_adapter(folder) and weights.is_file()):
        return False
    with safe_open(weights, "pt") as tensors:
        if not any(map(is_qk_projection, tensors.keys())):
            return False
    base = read_json(folder / "adapter_config.json").get("base_model_name_or_path")
    if not base:
        return False
    try:
        config, _ = PreTrainedConfig.get_config_dict(base, local_files_only=True)
    except OSError:  # the base has gone, so nothing tells
        return False
    return bool(config) and "qk_norm_ballast" not in config | config.get("text_config", {})


def refuse_stale_fsdp_policy(model: nn.Module, plugin: Any) -> None:
    """`plugin` is accelerate's, or None. It stops too, but says only that it can't find the class."""
    if plugin is None or not is_converted(model) or plugin.auto_wrap_policy is not transformer_auto_wrap_policy:
        return
    present = {cls.__name__ for module in model.modules() for cls in type(module).__mro__}
    for name in plugin.transformer_cls_names_to_wrap or ():
        if name not in present:
            raise InputError(
                f"FSDP is told to wrap {name}, which the converted model doesn't have.",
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
    layers = (module for module in decoder(model).modules() if "self_attn" in dict(module.named_children()))
    return type(next(layers)).__name__
