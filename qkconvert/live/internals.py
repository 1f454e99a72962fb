"""The private attributes of torch, transformers and accelerate that live models need. test_internals.py names each."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.integrations import deepspeed

# What transformers works out from the class when it builds a module, and keeps on the instance.
_CLASS_TABLES = (
    "_kernel_funcs",  # under torch.compile, the old class's RoPE function would recurse forever
    "_no_split_modules",  # the layers that FSDP wraps
    "_tp_plan",
    "_ep_plan",
)


def attention_kernel(config: PreTrainedConfig) -> str:
    """The name of the attention function, such as "sdpa"."""
    return config._attn_implementation


def set_attention_kernel(config: PreTrainedConfig, name: str) -> None:
    """Unlike `set_attn_implementation`, this leaves sub-configs alone and doesn't ask whether the kernel can run."""
    config._attn_implementation_internal = name


def experts_kernel(config: PreTrainedConfig) -> str:
    return config._experts_implementation


def set_experts_kernel(config: PreTrainedConfig, name: str) -> None:
    config._experts_implementation_internal = name


def copy_class_tables(module: nn.Module, twin: nn.Module) -> None:
    for name in _CLASS_TABLES:
        if name in vars(twin):
            setattr(module, name, getattr(twin, name))


def forget_weight_conversions(model: nn.Module) -> None:
    """A Mixtral's would save the experts under names that its new class doesn't load."""
    vars(model).pop("_weight_conversions", None)


def is_offloaded(module: nn.Module) -> bool:
    hook = getattr(module, "_hf_hook", None)
    return any(getattr(part, "offload", False) for part in getattr(hook, "hooks", [hook]))


def rebind_hooked_forward(module: Any) -> None:
    """Under a device_map, accelerate's hook keeps the old class's forward, which would skip the norms."""
    if inspect.ismethod(vars(module).get("_old_forward")):
        module._old_forward = MethodType(type(module).forward, module)


def set_children(module: nn.Module, children: dict[str, Any]) -> None:
    """Replace all of a module's children, in this order."""
    module._modules = children


@contextmanager
def restored_on_failure(module: nn.Module) -> Iterator[None]:
    """Put back a module's class, attributes, children and parameters, though not the parameters' values."""
    cls = type(module)
    attributes = vars(module) | {"_modules": dict(module._modules), "_parameters": dict(module._parameters)}
    try:
        yield
    except BaseException:
        module.__class__ = cls
        vars(module).clear()
        vars(module).update(attributes)
        raise


@contextmanager
def building_whole_models() -> Iterator[None]:
    """Once ZeRO 3 is set up, transformers shards each model that is built, even one without weights."""
    with mock.patch.object(deepspeed, "_hf_deepspeed_config_weak_ref", None):
        yield


def whole_shape(parameter: nn.Parameter) -> torch.Size:
    """ZeRO 3 leaves a parameter empty."""
    return getattr(parameter, "ds_shape", parameter.shape)


def rebuild_reducer(ddp: Any) -> None:
    """Make DDP average the parameters that its module has now. Unpickling is DDP's own way to do that."""
    ddp.reducer._remove_autograd_hooks()
    ddp.__setstate__(dict(vars(ddp)))
    ddp._has_rebuilt_buckets = ddp._static_graph_delay_allreduce_enqueued = False
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
