"""The attention function that transformers' layers call here. It shows q and k as they meet, to whoever asks.

No mask or matrix of logits is ever held for a whole window. Shapes: B windows, H heads, K key heads, T tokens.
"""

import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "qkconvert"
_QUERIES_PER_CHUNK = 512
_LOGITS_PER_CHUNK = 2**23  # a whole window of 8,192 tokens and 32 heads would take 8.6 GB


class Mask:
    """Which keys a query sees, by the model's own rule, worked out for a few queries at a time."""

    def __init__(self, **rule: Any) -> None:
        self._rule, self._window = rule, rule.get("local_size")

    @property
    def is_causal(self) -> bool:
        within_window = self._window is None or self._rule["kv_length"] < self._window
        return bool(self._rule["allow_is_causal_skip"] and within_window)

    def keys_for(self, queries: slice) -> slice:
        return slice(max(0, queries.start - self._window) if self._window else 0, queries.stop)

    def visible(self, queries: slice, keys: slice) -> Tensor:
        part = {"q_offset": queries.start, "q_length": queries.stop - queries.start}
        part |= {"kv_offset": keys.start, "kv_length": keys.stop - keys.start}
        return sdpa_mask(**self._rule | part | {"batch_size": 1, "allow_is_causal_skip": False})[0, 0]

    def chunks(self, size: int) -> Iterator[tuple[slice, slice, Tensor]]:
        """Queries, the keys that they may see, and which of those each does."""
        tokens = self._rule["q_length"]
        for start in range(0, tokens, size):
            queries = slice(start, min(start + size, tokens))
            keys = self.keys_for(queries)
            yield queries, keys, self.visible(queries, keys)


class Chunked(Protocol):
    def chunks(self, size: int) -> Iterator[tuple[slice, slice, Tensor]]:
        """Queries, the keys that they may see, and which of those each does."""


@dataclass(frozen=True)
class AttentionInputs:
    """One window's queries and keys, after any norm and RoPE. Those of a whole batch have its dimension in front."""

    q_HTd: Tensor
    k_KTd: Tensor
    scaling: float
    mask: Chunked

    def logit_chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """For a few queries at a time, their logits [H, queries, keys] and which of those are visible."""
        heads, key_heads = self.q_HTd.shape[:-2], self.k_KTd.shape[:-2]
        tokens, dim = self.k_KTd.shape[-2:]
        size = max(1, min(128, _LOGITS_PER_CHUNK // (heads.numel() * tokens)))
        for queries, keys, visible in self.mask.chunks(size):
            grouped = self.q_HTd[..., queries, :].reshape(*key_heads, -1, dim) * self.scaling
            logits = grouped @ self.k_KTd[..., keys, :].mT
            yield logits.view(*heads, *visible.shape[-2:]), visible

    def logit_ranges(self) -> Tensor:
        """Each query's lowest and highest logit, as [2, H, T]. They are zero for a query that sees no key."""
        ranges = []
        for logits, visible in self.logit_chunks():
            low = logits.masked_fill_(~visible, torch.inf).amin(-1)
            high = logits.masked_fill_(~visible, -torch.inf).amax(-1)
            ranges.append(torch.stack([low, high]).where(visible.any(-1), 0))
        return torch.cat(ranges, -1)

    def peak(self) -> Tensor:
        return self.logit_ranges().abs().max()


Observer = Callable[[AttentionInputs], object]
# For the layer that is running: what to multiply its queries by, as [H, 1, d], and whom to show them.
running: ContextVar[tuple[Tensor | None, Observer | None]] = ContextVar("running", default=(None, None))


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Mask, scaling: float | None = None, **options: Any
) -> tuple[Tensor, None]:
    (cooling, observe), mask, scaling = running.get(), attention_mask, scaling or q.shape[-1] ** -0.5
    if cooling is not None:
        q = q * cooling.to(q.dtype)
    if observe:
        for q_HTd, k_KTd in zip(q, k, strict=True):
            observe(AttentionInputs(q_HTd, k_KTd, scaling, mask))

    def kernel(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
        if options.get("softcap") is not None or options.get("s_aux") is not None:  # SDPA has neither
            visible = mask.visible(*[slice(0, q.shape[2])] * 2) if visible is None else visible
            eager = sys.modules[type(module).__module__].eager_attention_forward
            return eager(module, q, k, v, torch.where(visible, 0, -torch.inf), scaling=scaling, **options)[0]
        groups = q.shape[1] // k.shape[1]
        if q.device.type != "cpu":  # with grouped keys in fp32, CUDA falls back to building the whole matrix
            k, v, groups = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1), 1
        plain: Any = SimpleNamespace(num_key_value_groups=groups, is_causal=True)
        return sdpa_attention_forward(plain, q, k, v, visible, scaling=scaling)[0]

    if mask.is_causal:
        return kernel(q, k, v, None), None
    chunks = mask.chunks(_QUERIES_PER_CHUNK)
    parts = [kernel(q[:, :, asked], k[:, :, keys], v[:, :, keys], seen[None, None]) for asked, keys, seen in chunks]
    return torch.cat(parts, 1), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, Mask)
