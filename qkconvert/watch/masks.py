"""Which keys each query sees, however the attention kernel was told. Shapes: B rows, Q queries, K keys."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

Visible = Callable[[slice], Tensor]  # for some of the queries: [B or 1, heads or 1, queries, K]

_HIDDEN = -1e4  # the mildest value that is used to hide a key in an additive mask


def visibility(attention: Any, q: Tensor, k: Tensor, mask: Any, options: Mapping[str, Any]) -> Visible:
    """From the arguments of one call to an attention function. Only the rows that are asked for are ever built."""
    if isinstance(mask, BlockMask):
        return lambda rows: _flex_rows(mask, rows, q, k)
    if mask is not None and mask.ndim == 4:
        return lambda rows: _as_boolean(mask[:, :, rows, : k.shape[2]])

    # SDPA goes without a mask only for plain attention. Flash attention always does, and reads the options instead.
    is_flash = "flash" in str(attention.config._attn_implementation)
    is_causal = getattr(attention, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    keys_K = torch.arange(k.shape[2], device=k.device)
    back, ahead = _reach(options.get("sliding_window") if is_flash else None, len(keys_K))
    documents_BK = _documents(mask, options, len(k), keys_K) if is_flash else None

    def visible(rows: slice) -> Tensor:
        own_Q1 = keys_K[-q.shape[2] :][rows, None]
        near_1QK = ((keys_K >= own_Q1 - back) & (keys_K <= own_Q1 + (0 if is_causal else ahead)))[None]
        if documents_BK is None:
            return near_1QK[:, None]
        own_BQ1 = documents_BK[:, own_Q1]
        return (near_1QK & (own_BQ1 == documents_BK[:, None]) & (own_BQ1 > 0))[:, None]

    return visible


def _as_boolean(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > _HIDDEN


def _flex_rows(mask: BlockMask, rows: slice, q: Tensor, k: Tensor) -> Tensor:
    def shifted(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask.mask_mod(row, head, query + rows.start, key)

    return create_mask(shifted, len(q), 1, rows.stop - rows.start, k.shape[2], q.device)


def _reach(window: int | tuple[int, int] | None, keys: int) -> tuple[int, int]:
    """How many keys a query sees behind it, and ahead of it."""
    if isinstance(window, tuple):
        return window[0] if window[0] >= 0 else keys, window[1] if window[1] >= 0 else keys
    return (window - 1, window - 1) if window else (keys, keys)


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
