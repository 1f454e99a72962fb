"""Which keys each query sees, however the attention kernel was told. Shapes: B rows, H heads, Q queries, K keys."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from ..live.internals import attention_kernel

Visible = Callable[[slice], Tensor]  # for some of the queries: [B or 1, H or 1, queries, K]

_HIDDEN = -1e4  # the mildest value that is used to hide a key in an additive mask


@dataclass(frozen=True)
class BatchMask:
    """A training batch's mask, in the form that `AttentionInputs` takes. Padding sees no key."""

    visible: Visible
    queries: int

    def chunks(self, size: int) -> Iterator[tuple[slice, slice, Tensor]]:
        for start in range(0, self.queries, size):
            queries = slice(start, min(start + size, self.queries))
            visible_BHQK = self.visible(queries)
            own_key = visible_BHQK.shape[-1] - self.queries + start  # of the first query
            is_real_BHQ = visible_BHQK.diagonal(own_key, -2, -1)  # a real token sees itself
            visible_BHQK = visible_BHQK & is_real_BHQ[..., None]

            needed_K = visible_BHQK.flatten(0, 2).any(0)
            needed_K[own_key] = True
            first, last = needed_K.nonzero()[[0, -1], 0].tolist()
            keys = slice(first, last + 1)
            yield queries, keys, visible_BHQK[..., keys]


def visibility(attention: Any, q: Tensor, k: Tensor, mask: Any, options: Mapping[str, Any]) -> Visible:
    """Read the arguments of one call to an attention function. Only the rows that are asked for are ever built."""
    if isinstance(mask, BlockMask):
        return lambda rows: _flex_rows(mask, rows, q, k)
    if mask is not None and mask.ndim == 4:
        return lambda rows: _as_boolean(mask[:, :, rows, : k.shape[2]])

    # SDPA goes without a mask only for plain attention. Flash attention always does, and reads the options instead.
    is_flash = "flash" in str(attention_kernel(attention.config))
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(attention, "is_causal", True)
    keys_K = torch.arange(k.shape[2], device=k.device)
    window = _window(options.get("sliding_window") if is_flash else None, len(keys_K))
    ahead = 0 if is_causal else window.ahead
    documents_BK = _documents(mask, options, len(k), keys_K) if is_flash else None

    def visible(rows: slice) -> Tensor:
        own_Q1 = keys_K[-q.shape[2] :][rows, None]
        near_QK = (keys_K >= own_Q1 - window.behind) & (keys_K <= own_Q1 + ahead)
        if documents_BK is None:
            return near_QK[None, None]
        own_BQ1 = documents_BK[:, own_Q1]
        same_document_BQK = (own_BQ1 == documents_BK[:, None]) & (own_BQ1 > 0)
        return (near_QK & same_document_BQK)[:, None]

    return visible


def _as_boolean(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > _HIDDEN


def _flex_rows(mask: BlockMask, rows: slice, q: Tensor, k: Tensor) -> Tensor:
    def shifted(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask.mask_mod(row, head, query + rows.start, key)

    return create_mask(shifted, len(q), 1, rows.stop - rows.start, k.shape[2], q.device)


class _Window(NamedTuple):
    """How many keys a query sees on each side."""

    behind: int
    ahead: int


def _window(size: int | tuple[int, int] | None, keys: int) -> _Window:
    if isinstance(size, tuple):  # a negative side has no limit
        return _Window(*(side if side >= 0 else keys for side in size))
    return _Window(size - 1, size - 1) if size else _Window(keys, keys)


def _documents(padding_BK: Tensor | None, options: Mapping[str, Any], rows: int, keys_K: Tensor) -> Tensor | None:
    """Number each token's document from 1, and padding 0, in flash attention's own order of precedence."""
    if padding_BK is not None:
        return padding_BK.bool().long()
    if (starts := options.get("cu_seq_lens_k")) is not None:
        tokens = torch.arange(rows * len(keys_K), device=keys_K.device)
        return torch.bucketize(tokens, starts.to(tokens), right=True).view(rows, -1)
    positions = options.get("position_ids")
    if positions is not None and positions.shape == (rows, len(keys_K)) and rows == 1:
        return (positions == positions.min()).cumsum(-1) + 1
    return None
