"""Turn a loaded model into its converted class in place, or leave it exactly as it was."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..checkpoint.config import without_target
from ..checkpoint.location import Location, locate
from ..errors import InputError
from ..families.architecture import Architecture
from ..families.refusals import UNQUANTIZED, refuse_unconvertible, text_type
from ..families.table import TARGETS

_PATCH_FIRST = "Patch the plain model first, and wrap it afterwards."


def check_patchable(model: Any, may_have_norms: bool) -> Architecture:
    if hasattr(model, "peft_config") or any("peft." in type(m).__module__ for m in _modules(model)):
        raise InputError(
            "The model has PEFT adapters.", "Merge them with merge_and_unload, or patch before adding them."
        )
    if not isinstance(model, PreTrainedModel):
        raise InputError(f"patch needs a transformers model, not {type(model).__name__}.", _PATCH_FIRST)
    if getattr(model, "is_quantized", False) or getattr(model.config, "quantization_config", None):
        raise InputError("The model is quantized.", UNQUANTIZED)
    if not (may_have_norms and text_type(model.config.to_dict(), "The model") in TARGETS):
        refuse_unconvertible(model.config.to_dict(), "The model")
    if any(p.is_meta for p in model.parameters()) or any(_is_offloaded(module) for module in model.modules()):
        remedy = "Load it without offloading, or use qkconvert.convert, which holds one layer at a time."
        raise InputError("Some of the model's weights are offloaded or not loaded.", remedy)
    if any(type(p) is not nn.Parameter or not p.is_floating_point() or not p.numel() for p in model.parameters()):
        raise InputError("The model's weights are sharded or quantized.", _PATCH_FIRST)
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    with without_target("The model"):
        architecture = Architecture(config)
    if type(model) is not type(architecture.skeleton):
        cause = f"patch needs a stock class, not {type(model).__name__}."
        raise InputError(cause, f"Load it with {architecture.task.auto_class}.")
    if architecture.head:
        config.tie_word_embeddings = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    expected = {name: type(module) for name, module in architecture.skeleton.named_modules()}
    found = {name: type(module) for name, module in model.named_modules()}
    if odd := sorted(name for name in expected.keys() | found.keys() if expected.get(name) is not found.get(name)):
        raise InputError(f"The module {odd[0]} has been replaced, added or removed.", _PATCH_FIRST)
    return architecture


def split_processor(given: Any) -> tuple[Any, Any]:
    """The processor, if that is what was given, and the tokenizer."""
    return (given, getattr(given, "tokenizer", given)) if hasattr(given, "image_processor") else (None, given)


def origins(*loaded: Any) -> list[Location]:
    """Where these were loaded from, as far as it is still there."""
    found = []
    for name in dict.fromkeys(filter(None, (each.name_or_path for each in loaded))):
        with suppress(InputError):
            found.append(locate(name))
    return found


def _modules(model: Any) -> Iterator[nn.Module]:
    return model.modules() if isinstance(model, nn.Module) else iter(())


def _is_offloaded(module: nn.Module) -> bool:
    hook = getattr(module, "_hf_hook", None)
    return any(getattr(part, "offload", False) for part in getattr(hook, "hooks", [hook]))


@torch.no_grad()
def turn_into(model: PreTrainedModel, target: Architecture, tensors: Mapping[str, Tensor]) -> None:
    """`tensors` are those that change. Modules and parameters that the target has too keep their identity."""
    twin = target.skeleton
    twin.config._experts_implementation = model.config._experts_implementation
    twin.config.dtype = model.config.dtype
    changed = {name: parameter for name, parameter in model.named_parameters() if name in tensors}
    with _all_or_nothing(model, changed):
        _become(model, twin)
        for name in tensors.keys() - dict(model.named_parameters(remove_duplicate=False)):  # biases that it lacked
            linear: Any = model.get_submodule(name.removesuffix(".bias"))
            linear.bias = nn.Parameter(linear.weight.new_empty(len(tensors[name])), linear.weight.requires_grad)
        for name, parameter in model.named_parameters():
            if name in tensors:
                _set(parameter, tensors[name])
        vars(model).pop("_weight_conversions", None)  # a Mixtral's would save the experts under names that don't reload
        model.name_or_path = ""  # or PEFT would record the source as the base of adapters trained from here on
        _prove_norms_run(model, target)


def _set(parameter: nn.Parameter, value: Tensor) -> None:
    if parameter.shape != value.shape:  # q_proj gains rows where the target gates its attention
        parameter.data, parameter.grad = parameter.new_empty(value.shape), None
    parameter.copy_(value)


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
            _set(parameter, values[name])
        raise


def _become(module: Any, twin: Any) -> None:
    """Take the twin's class and children, and the attributes that this class expects."""
    if "config" in vars(twin):
        twin.config._attn_implementation_internal = module.config._attn_implementation  # a tower may have its own
        module.config = twin.config
    if type(module) is not type(twin):
        _take_class(module, twin)
    like, own = next(module.parameters(), None), dict(module.named_children())
    for name, child in twin.named_children():
        if name in own:
            _become(own[name], child)
        elif like is not None:  # a norm, or a part of a fused projection
            own[name] = child.to_empty(device=like.device).to(like.dtype)
            own[name].train(module.training).requires_grad_(like.requires_grad)
    module._modules = {name: own[name] for name in twin._modules}  # in the order that a reloaded model has


def _take_class(module: Any, twin: nn.Module) -> None:
    module.__class__ = type(twin)
    settings = {name: value for name, value in vars(twin).items() if isinstance(value, int | float | None)}
    kept = {name: vars(module)[name] for name in ("training", "gradient_checkpointing") if name in vars(module)}
    vars(module).update(vars(twin) | vars(module) | {k: v for k, v in settings.items() if k[0] != "_"} | kept)
    if "_kernel_funcs" in vars(twin):  # under torch.compile, the old class's RoPE function would recurse for ever
        module._kernel_funcs = vars(twin)["_kernel_funcs"]
    # Under a device_map, accelerate's hook has kept the old class's forward, which would skip the norms.
    if inspect.ismethod(vars(module).get("_old_forward")):
        module._old_forward = MethodType(type(twin).forward, module)


def _prove_norms_run(model: PreTrainedModel, target: Architecture) -> None:
    norms = [norm for layer in target.layers_of(model) for norm in target.norms_of(layer.self_attn)]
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
