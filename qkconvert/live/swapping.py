"""Turn a loaded model into its converted class in place, or leave it exactly as it was."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..errors import InputError
from ..families.architecture import Architecture
from ..families.names import is_output_bias
from . import internals
from .checks import PATCH_FIRST
from .kernels import is_kernel, keep_kernel_forward

# In the config of a model whose class has an `o_proj.bias` that its source lacked.
UNUSED_OUTPUT_BIAS = "qk_norm_unused_output_bias"


@contextmanager
def turning_into(model: PreTrainedModel, target: Architecture, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Give the model its target's class and the `tensors` that change. All is undone if the block raises.

    Modules and parameters that the target has too keep their identity.
    """
    twin = target.skeleton
    twin.config.dtype = model.config.dtype
    if _has_output_bias(twin) and not _has_output_bias(model):
        setattr(twin.config, UNUSED_OUTPUT_BIAS, True)

    with ExitStack() as undo:
        for module in model.modules():
            undo.enter_context(internals.restored_on_failure(module))
        undo.enter_context(_values_restored_on_failure(model, tensors))

        _become(model, twin)
        _assign(model, tensors)
        internals.forget_weight_conversions(model)
        model.name_or_path = ""  # or PEFT would record the source as the base of adapters trained from here on
        torch.clear_autocast_cache()  # it may hold casts of the old q and k
        if all(parameter.numel() for parameter in model.parameters()):  # ZeRO 3's can't run before it is wrapped
            _prove_norms_run(model, target)
        yield


def _has_output_bias(model: nn.Module) -> bool:
    return any(is_output_bias(name) for name, _ in model.named_parameters())


@contextmanager
def _values_restored_on_failure(model: nn.Module, changing: Mapping[str, Tensor]) -> Iterator[None]:
    parameters = [parameter for name, parameter in model.named_parameters() if name in changing]
    values = [parameter.detach().to("cpu", copy=True) for parameter in parameters]
    try:
        yield
    except BaseException:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.detach().copy_(value)
        raise


def _assign(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    present = dict(model.named_parameters(remove_duplicate=False))
    for name in tensors.keys() - present.keys():  # biases that the source lacked
        linear: Any = model.get_submodule(name.removesuffix(".bias"))
        linear.bias = nn.Parameter(linear.weight.new_empty(len(tensors[name])), linear.weight.requires_grad)
    for name, parameter in model.named_parameters():
        if name in tensors:
            parameter.detach().copy_(tensors[name])


def _become(module: Any, twin: Any) -> None:
    """Take the twin's config, class and children."""
    if is_kernel(type(module)):
        return
    keep_kernel_forward(module, twin)
    if "config" in vars(twin):
        # A vision tower may have kernels of its own.
        internals.set_attention_kernel(twin.config, internals.attention_kernel(module.config))
        internals.set_experts_kernel(twin.config, internals.experts_kernel(module.config))
        module.config = twin.config
    if type(module) is not type(twin):
        _take_class(module, twin)

    like = next(module.parameters(), None)
    own = dict(module.named_children())
    children = {}  # in the order that a reloaded model has
    for name, child in twin.named_children():
        if name in own:
            _become(own[name], child)
            children[name] = own[name]
        elif like is not None:  # a norm, or a part of a fused projection
            new = copy.deepcopy(child).to_empty(device=like.device).to(like.dtype)
            children[name] = new.train(module.training).requires_grad_(like.requires_grad)
    internals.set_children(module, children)


def _take_class(module: Any, twin: nn.Module) -> None:
    """The module keeps its state and its mode, and takes the settings that the new class expects."""
    module.__class__ = type(twin)
    for name, value in vars(twin).items():
        is_mode = name in ("training", "gradient_checkpointing")
        is_setting = isinstance(value, int | float | None) and not name.startswith("_") and not is_mode
        if is_setting or name not in vars(module):
            vars(module)[name] = value
    internals.copy_class_tables(module, twin)
    internals.rebind_hooked_forward(module)


def _prove_norms_run(model: PreTrainedModel, target: Architecture) -> None:
    waiting = set()
    with ExitStack() as stack:
        for layer in target.layers_of(model):
            for norm in target.norms_of(layer.self_attn):
                waiting.add(norm)
                stack.enter_context(norm.register_forward_hook(lambda module, *_: waiting.discard(module)))
        stack.enter_context(_eager_kernels(model))
        stack.enter_context(evaluating(model))
        ids = torch.zeros(1, 2, dtype=torch.long, device=model.get_input_embeddings().weight.device)
        model(ids, use_cache=False)
    if waiting:
        raise InputError("Another library has replaced the model's forward, so the norms would not run.", PATCH_FIRST)


@contextmanager
def _eager_kernels(model: PreTrainedModel) -> Iterator[None]:
    """The user's own may need a device or a dtype that the model doesn't have yet."""
    config = model.config.get_text_config()
    attention, experts = internals.attention_kernel(config), internals.experts_kernel(config)
    internals.set_attention_kernel(config, "eager")
    internals.set_experts_kernel(config, "eager")
    try:
        yield
    finally:
        internals.set_attention_kernel(config, attention)
        internals.set_experts_kernel(config, experts)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run without gradients, and without dropout, which would move the random state."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()  # casts made without gradients must not serve the next step
        for module, training in modes.items():
            module.training = training
