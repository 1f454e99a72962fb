"""The rest of an attention layer, and a sample of how it attends."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .heads import Heads, project

_QUERIES_PER_WINDOW = 64


@dataclass(frozen=True)
class AttentionSample:
    """One window's keys and a few of its queries, before RoPE. G counts the query heads that share a key head."""

    asked_Q: Tensor  # the queries' positions
    q_KGQd: Tensor
    k_KTd: Tensor
    v_KTd: Tensor
    p_KGQT: Tensor


@dataclass(frozen=True)
class Context:
    """For a window of up to T tokens."""

    v_KdD: Tensor
    o_HdD: Tensor
    cos_TP: Tensor
    sin_TP: Tensor
    visible_TT: Tensor
    scaling: float
    longest_distance: int  # from a query to a key, in the whole context

    @property
    def radians_P(self) -> Tensor:
        """How far RoPE turns each pair from one token to the next."""
        return torch.atan2(self.sin_TP[1], self.cos_TP[1])

    def between(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """The cosine and sine of the turn from keys to the queries at these positions."""
        distance, stretch_P = (query - key).clamp_min(0), self.cos_TP[0]  # YaRN lengthens both q and k
        return self.cos_TP[distance] * stretch_P, self.sin_TP[distance] * stretch_P

    def attention_sample(self, heads: Heads, x_TD: Tensor) -> AttentionSample:
        tokens = len(x_TD)
        asked_Q = torch.arange(tokens - 1, -1, -max(1, tokens // _QUERIES_PER_WINDOW), device=x_TD.device)
        k_KTd, v_KTd = (project(x_TD, w).transpose(0, 1) for w in (heads.k_KdD, self.v_KdD))
        q_KGQd = project(x_TD[asked_Q], heads.q_HdD).transpose(0, 1).unflatten(0, (len(k_KTd), -1))
        q = rotate(q_KGQd, self.cos_TP[asked_Q], self.sin_TP[asked_Q])
        k = rotate(k_KTd, self.cos_TP[:tokens], self.sin_TP[:tokens])
        logits = (q.flatten(1, 2) @ k.mT).unflatten(1, q.shape[1:3]) * self.scaling
        p_KGQT = logits.masked_fill_(~self.visible_TT[asked_Q, :tokens], -torch.inf).softmax(-1)
        return AttentionSample(asked_Q, q_KGQd, k_KTd, v_KTd, p_KGQT)


def rotate(z_d: Tensor, cos_P: Tensor, sin_P: Tensor) -> Tensor:
    """Each pair, as RoPE does."""
    real, imaginary = z_d.chunk(2, -1)
    return torch.cat([real * cos_P - imaginary * sin_P, imaginary * cos_P + real * sin_P], -1)
