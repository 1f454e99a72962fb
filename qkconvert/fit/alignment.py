"""Bring q and k into another model's coordinates, without changing any logit.

Write a RoPE pair as a complex number. Multiplying a key head's pair by any c, and dividing that pair of its query heads
by the conjugate of c, commutes with RoPE and cancels in the logit. A conversion makes use of that, and this undoes it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .context import rotate

_RELATED = 0.5  # the cosine above which a pair's rows are taken to descend from the other model's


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
