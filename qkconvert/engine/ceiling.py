"""The largest logit that any input can give, found by running a layer's own norms."""

from typing import Any

import torch
from torch import Tensor

from .model import Call, Layer

_ROUNDING = 1 + 1e-5  # keeps the ceiling a true bound in fp32


def logit_ceiling(layer: Layer, call: Call) -> float:
    return channel_ceilings(layer, call).max().item()


def channel_ceilings(layer: Layer, call: Call) -> Tensor:
    """The logit of a query and a key that lie wholly in one channel and its partner under RoPE: [heads, head size]."""
    architecture, attention = layer.model.architecture, layer.attention
    cos_d = layer.rotation(call)[0][0, 0]  # at the first position, only what YaRN lengthens by
    rotary_dim = len(cos_d) if architecture.family.has_rope(architecture.text, layer.index) else 0
    q, k = (
        _greatest_lengths(norm, heads, attention.head_dim, layer.model.device)
        for norm, heads in zip(architecture.norms_of(attention), architecture.head_counts, strict=True)
    )
    for lengths in (q, k):
        lengths[:, :rotary_dim] = (
            lengths[:, :rotary_dim].unflatten(1, (2, rotary_dim // 2)).amax(1).repeat(1, 2) * cos_d[:rotary_dim]
        )
    stretch = attention.scaling * architecture.family.query_stretch(architecture.text) * _ROUNDING
    return (q.unflatten(0, (len(k), -1)) * k[:, None]).flatten(0, 1) * stretch


def _greatest_lengths(norm: Any, heads: int, dim: int, device: torch.device) -> Tensor:
    """Each gain, times the length that a vector with an RMS of one has."""
    huge = torch.tensor([2.0**20, -(2.0**20)], device=device).repeat(1, 1, heads, dim // 2)
    spans_heads = heads > 1 and [parameter.shape for parameter in norm.parameters()] == [(heads * dim,)]
    is_stock = not hasattr(norm, "head_dim")  # ours all take the heads apart
    gains = norm(huge.flatten(2) if spans_heads and is_stock else huge).abs().view(heads, dim)
    return gains * (heads * dim if spans_heads else dim) ** 0.5
