"""Find our way in a model that PEFT, torch.compile, DDP or FSDP may have wrapped."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..errors import InputError

NORMS = ("q_norm", "k_norm")


def unwrapped(model: nn.Module) -> Any:
    found = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if found is None:
        raise InputError(f"{type(model).__name__} holds no transformers model.", "LogitWatch can watch only those.")
    return found


def decoder(model: nn.Module) -> nn.Module:
    """The language model, without any vision tower."""
    return unwrapped(model).get_decoder()


def setting(model: nn.Module, key: str) -> Any:
    config = unwrapped(model).config
    return getattr(config.get_text_config(), key, getattr(config, key, None))


def is_converted(model: nn.Module) -> bool:
    """A config keeps this key even under the wrong class, and through every later save."""
    return setting(model, "qk_norm_ballast") is not None


def is_gain(name: str) -> bool:
    return any(part in NORMS for part in name.split("."))


def is_first_process() -> bool:
    return not _is_distributed() or dist.get_rank() == 0


def largest_of_all_processes(values: Tensor) -> Tensor:
    """Every process must call this together."""
    if _is_distributed():
        dist.all_reduce(values, dist.ReduceOp.MAX)
    return values


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
