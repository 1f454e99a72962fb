"""Find our way in a model that PEFT, torch.compile, DDP, FSDP or DeepSpeed may have wrapped."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from ..errors import InputError
from ..families.names import is_gain
from ..live.replicas import is_distributed

_SHARDERS = ("torch.distributed.fsdp", "deepspeed", "torch_xla")


def unwrapped(model: nn.Module) -> Any:
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise InputError(f"{type(model).__name__} holds no transformers model.", "LogitWatch can watch only those.")


def decoder(model: nn.Module) -> Any:
    """The language model, without any vision tower."""
    return unwrapped(model).get_decoder()


def setting(model: nn.Module, key: str) -> Any:
    config = unwrapped(model).config
    return getattr(config.get_text_config(), key, getattr(config, key, None))


def is_converted(model: nn.Module) -> bool:
    """Whether its config says so. A config keeps this key even under the wrong class, and through every later save."""
    return setting(model, "qk_norm_ballast") is not None


def qk_norms(model: nn.Module) -> list[nn.Module]:
    """The modules, because FSDP 1 may have flattened their parameters away."""
    return [module for name, module in decoder(model).named_modules() if is_gain(name)]


def is_sharded(model: nn.Module) -> bool:
    """Whether its weights or its optimizer's state are split between processes."""
    classes = {type(module) for module in model.modules()}
    if any(base.__module__.startswith(_SHARDERS) for cls in classes for base in cls.__mro__):
        return True
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def device_of(model: nn.Module) -> torch.device:
    """Where this process computes. Sharded weights may rest on the CPU between passes."""
    device = next(model.parameters()).device
    if device.type == "cpu" and is_distributed() and "gloo" not in dist.get_backend():
        return torch.accelerator.current_accelerator() or device
    return device


def is_first_process() -> bool:
    return not is_distributed() or dist.get_rank() == 0


def is_on_one_node() -> bool:
    """torchrun and DeepSpeed each have a variable for the processes of a node."""
    local = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1
    return not is_distributed() or int(local) == dist.get_world_size()


def largest_of_all_processes(values: Tensor) -> Tensor:
    """Every process must call this together, with values of one shape."""
    if is_distributed():
        dist.all_reduce(values, dist.ReduceOp.MAX)
    return values


def is_true_anywhere(flag: bool, device: torch.device) -> bool:
    """Every process must call this together."""
    return bool(largest_of_all_processes(torch.tensor(int(flag), device=device)))
