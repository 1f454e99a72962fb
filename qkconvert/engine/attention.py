"""What a layer's attention does, recomputed from q and k. Shapes: H heads, T tokens, d head size."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

from .decoder import Layer

_LOGITS_PER_CHUNK = 2**23  # a whole window of 8,192 tokens and 32 heads would take 8.6 GB
_ROUNDING = 1 + 1e-5  # keeps the ceiling a true bound in fp32


def queries_and_keys(layer: Layer, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """As they meet in the dot product, after any norm and RoPE: [H, T, d] each."""
    attention, x = layer.attention, layer.attention_input(hidden)
    q, k = (proj(x).unflatten(-1, (-1, attention.head_dim)) for proj in (attention.q_proj, attention.k_proj))
    if hasattr(attention, "q_norm"):
        q, k = attention.q_norm(q), attention.k_norm(k)
    q, k = apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), *layer.rope(x))
    return q[0], k[0]


def logit_chunks(layer: Layer, q_HTd: Tensor, k_HTd: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For a few queries at a time, their logits [H, queries, keys] and which of those are visible."""
    heads, tokens, dim = q_HTd.shape
    visible = layer.visible(q_HTd[:1])
    step = max(1, min(128, _LOGITS_PER_CHUNK // (heads * tokens)))
    for start in range(0, tokens, step):
        end = min(start + step, tokens)
        grouped = q_HTd[:, start:end].reshape(len(k_HTd), -1, dim) * layer.attention.scaling
        yield (grouped @ k_HTd[:, :end].mT).view(heads, end - start, end), visible[start:end, :end]


def peak_logit(layer: Layer, hidden: Tensor) -> float:
    chunks = logit_chunks(layer, *queries_and_keys(layer, hidden))
    return max(logits.mul_(visible).abs_().max().item() for logits, visible in chunks)


def logit_ceiling(layer: Layer) -> float:
    """The largest logit that any input can give."""
    attention, config = layer.attention, layer.decoder.config
    q = _reach(attention.q_norm, config.num_attention_heads, layer)
    k = _reach(attention.k_norm, config.num_key_value_heads, layer)
    product = q.unflatten(0, (len(k), -1)) * k[:, None]
    return product.max().item() * attention.scaling * layer.decoder.rotary.attention_scaling**2 * _ROUNDING


def _reach(norm: Any, heads: int, layer: Layer) -> Tensor:
    """The greatest length that the norm lets each RoPE pair of each head take: [H, d / 2]."""
    dim = layer.attention.head_dim
    gains = norm(torch.full((1, 1, heads, dim), 2.0**20, device=layer.decoder.device))[0, 0].abs()
    spans_heads = getattr(layer.decoder.config, "qk_norm_style", None) == "full-width"
    return gains.view(heads, 2, -1).amax(1) * (heads * dim if spans_heads else dim) ** 0.5
