"""Remove the huge constant offsets in some keys, and rebuild what they did at long range.

Qwen2 has key biases near 170 in RoPE pairs that hardly turn. They add thousands to every logit of a query. Softmax
ignores that, but it would set the ceiling. Over the whole context those pairs do turn a little, so the offset also adds
a term that depends on distance. A pair that turns ten times as fast gives nearly the same term with a hundredth of the
constant. So one such pair is given up: its key becomes a constant, and its query is fitted to the term.

G counts the query heads of one key head, N a sample of queries, and R the distances at which the term is compared.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .channel import measure_costs
from .choices import Freed
from .context import Context, rotate
from .heads import Heads, project

_STILL_RADIANS, _STILL_TOKENS = 0.05, 512
_OFFSET_DEVIATIONS = 8
_QUERIES, _DISTANCES = 128, 128
_OUT_OF_SIGHT = 12  # a key this far below the best one gets no attention, so its exact logit doesn't matter
# Costs are variances of the change in the logits.
_WORST_ERROR = 1.0  # past this, the offset stays as it is
_COST_PER_SQUARED_AMPLITUDE = 3e-5  # a constant of 60 in the logits raises the ceiling, which is priced at 0.1


@dataclass(frozen=True)
class DistanceTerm:
    """The rows that will go into an emptied pair of one key head and its query heads."""

    key_head: int
    pair: int
    q_G2D: Tensor
    key: float

    def write(self, heads: Heads) -> None:
        first, second = self.pair, self.pair + heads.k_KdD.shape[1] // 2
        heads.q_HdD.unflatten(0, (len(heads.k_KdD), -1))[self.key_head][:, [first, second]] = self.q_G2D
        heads.k_KdD[self.key_head, [first, second]] = 0
        heads.k_KdD[self.key_head, first, -1] = self.key


class _Plan(NamedTuple):
    cost: float
    error: float
    pair: int | None = None  # None drops the term
    shares_G2d: Tensor | None = None  # of each query row in the pair's two new ones


def remove_key_offsets(
    heads: Heads, context: Context, sample: list[Tensor], wanted: list[Freed] | None = None
) -> list[DistanceTerm]:
    """Subtract the offsets, and empty the pairs that the returned terms need. Write those once the rest is settled."""
    x_TD = torch.cat(sample)
    offsets_Kd = _find_offsets(heads, context, x_TD)
    if not offsets_Kd.any():
        return []
    heads.k_KdD[..., -1] -= offsets_Kd
    costs = measure_costs(context, (context.attention_sample(heads, x) for x in sample))
    pair_cost_KP = costs.pair_KP / costs.unit_variance_K[:, None].clamp_min(1e-30)
    if wanted is not None:  # these pairs, and no others
        pair_cost_KP.fill_(1e9)
        for key_head, pair, _ in wanted:
            pair_cost_KP[key_head, pair] = -1e9

    terms, queries_ND = [], x_TD[:: max(1, len(x_TD) // _QUERIES)]
    for key_head, q_GdD in enumerate(heads.q_HdD.unflatten(0, (len(heads.k_KdD), -1))):
        q_GNd = project(queries_ND, q_GdD).transpose(0, 1).cpu().double()
        removed_d, plan = _best_plan(offsets_Kd[key_head].cpu().double(), q_GNd, pair_cost_KP[key_head], context)
        heads.k_KdD[key_head, :, -1] += offsets_Kd[key_head] - removed_d.float().to(x_TD.device)
        if plan.pair is not None and plan.shares_G2d is not None:
            key = _length(plan.shares_G2d, q_GNd) ** 0.5  # so that q and k are equally long
            q_G2D = (plan.shares_G2d / key).float().to(x_TD.device) @ q_GdD
            terms.append(DistanceTerm(key_head, plan.pair, q_G2D, key))
            heads.empty_pair(key_head, plan.pair)
    return terms


def _find_offsets(heads: Heads, context: Context, x_TD: Tensor) -> Tensor:
    """Zero where there is none. One that the weights make doesn't count: far from a query it is no constant."""
    if not heads.has_bias:
        return x_TD.new_zeros(heads.k_KdD.shape[:2])
    deviation_Kd, mean_Kd = torch.std_mean(project(x_TD, heads.k_KdD), dim=0)
    is_still_d = (context.radians_P * _STILL_TOKENS < _STILL_RADIANS).repeat(2)
    size_Kd = torch.minimum(mean_Kd.abs(), heads.k_KdD[..., -1].abs())
    return mean_Kd * (is_still_d & (size_Kd > _OFFSET_DEVIATIONS * deviation_Kd))


