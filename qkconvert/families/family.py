"""What describes a family of models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

RawConfig = dict[str, Any]  # the keys of a config.json


@dataclass(frozen=True)
class TensorTransform:
    """How one of the target's tensors is made from one of the source's, in the order of these fields."""

    source: str
    rows: tuple[int, int] | None = None
    scale: float = 1
    shift: float = 0
    gate_rows: int = 0  # every this many rows are followed by as many zeros

    def cut_and_scaled(self, source: Tensor) -> Tensor:
        return source[slice(*self.rows or (None,))].float() * self.scale

    def with_gates(self, tensor: Tensor) -> Tensor:
        if not self.gate_rows:
            return tensor
        heads = tensor.unflatten(0, (-1, self.gate_rows))
        return torch.cat([heads, torch.zeros_like(heads)], 1).flatten(0, 1)

    def __call__(self, source: Tensor) -> Tensor:
        return self.with_gates(self.cut_and_scaled(source) + self.shift)


@dataclass(frozen=True)
class Family:
    """The functions take the language model's config."""

    title: str
    # The config of a stock class that has the same arithmetic, and QK-norm. None if this is such a class.
    target: Callable[[PreTrainedConfig], RawConfig] | None = None
    # What a tensor becomes, if not itself. Names are those within the decoder, such as "layers.0.mlp.up_proj.weight".
    derive: Callable[[PreTrainedConfig, str], dict[str, TensorTransform]] = lambda config, name: {}
    has_rope: Callable[[PreTrainedConfig, int], bool] = lambda config, layer: True
    # The most that a query is lengthened after its norm, beyond what RoPE does.
    query_stretch: Callable[[PreTrainedConfig], float] = lambda config: 1.0
    logit_divisor: Callable[[PreTrainedConfig], float] = lambda config: 1.0  # applied to the head's output
    gain_offset: float = 0  # a norm stores its gain less this
    allows_partial_rope: bool = False


class NoTargetError(Exception):
    """This model of the family has no exact form with QK-norm. The text completes "It can't be converted: "."""


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
