"""Free a channel for the ballast."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .channel import ANGLES, measure_costs
from .choices import Freed
from .context import AttentionSample, Context, rotate
from .heads import Heads

_KEYS_PER_QUERY = 6
_RIDGE = 0.03  # large terms that cancel at these distances might not at longer ones


@dataclass(frozen=True)
class QKPairs:
    """Queries and some of the keys that they attend to, before RoPE."""

    q_KNd: Tensor
    k_KNSd: Tensor
    q_position_N: Tensor
    k_position_KNS: Tensor
    weight_KNS: Tensor  # each query's add up to 1


def draw_qk_pairs(attention_sample: AttentionSample) -> QKPairs:
    """Drawn by the root of their attention, or nearly all would be the first token."""
    keys, groups = attention_sample.p_KGQT.shape[:2]
    root_KNT = attention_sample.p_KGQT.flatten(1, 2).sqrt()
    rising_KNT = root_KNT.cumsum(-1)
    quantiles_S = (torch.arange(_KEYS_PER_QUERY, device=root_KNT.device) + 0.5) / _KEYS_PER_QUERY
    drawn_KNS = torch.searchsorted(rising_KNT, rising_KNT[..., -1:] * quantiles_S).clamp_max(root_KNT.shape[-1] - 1)
    weight_KNS = root_KNT.gather(-1, drawn_KNS)
    return QKPairs(
        q_KNd=attention_sample.q_KGQd.flatten(1, 2),
        k_KNSd=attention_sample.k_KTd[torch.arange(keys, device=root_KNT.device)[:, None, None], drawn_KNS],
        q_position_N=attention_sample.asked_Q.repeat(groups),
        k_position_KNS=drawn_KNS,
        weight_KNS=weight_KNS / weight_KNS.sum(-1, keepdim=True),
    )


def fold(heads: Heads, context: Context, qk_pairs: list[QKPairs], key_head: int, pair: int, angle: Tensor) -> None:
    """`qk_pairs` are from before the pair was rotated by `angle`, which put the lost direction in its first channel."""
    gram = torch.stack([_gram(context, m, key_head, pair, angle) for m in qk_pairs]).sum(0).cpu().double()
    terms, diagonal = gram[:-1, :-1], gram.diagonal()[:-1]
    penalty = _RIDGE * diagonal + 1e-9 * diagonal.mean() + 1e-30
    k_share_d, q_share_d = torch.linalg.solve(terms + penalty.diag(), gram[:-1, -1]).float().chunk(2)
    heads.spread(key_head, pair, q_share_d, k_share_d)


def _gram(context: Context, qk_pairs: QKPairs, key_head: int, pair: int, angle: Tensor) -> Tensor:
    """Of what each share would add to a logit and, last, of what the logit loses. Softmax ignores a query's mean."""
    angles_P = torch.zeros_like(context.cos_TP[0])
    angles_P[pair] = -angle
    q_N1d = rotate(qk_pairs.q_KNd[key_head, :, None], angles_P.cos(), angles_P.sin())
    k_NSd = rotate(qk_pairs.k_KNSd[key_head], angles_P.cos(), angles_P.sin())
    cos_NSP, sin_NSP = context.between(qk_pairs.q_position_N[:, None], qk_pairs.k_position_KNS[key_head])

    q_lost, k_lost = q_N1d[..., pair, None].clone(), k_NSd[..., pair, None].clone()
    q_N1d[..., pair] = k_NSd[..., pair] = 0
    q_as_k_sees, k_as_q_sees = rotate(q_N1d, cos_NSP, sin_NSP), rotate(k_NSd, cos_NSP, -sin_NSP)
    here = (..., pair, None)
    lost = k_lost * q_as_k_sees[here] + q_lost * k_as_q_sees[here] + q_lost * k_lost * cos_NSP[here]
    q_as_k_sees[..., pair] = k_as_q_sees[..., pair] = 0

    terms_NSF = torch.cat([k_lost * q_as_k_sees, q_lost * k_as_q_sees, lost], -1)
    weight_NS1 = qk_pairs.weight_KNS[key_head, ..., None]
    terms = terms_NSF.sub_(weight_NS1.mT @ terms_NSF).mul_(weight_NS1.sqrt()).flatten(0, 1)
    return terms.T @ terms


class ChannelSelector:
    """What each channel would cost, and the means to free one."""

    def __init__(self, heads: Heads, context: Context, sample: list[Tensor]) -> None:
        self._heads, self._context, self._qk_pairs = heads, context, list[QKPairs]()
        self.costs = measure_costs(context, map(self._look_at, sample))
        self.freed: list[Freed] = []

    def prefer(self, wanted: list[Freed]) -> None:
        """Make these the cheapest, in this order."""
        for rank, (key_head, pair, angle) in enumerate(wanted):
            self.costs.direction_KPA[key_head, pair, angle] = -math.inf
            self.costs.pair_KP[key_head, pair] = rank - len(wanted)

    def reserve(self, key_head: int, pair: int) -> None:
        """Keep a pair from being chosen."""
        self.costs.direction_KPA[key_head, pair] = self.costs.pair_KP[key_head, pair] = math.inf

    def free(self, key_head: int, pair: int) -> None:
        """Rotate a pair's cheapest direction into its first channel, fold that into the others, and empty it."""
        cheapest = int(self.costs.direction_KPA[key_head, pair].argmin())
        self.freed.append(Freed(key_head, pair, cheapest))
        angle = ANGLES[cheapest]
        self._heads.rotate_pair(key_head, pair, angle)
        fold(self._heads, self._context, self._qk_pairs, key_head, pair, angle)
        self._heads.empty(key_head, [pair])

    def free_whole(self, key_head: int, pair: int) -> None:
        """Empty both channels of a pair."""
        self.freed.append(Freed(key_head, pair))
        self._heads.empty_pair(key_head, pair)

    def _look_at(self, x_TD: Tensor) -> AttentionSample:
        attention_sample = self._context.attention_sample(self._heads, x_TD)
        self._qk_pairs.append(draw_qk_pairs(attention_sample))
        return attention_sample
