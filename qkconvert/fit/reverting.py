"""Fit q and k without their norms: weights whose plain outputs are what the normed ones were.

Ballast keeps each head's RMS nearly constant, so most of a norm folds into the rows. Ridge regression on the layer's
input then takes up what it can of the rest. N counts the tokens of a batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .ballast import Inputs, Regression, gram_and_firsts
from .heads import project
from .layer import SINK_SHARE

_RIDGE = 1.0  # times the inputs' median variance. A weaker one fits noise, since ballast leaves little that is linear


@dataclass(frozen=True)
class Projection:
    w_HdD: Tensor
    norm: Callable[[Tensor], Tensor] | None  # takes and returns [batch, tokens, heads, head size]
    is_query: bool = False

    @property
    def first_token_share(self) -> float:
        """Most attention rests on a window's first key, while its first query sees only that one."""
        return 0 if self.is_query else SINK_SHARE

    def token_weights(self, weight_BT: Tensor) -> Tensor:
        """[N, 1]"""
        weight_BT = weight_BT.clone()
        weight_BT[:, 0] = self.first_token_share * weight_BT.shape[1]
        return weight_BT.view(-1, 1)

    def gains(self) -> Tensor:
        """What the norm multiplies each channel by, in any style, once the RMS is one: [H, d]."""
        ones_1Hd = self.w_HdD.new_ones(1, *self.w_HdD.shape[:2])
        return self.normed(ones_1Hd * 2.0**20 if self.norm else ones_1Hd)[0]  # large enough to outweigh its epsilon

    def normed(self, plain_NHd: Tensor) -> Tensor:
        return self.norm(plain_NHd[None])[0] if self.norm else plain_NHd


def fit_without_norms(
    projections: Sequence[Projection], inputs: Inputs, has_bias: bool, drops_bias: bool
) -> list[Tensor]:
    """New weights for each projection. If `drops_bias`, they lack the last column, and make up for it as they can."""
    kept = slice(-1 if drops_bias else None)
    folded = [w_HdD[..., kept] for w_HdD in _fold(projections, inputs)]
    gram, firsts = gram_and_firsts((x_BTD[..., kept], weight_BT) for x_BTD, weight_BT in inputs())
    problems = [
        Regression(
            gram.addmm(firsts.T, firsts, alpha=projection.first_token_share),
            targets=w_HdD.shape[0] * w_HdD.shape[1],
            has_bias=has_bias and not drops_bias,
        )
        for projection, w_HdD in zip(projections, folded, strict=True)
    ]
    for x_BTD, weight_BT in inputs():
        x_ND = x_BTD.flatten(0, 1)
        for projection, w_HdD, problem in zip(projections, folded, problems, strict=True):
            normed_NHd = projection.normed(project(x_ND, projection.w_HdD))
            rest_NHd = normed_NHd - project(x_ND[:, kept], w_HdD)
            problem.add(x_ND[:, kept], rest_NHd.flatten(1), projection.token_weights(weight_BT))
    return [w_HdD + problem.rows(_RIDGE).reshape_as(w_HdD) for w_HdD, problem in zip(folded, problems, strict=True)]


def _fold(projections: Sequence[Projection], inputs: Inputs) -> list[Tensor]:
    """The rows times their gains, over the one RMS for each head that fits its tokens best."""
    folded = []
    for projection in projections:
        gain_Hd = projection.gains()
        overlap_H, square_H = gain_Hd.new_zeros(2, len(gain_Hd))
        for x_BTD, weight_BT in inputs():
            plain_NHd = project(x_BTD.flatten(0, 1), projection.w_HdD)
            normed_NHd, gained_NHd = projection.normed(plain_NHd), plain_NHd * gain_Hd
            weight_N1 = projection.token_weights(weight_BT)
            overlap_H += (weight_N1 * (gained_NHd * normed_NHd).sum(-1)).sum(0)
            square_H += (weight_N1 * gained_NHd.square().sum(-1)).sum(0)
        scale_H = overlap_H / square_H.clamp_min(torch.finfo(square_H.dtype).tiny)  # a pruned head is all zeros
        folded.append(projection.w_HdD * (gain_Hd * scale_H[:, None])[..., None])
    return folded
