"""What it costs to give up a direction in a RoPE pair: the variance, under attention, of the change in the logits.

Write a pair as a complex number z. Keeping only the direction at angle a gives (z + e^{2ia} conj(z)) / 2, so any
such change to a logit is bilinear in four numbers of the query and four of the key: z and conj(z), each after RoPE.
One pass gathers their moments, which then price every angle.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .heads import Heads, project

_QUERIES_PER_WINDOW = 64
ANGLES = torch.arange(32, dtype=torch.float32) * torch.pi / 32


@dataclass(frozen=True)
class Context:
    """The rest of the attention layer, for a window of T tokens."""

    v_KdD: Tensor
    o_HdD: Tensor
    cos_TP: Tensor
    sin_TP: Tensor
    visible_TT: Tensor
    scaling: float

    @property
    def radians_P(self) -> Tensor:
        """How far RoPE turns each pair from one token to the next."""
        return torch.atan2(self.sin_TP[1], self.cos_TP[1])


@dataclass(frozen=True)
class Costs:
    direction_KPA: Tensor  # of dropping, from q and from k, the direction at each of ANGLES
    pair_KP: Tensor  # of dropping the whole pair


def measure_costs(heads: Heads, context: Context, windows: Iterable[Tensor]) -> Costs:
    output_metric_Hdd = context.o_HdD @ context.o_HdD.mT
    measured = (_measure(heads, context, output_metric_Hdd, x_TD) for x_TD in windows)
    moments, sizes, stakes = next(measured)
    for more in measured:
        moments, sizes, stakes = moments + more[0], sizes + more[1], stakes + more[2]
    moments = (moments * stakes[..., None, None, None]).sum(1).cpu().double().unflatten(-1, (4, 4)).unflatten(2, (4, 4))
    rounding_KP = 1e-6 * (sizes * stakes[..., None]).sum(1).cpu()  # a huge pair must not look free by cancellation

    cos, sin = (2 * ANGLES).cos(), (2 * ANGLES).sin()
    identity = torch.eye(2).expand(len(ANGLES), 2, 2)
    whole = torch.cat([identity, torch.zeros_like(identity)], -1)
    kept = torch.cat([identity, -torch.stack([cos, -sin, sin, cos], -1).view(-1, 2, 2)], -1) / 2

    def price(change_A44: Tensor) -> Tensor:
        change_A44 = change_A44.double()
        return torch.einsum("aik,ajl,hpijkl->hpa", change_A44, change_A44, moments) + rounding_KP[..., None]

    return Costs(price(whole.mT @ whole - kept.mT @ kept), price(whole.mT @ whole)[..., 0])


def _measure(heads: Heads, context: Context, metric_Hdd: Tensor, x_TD: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For one window, by [K, G]: each pair's moments and size, and what is at stake in the head."""
    tokens, keys = len(x_TD), len(heads.k_KdD)
    asked = torch.arange(tokens - 1, -1, -max(1, tokens // _QUERIES_PER_WINDOW), device=x_TD.device)
    q_HQP4 = _features(project(x_TD[asked], heads.q_HdD), context.cos_TP[asked], context.sin_TP[asked])
    k_KTP4 = _features(project(x_TD, heads.k_KdD), context.cos_TP[:tokens], context.sin_TP[:tokens])
    q_KGQP4 = q_HQP4.unflatten(0, (keys, -1))
    logits = torch.einsum("kgqpc,ktpc->kgqt", q_KGQP4[..., :2], k_KTP4[..., :2]) * context.scaling
    p_KGQT = logits.masked_fill(~context.visible_TT[asked, :tokens], -torch.inf).softmax(-1)

    def expected(values_KT: Tensor) -> Tensor:
        flat = p_KGQT.flatten(1, 2) @ values_KT.flatten(2)
        return flat.view(*p_KGQT.shape[:3], *values_KT.shape[2:])

    k_second = expected(_outer(k_KTP4))
    moments = torch.einsum("kgqpx,kgqpy->kgpxy", _outer(q_KGQP4), k_second - _outer(expected(k_KTP4)))
    sizes = (q_KGQP4.square().sum(-1) * k_second[..., ::5].sum(-1)).sum(2)

    # Moving attention matters as far as the values differ once they are written to the residual stream.
    v_KTd, metric = project(x_TD, context.v_KdD).transpose(0, 1), metric_Hdd.unflatten(0, (keys, -1))
    v_square_KGT = ((v_KTd[:, None] @ metric) * v_KTd[:, None]).sum(-1)
    mean_KGQd = expected(v_KTd)
    stakes = (p_KGQT.sum(2) * v_square_KGT).sum(-1) - ((mean_KGQd @ metric) * mean_KGQd).sum((2, 3))
    return moments, sizes, stakes.clamp_min(0)


def _features(z_THd: Tensor, cos_TP: Tensor, sin_TP: Tensor) -> Tensor:
    """z and conj(z) after RoPE: [H, T, P, 4]."""
    real, imaginary = z_THd.transpose(0, 1).chunk(2, -1)
    rc, rs, ic, is_ = real * cos_TP, real * sin_TP, imaginary * cos_TP, imaginary * sin_TP
    return torch.stack([rc - is_, rs + ic, rc + is_, rs - ic], -1)


def _outer(x_4: Tensor) -> Tensor:
    return (x_4[..., :, None] * x_4[..., None, :]).flatten(-2)
