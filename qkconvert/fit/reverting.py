"""Fit q and k without their norms: weights whose plain outputs are what the normed ones were.

Ballast keeps each head's RMS nearly constant, so most of a norm folds into the rows. Ridge regression on the layer's
input then takes up what it can of the rest. N counts the tokens of a batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .ballast import Inputs, Regression, gram_and_firsts
from .context import rotate
from .heads import project
from .layer import SINK_SHARE

_RIDGE = 1.0  # times the inputs' median variance. A weaker one fits noise, since ballast leaves little that is linear
_RELATED = 0.5  # the cosine above which a pair's rows are taken to descend from the other model's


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


class Aligned(NamedTuple):
    q_HdD: Tensor
    k_KdD: Tensor
    cosine: float  # between its rows and the other model's: the mean over the pairs of q and of k


class _Match(NamedTuple):
    cosine_KP2: Tensor  # with the other's rows: of each pair as it is, and turned by a right angle
    log_ratio_KP: Tensor  # of the other's length to its own


def align(q_HdD: Tensor, k_KdD: Tensor, like_q_HdD: Tensor, like_k_KdD: Tensor) -> Aligned:
    """The other model's weights come without biases. Those have no say, since a conversion removes huge ones."""
    key_heads, width = len(k_KdD), like_k_KdD.shape[-1]
    q = _match(q_HdD[..., :width], like_q_HdD, key_heads)
    k = _match(k_KdD[..., :width], like_k_KdD, key_heads)
    along_KP, across_KP = ((q.cosine_KP2 + k.cosine_KP2) / 2).unbind(-1)
    angle_KP, cosine_KP = torch.atan2(across_KP, along_KP), torch.hypot(across_KP, along_KP)

    # A pair that the conversion emptied or gave to another use has no length to go back to. It follows its head.
    log_scale_KP = (k.log_ratio_KP - q.log_ratio_KP) / 2
    is_related_KP = cosine_KP > _RELATED
    usual_K1 = (log_scale_KP * is_related_KP).sum(1, keepdim=True) / is_related_KP.sum(1, keepdim=True).clamp_min(1)
    scale_KP = torch.where(is_related_KP, log_scale_KP, usual_K1).exp()

    aligned = _multiplied(q_HdD, 1 / scale_KP, angle_KP), _multiplied(k_KdD, scale_KP, angle_KP)
    return Aligned(*aligned, cosine_KP.mean().item())


def _match(own_HdD: Tensor, other_HdD: Tensor, key_heads: int) -> _Match:
    own_KG2PD, other_KG2PD = (w.unflatten(1, (2, -1)).unflatten(0, (key_heads, -1)) for w in (own_HdD, other_HdD))
    products_KP22 = torch.einsum("kgipd,kgjpd->kpij", own_KG2PD, other_KG2PD)
    along_KP = products_KP22[..., 0, 0] + products_KP22[..., 1, 1]
    across_KP = products_KP22[..., 0, 1] - products_KP22[..., 1, 0]
    own_KP, other_KP = (w.square().sum((1, 2, 4)).sqrt() + 1e-12 for w in (own_KG2PD, other_KG2PD))
    return _Match(torch.stack([along_KP, across_KP], -1) / (own_KP * other_KP)[..., None], (other_KP / own_KP).log())


def _multiplied(w_HdD: Tensor, scale_KP: Tensor, angle_KP: Tensor) -> Tensor:
    w_KGDd = w_HdD.mT.unflatten(0, (len(scale_KP), -1))
    cos, sin = ((scale_KP * part)[:, None, None] for part in (angle_KP.cos(), angle_KP.sin()))
    return rotate(w_KGDd, cos, sin).flatten(0, 1).mT
