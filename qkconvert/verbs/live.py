"""Turn a loaded model into its converted class in place, or leave it exactly as it was."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from ..checkpoint.config import skeleton
from ..errors import InputError
from ..families.table import UNQUANTISED, refuse_unconvertible

_PATCH_FIRST = "Patch the plain model first, and wrap it afterwards."
_NORMS = ("q_norm", "k_norm")


def check_patchable(model: Any) -> None:
    if hasattr(model, "peft_config") or any("peft." in type(m).__module__ for m in _modules(model)):
        raise InputError(
            "The model has PEFT adapters.", "Merge them with merge_and_unload, or patch before adding them."
        )
    if not isinstance(model, PreTrainedModel):
        raise InputError(f"patch needs a transformers model, not {type(model).__name__}.", _PATCH_FIRST)
    if getattr(model, "is_quantized", False) or getattr(model.config, "quantization_config", None):
        raise InputError("The model is quantised.", UNQUANTISED)
    refuse_unconvertible(model.config.to_dict(), "The model")
    if any(p.is_meta for p in model.parameters()) or any(_is_offloaded(module) for module in model.modules()):
        remedy = "Load it without offloading, or use qkconvert.convert, which holds one layer at a time."
        raise InputError("Some of the model's weights are offloaded or not loaded.", remedy)
    if any(type(p) is not nn.Parameter or not p.is_floating_point() or not p.numel() for p in model.parameters()):
        raise InputError("The model's weights are sharded or quantised.", _PATCH_FIRST)
    stock = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    if type(model) is not stock:
        cause = f"patch needs a stock causal language model, not {type(model).__name__}."
        raise InputError(cause, "Load it with AutoModelForCausalLM.")
    expected = {name: type(module) for name, module in skeleton(model.config).named_modules()}
    found = {name: type(module) for name, module in model.named_modules()}
    if odd := sorted(name for name in expected.keys() | found.keys() if expected.get(name) is not found.get(name)):
        raise InputError(f"The module {odd[0]} has been replaced, added or removed.", _PATCH_FIRST)


def _modules(model: Any) -> Iterator[nn.Module]:
    return model.modules() if isinstance(model, nn.Module) else iter(())


def _is_offloaded(module: nn.Module) -> bool:
    hook = getattr(module, "_hf_hook", None)
    return any(getattr(part, "offload", False) for part in getattr(hook, "hooks", [hook]))


@torch.no_grad()
def install(model: PreTrainedModel, config: PreTrainedConfig, tensors: Mapping[str, Tensor]) -> None:
    """Modules and parameters keep their identity, so hooks, flags and optimisers stay attached."""
    config._attn_implementation = model.config._attn_implementation
    config._experts_implementation = model.config._experts_implementation
    config.dtype = model.config.dtype
    twin = skeleton(config)
    changed = {name: parameter for name, parameter in model.named_parameters() if name in tensors}
    with _all_or_nothing(model, changed):
        for name, module in list(model.named_modules()):
            _become(module, twin.get_submodule(name), config)
        for layer, twin_layer in zip(model.model.layers, twin.model.layers, strict=True):
            _add_norms(layer.self_attn, twin_layer.self_attn)
        for name, parameter in model.named_parameters():
            if name in tensors:
                parameter.copy_(tensors[name])
        vars(model).pop("_weight_conversions", None)  # a Mixtral's would save the experts under names that don't reload
        model.name_or_path = ""  # or PEFT would record the source as the base of adapters trained from here on
        _prove_norms_run(model)


@contextmanager
def _all_or_nothing(model: nn.Module, changed: dict[str, nn.Parameter]) -> Iterator[None]:
    values = {name: parameter.detach().to("cpu", copy=True) for name, parameter in changed.items()}
    states = [
        (
            module,
            type(module),
            vars(module) | {"_modules": dict(module._modules), "_parameters": dict(module._parameters)},
        )
        for module in model.modules()
    ]
    try:
        yield
    except BaseException:
        for module, cls, attributes in states:
            module.__class__ = cls
            vars(module).clear()
            vars(module).update(attributes)
        for name, parameter in changed.items():
            parameter.copy_(values[name])
        raise


def _become(module: Any, twin: nn.Module, config: PreTrainedConfig) -> None:
    """Take the twin's class, and the attributes that this class expects."""
    if type(module) is type(twin):
        return
    module.__class__ = type(twin)
    vars(module).update(vars(twin) | vars(module))
    if "config" in vars(module):
        module.config = config
    if "_kernel_funcs" in vars(twin):  # under torch.compile, the old class's RoPE function would recurse for ever
        module._kernel_funcs = vars(twin)["_kernel_funcs"]
    # Under a device_map, accelerate's hook has kept the old class's forward, which would skip the norms.
    if inspect.ismethod(vars(module).get("_old_forward")):
        module._old_forward = MethodType(type(twin).forward, module)


def _add_norms(attention: Any, twin: Any) -> None:
    like = attention.q_proj.weight
    for name in _NORMS:
        norm = getattr(twin, name).to_empty(device=like.device).to(like.dtype)
        setattr(attention, name, norm.train(attention.training).requires_grad_(like.requires_grad))


def _prove_norms_run(model: PreTrainedModel) -> None:
    norms = [getattr(layer.self_attn, name) for layer in model.model.layers for name in _NORMS]
    ran: set[nn.Module] = set()
    hooks = [norm.register_forward_hook(lambda module, *_: ran.add(module)) for norm in norms]
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()  # so that dropout leaves the random state alone
        model(torch.zeros(1, 2, dtype=torch.long, device=model.get_input_embeddings().weight.device), use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    if len(ran) < len(norms):
        raise InputError("Another library has replaced the model's forward, so the norms would not run.", _PATCH_FIRST)