def _best_plan(offset_d: Tensor, q_GNd: Tensor, pair_cost_P: Tensor, context: Context) -> tuple[Tensor, _Plan]:
    """As much of the offset as can be made up for, and how. Its fastest pairs are the first to stay."""
    radians_P = context.radians_P.cpu().double()
    while offset_d.any():
        has_offset_P = offset_d.view(2, -1).any(0)
        term = _Term(offset_d, q_GNd, context)
        is_faster_P = radians_P > radians_P[has_offset_P].max()
        comes_round_P = radians_P * context.longest_distance > 2 * torch.pi
        pairs = (is_faster_P & ~comes_round_P).nonzero().flatten().tolist()
        plans = [term.dropped(), *(term.rebuilt(pair, pair_cost_P[pair].item()) for pair in pairs)]
        if good := [plan for plan in plans if plan.error <= _WORST_ERROR]:
            return offset_d, min(good, key=lambda plan: plan.cost)
        fastest = (radians_P + 1).where(has_offset_P, 0).argmax()
        offset_d = offset_d * (torch.arange(len(radians_P)) != fastest).repeat(2)
    return offset_d, _Plan(0, 0)


class _Term:
    """What an offset adds to a sample of queries' logits, at distances from 0 to the whole context."""

    def __init__(self, offset_d: Tensor, q_GNd: Tensor, context: Context) -> None:
        # Half of the distances are spread evenly, and half by their logarithm, since most attention is local.
        steps = torch.linspace(0, 1, _DISTANCES // 2, dtype=torch.float64)
        distance_R = torch.cat([steps * context.longest_distance, context.longest_distance**steps])
        self._angle_RP = distance_R[:, None] * context.radians_P.cpu().double()
        self._scaling = context.scaling * context.cos_TP[0, 0].item() ** 2  # YaRN lengthens both q and k
        self._q_GNd = q_GNd
        self._key_Rd = rotate(offset_d, self._angle_RP.cos(), -self._angle_RP.sin())  # as a query sees it
        self._logits_GNR = _below_best(q_GNd @ self._key_Rd.T * self._scaling)

    def dropped(self) -> _Plan:
        error = self._error(torch.zeros_like(self._logits_GNR))
        return _Plan(error, error)

    def rebuilt(self, pair: int, pair_cost: float) -> _Plan:
        """By least squares, at the distances where each head's attention can be."""
        angle_R = self._angle_RP[:, pair]
        basis_R3 = torch.stack([torch.ones_like(angle_R), angle_R.cos(), -angle_R.sin()], 1)
        weight_GR1 = (1 - self._logits_GNR / _OUT_OF_SIGHT).pow(-6).mean(1).sqrt()[..., None]
        solved = torch.linalg.lstsq(weight_GR1 * basis_R3, weight_GR1 * self._key_Rd, driver="gelsd")
        shares_G2d = solved.solution[:, 1:]

        error = self._error(self._q_GNd @ (basis_R3[:, 1:] @ shares_G2d).mT * self._scaling)
        amplitude = _length(shares_G2d, self._q_GNd) * self._scaling
        return _Plan(error + pair_cost + _COST_PER_SQUARED_AMPLITUDE * amplitude**2, error, pair, shares_G2d)

    def _error(self, logits_GNR: Tensor) -> float:
        found, expected = (x.clamp_min(-_OUT_OF_SIGHT) for x in (_below_best(logits_GNR), self._logits_GNR))
        return (found - expected).var(-1).mean().item()


def _below_best(logits_R: Tensor) -> Tensor:
    return logits_R - logits_R.amax(-1, keepdim=True)


def _length(shares_G2d: Tensor, q_GNd: Tensor) -> float:
    """The RMS length of the new pair, in the query head where it is longest."""
    return (q_GNd @ shares_G2d.mT).square().sum(-1).mean(1).max().sqrt().item()
