"""The second moment of a new gain, estimated from the state of its projection.

A gain takes the run's step count, as sharded formats insist, so Adam won't correct a moment that starts at zero.
Scaling a gain is like scaling its rows, so gain × its gradient is the sum of weight × gradient over those rows.
That sum is far larger than independent terms would make it, since weights and gradients both lean toward the
layer's commonest inputs. The rows of the first moment show how far.

G counts the gain's entries, R the rows that each one scales, and P the rows that serve as probes.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..families.names import is_temperature

_PROBES = 256
_CAUTION = 1.5  # gradients tend to grow in the steps after a rescue


class Projection(NamedTuple):
    """A converted projection and its moments, with zeros in the fresh rows and any bias as a last column."""

    weights_HdD: Tensor
    first_HdD: Tensor  # the weights again, for an optimizer that keeps no first moment
    second_HdD: Tensor


def gain_second_moment(name: str, gain: Tensor, projection: Projection) -> Tensor:
    probes_PD = projection.first_HdD.flatten(0, 1)
    probes_PD = probes_PD[:: max(1, len(probes_PD) // _PROBES)]
    weights_GRD, first_GRD, second_GRD = (_by_gain(name, gain, tensor) for tensor in projection)

    # A row's gradient is taken to have the size of its second moment, and to point as the probes do.
    terms_GRP = weights_GRD @ probes_PD.T / probes_PD.norm().clamp_min(1e-30) * second_GRD.sum(-1, keepdim=True).sqrt()
    directions_GRD = normalize(first_GRD, dim=-1, eps=1e-30)
    variance_G = ((terms_GRP @ terms_GRP.mT) * (directions_GRD @ directions_GRD.mT)).sum((1, 2))

    gain_G = gain.flatten().abs()
    is_ordinary_G = gain_G > 0.01 * gain_G.mean()  # not the ballast's, which is nearly zero
    estimate_G = variance_G / gain_G.square()
    mean = estimate_G[is_ordinary_G].mean()
    # One entry's estimate is rough, so none may be far below the mean.
    return _CAUTION * torch.where(is_ordinary_G, (estimate_G + mean) / 2, mean).view(gain.shape)


def _by_gain(name: str, gain: Tensor, tensor_HdD: Tensor) -> Tensor:
    if is_temperature(name):  # one for each head
        return tensor_HdD
    if gain.numel() == tensor_HdD.shape[1]:  # shared by the heads
        return tensor_HdD.transpose(0, 1)
    return tensor_HdD.flatten(0, 1)[:, None]
