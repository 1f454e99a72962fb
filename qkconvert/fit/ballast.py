"""Fit the ballast rows, which bring every token's q and k to nearly one length.

V counts normalized vectors, C the choices of headroom, and B the windows of a batch, which have N tokens in all.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .heads import project

Inputs = Callable[[], Iterable[tuple[Tensor, Tensor]]]  # yields every batch again: [B, T, D], and its weights

# Long rows overfit and hurt quantizing, so the strongest ridge that costs little is taken.
_RIDGES = (0.1, 0.03, 0.003)
_ERROR_ALLOWED = 0.01  # on top of the weakest ridge's, as a share of the target's square
_GRAM_BLOCK = 512


@dataclass
class Side:
    """The queries or the keys."""

    w_VdD: Tensor
    headrooms: Sequence[float]  # the choices, rising
    first_token_share: float  # a window's first token counts as this share of the window
    squares: list[Tensor] = field(default_factory=list)  # each batch's squared lengths, [N, V]
    weights: list[Tensor] = field(default_factory=list)  # and its tokens' weights, [N, 1]

    def measure(self, x_BTD: Tensor, weight_BT: Tensor) -> None:
        self.squares.append(project(x_BTD.flatten(0, 1), self.w_VdD).square_().sum(-1))
        weight_BT = weight_BT.clone()
        weight_BT[:, 0] = self.first_token_share * x_BTD.shape[1]
        self.weights.append(weight_BT.view(-1, 1))

    def mean_square(self, shared: bool) -> Tensor:
        mean_V = torch.cat(self.squares).mean(0)
        return mean_V.mean().expand_as(mean_V) if shared else mean_V

    def capacities(self, shared: bool) -> Tensor:
        """The squared length to fill each vector up to: [C, V]."""
        mean_V = self.mean_square(shared=False)
        return mean_V.new_tensor(self.headrooms)[:, None] * (mean_V.max().expand_as(mean_V) if shared else mean_V)

    def best_gain(self, ballast_TV: Tensor, shared: bool, eps: float) -> tuple[Tensor, float]:
        """The constant that stays closest, in ratio, to each token's RMS, and its squared error."""
        weights = torch.cat(self.weights)
        inverse_TV = ((torch.cat(self.squares) + ballast_TV**2) / self.w_VdD.shape[1] + eps + 1e-20).rsqrt()
        gain_V = (weights * inverse_TV).sum(0) / (weights * inverse_TV**2).sum(0)
        gain_V = gain_V.mean().expand_as(gain_V) if shared else gain_V
        return gain_V, (weights * (gain_V * inverse_TV - 1) ** 2).sum().item()


class Filled(NamedTuple):
    rows_VD: Tensor
    gain_V: Tensor
    error: float
    headroom: float


def fit_rows(sides: tuple[Side, Side], inputs: Inputs, shared: bool, has_bias: bool, eps: float) -> list[Filled]:
    """For each side, the fit at the lowest headroom that does as well as the highest."""
    gram, firsts = gram_and_firsts(_measured(sides, inputs))
    capacities = [side.capacities(shared) for side in sides]

    # One Gram matrix serves both sides, as they differ only in the weight of the first tokens.
    problems = [
        Regression(gram.addmm(firsts.T, firsts, alpha=side.first_token_share), capacity_CV.numel(), has_bias)
        for side, capacity_CV in zip(sides, capacities, strict=True)
    ]
    for batch, (x_BTD, _) in enumerate(inputs()):
        for side, capacity_CV, problem in zip(sides, capacities, problems, strict=True):
            target_NCV = (capacity_CV - side.squares[batch][:, None]).clamp_min(0).sqrt()
            problem.add(x_BTD.flatten(0, 1), target_NCV.flatten(1), side.weights[batch])
    rows = [problem.shortest_good_rows().unflatten(0, c.shape) for problem, c in zip(problems, capacities, strict=True)]
    ballasts = zip(*([project(x.flatten(0, 1), rows_CVD) for rows_CVD in rows] for x, _ in inputs()), strict=True)

    chosen = []
    for side, rows_CVD, by_batch in zip(sides, rows, ballasts, strict=True):
        fits = []
        for rows_VD, ballast_TV, headroom in zip(rows_CVD, torch.cat(by_batch).unbind(1), side.headrooms, strict=True):
            fits.append(Filled(rows_VD, *side.best_gain(ballast_TV, shared, eps), headroom))
        chosen.append(next((fit for fit in fits if fit.error <= fits[-1].error), fits[-1]))
    return chosen


def _measured(sides: tuple[Side, Side], inputs: Inputs) -> Iterator[tuple[Tensor, Tensor]]:
    """The batches, which each side measures on their way."""
    for batch in inputs():
        for side in sides:
            side.measure(*batch)
        yield batch


def gram_and_firsts(batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The Gram matrix (lower triangle) of all but the windows' first inputs, and those times sqrt(window length)."""
    gram, firsts = torch.empty(0), list[Tensor]()
    for x_BTD, weight_BT in batches:
        size = x_BTD.shape[-1]
        if not firsts:
            gram = x_BTD.new_zeros(size, size)
        rest_ND = (x_BTD[:, 1:] * weight_BT[:, 1:, None].sqrt()).flatten(0, 1)
        for start in range(0, size, _GRAM_BLOCK):
            end = start + _GRAM_BLOCK
            gram[start:end, :end].addmm_(rest_ND[:, start:end].T, rest_ND[:, :end])
        firsts.append(x_BTD[:, 0] * x_BTD.shape[1] ** 0.5)
    return gram, torch.cat(firsts)


class Regression:
    """Weighted ridge regression. A bias goes unpenalized, which is the same as centring."""

    def __init__(self, gram: Tensor, targets: int, has_bias: bool) -> None:
        self._gram, self._moment_DV, self._squares = gram, gram.new_zeros(len(gram), targets), list[Tensor]()
        self._penalized = slice(-1 if has_bias else None)

    def add(self, x_TD: Tensor, target_TV: Tensor, weight_T1: Tensor) -> None:
        self._moment_DV.addmm_(x_TD.T, weight_T1 * target_TV)
        self._squares.append((weight_T1 * target_TV**2).sum())

    @cached_property
    def _target_square(self) -> float:
        return sum(torch.stack(self._squares).tolist())

    def shortest_good_rows(self) -> Tensor:
        rows_DV, least_error = self._solve(_RIDGES[-1])
        for shorter_DV, error in map(self._solve, _RIDGES[:-1]):
            if error <= least_error + _ERROR_ALLOWED * self._target_square:
                rows_DV = shorter_DV
                break
        return rows_DV.T.float().to(self._gram.device)

    def rows(self, ridge: float) -> Tensor:
        return self._solve(ridge)[0].T.float().to(self._gram.device)

    def _solve(self, ridge: float) -> tuple[Tensor, float]:
        """The rows and their squared error. Reads only the Gram matrix's lower triangle."""
        device = "cpu" if self._gram.is_mps else self._gram.device  # Apple's GPUs have no float64
        gram, moment_DV = self._gram.to(device).double(), self._moment_DV.to(device).double()
        diagonal = gram.diagonal()[self._penalized]
        rounding = 1e-5 * diagonal.sum() / len(diagonal) ** 0.5 + 1e-12  # keeps the matrix positive definite
        penalty = ridge * diagonal.median() + rounding
        diagonal += penalty
        rows_DV = torch.cholesky_solve(moment_DV, torch.linalg.cholesky(gram))
        explained = (moment_DV * rows_DV).sum() + penalty * rows_DV[self._penalized].square().sum()
        return rows_DV, self._target_square - explained.item()
