"""A layer's largest attention logits, from q and k. Shapes: B rows, H heads, Q queries, K keys, d head size."""

import math

import torch
from torch import Tensor

from .masks import Visible

_LOGITS_PER_CHUNK = 2**24
_QUERIES_PER_CHUNK = 128  # short chunks skip most of the keys that a causal mask hides


def peaks(q_BHQd: Tensor, k_BHKd: Tensor, visible: Visible, scaling: float, softcap: float | None) -> Tensor:
    """The largest logit in size, and the largest once each query's logits are centred, which softmax can't feel."""
    (rows, heads, queries, _), keys = q_BHQd.shape, k_BHKd.shape[2]
    step = max(1, min(_QUERIES_PER_CHUNK, _LOGITS_PER_CHUNK // (rows * heads * keys)))
    chunks = [slice(start, min(start + step, queries)) for start in range(0, queries, step)]
    with torch.autocast(q_BHQd.device.type, enabled=False):  # beside an offset of thousands, bf16 counts in 16s
        k_BHKd = k_BHKd.float()
        ranges = [
            _range(q_BHQd[:, :, chunk].float() * scaling, k_BHKd, visible(chunk), keys - queries + chunk.start)
            for chunk in chunks
        ]
    range_2BHQ = torch.cat(ranges, -1)
    low, high = range_2BHQ = (range_2BHQ / softcap).tanh() * softcap if softcap else range_2BHQ
    return torch.stack([range_2BHQ.abs().max(), (high - low).max() / 2]).nan_to_num(math.inf, math.inf)


def _range(q_BHQd: Tensor, k_BHKd: Tensor, visible_BHQK: Tensor, position: int) -> Tensor:
    """Each query's lowest and highest logit, or zeros for padding: [2, B, H, Q]. The first query is at `position`."""
    rows, heads, queries, dim = q_BHQd.shape
    needed_K = visible_BHQK.flatten(0, 2).any(0)
    needed_K[position : position + queries] = True
    first, last = needed_K.nonzero()[[0, -1], 0].tolist()
    grouped = q_BHQd.reshape(rows, k_BHKd.shape[1], -1, dim)
    logits_BHQK = (grouped @ k_BHKd[:, :, first : last + 1].mT).view(rows, heads, queries, -1)

    # A real token sees itself, and padding doesn't. Its own logit can stand in for those that it doesn't see.
    own_BHQ1 = logits_BHQK.diagonal(position - first, -2, -1)[..., None].clone()
    torch.where(visible_BHQK[..., first : last + 1], logits_BHQK, own_BHQ1, out=logits_BHQK)
    is_real_BHQ = visible_BHQK.diagonal(position, -2, -1)
    return torch.stack([logits_BHQK.amin(-1), logits_BHQK.amax(-1)]).where(is_real_BHQ, 0)
