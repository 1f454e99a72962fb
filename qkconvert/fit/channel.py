"""What it costs to give up a direction in a RoPE pair: the variance, under attention, of the change in the logits.

Write a pair as a complex number z. Keeping only the direction at angle a gives (z + e^{2ia} conj(z)) / 2, so any
such change to a logit is bilinear in four numbers of the query and four of the key: z and conj(z), each after RoPE.
One pass gathers their moments, which then price every angle.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .context import AttentionSample, Context

ANGLES = torch.arange(32, dtype=torch.float32) * torch.pi / 32


@dataclass(frozen=True)
class Costs:
    direction_KPA: Tensor  # of dropping, from q and from k, the direction at each of ANGLES
    pair_KP: Tensor  # of dropping the whole pair


def measure_costs(context: Context, attention_samples: Iterable[AttentionSample]) -> Costs:
    output_metric_Hdd = context.o_HdD @ context.o_HdD.mT
    measured = (_measure(context, output_metric_Hdd, attention_sample) for attention_sample in attention_samples)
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


def _measure(context: Context, metric_Hdd: Tensor, attention_sample: AttentionSample) -> tuple[Tensor, Tensor, Tensor]:
    """For one window, by [K, G]: each pair's moments and size, and what is at stake in the head."""
    asked_Q, p_KGQT, (keys, tokens, _) = attention_sample.asked_Q, attention_sample.p_KGQT, attention_sample.k_KTd.shape
    q_KGQP4 = _features(attention_sample.q_KGQd, context.cos_TP[asked_Q], context.sin_TP[asked_Q])
    k_KTP4 = _features(attention_sample.k_KTd, context.cos_TP[:tokens], context.sin_TP[:tokens])

    def expected(values_KT: Tensor) -> Tensor:
        flat = p_KGQT.flatten(1, 2) @ values_KT.flatten(2)
        return flat.view(*p_KGQT.shape[:3], *values_KT.shape[2:])

    k_second = expected(_outer(k_KTP4))
    moments = torch.einsum("kgqpx,kgqpy->kgpxy", _outer(q_KGQP4), k_second - _outer(expected(k_KTP4)))
    sizes = (q_KGQP4.square().sum(-1) * k_second[..., ::5].sum(-1)).sum(2)

    # Moving attention matters as far as the values differ once they are written to the residual stream.
    v_KTd, metric = attention_sample.v_KTd, metric_Hdd.unflatten(0, (keys, -1))
    v_square_KGT = ((v_KTd[:, None] @ metric) * v_KTd[:, None]).sum(-1)
    mean_KGQd = expected(v_KTd)
    stakes = (p_KGQT.sum(2) * v_square_KGT).sum(-1) - ((mean_KGQd @ metric) * mean_KGQd).sum((2, 3))
    return moments, sizes, stakes.clamp_min(0)


def _features(z_Td: Tensor, cos_TP: Tensor, sin_TP: Tensor) -> Tensor:
    """z and conj(z) after RoPE: [..., T, P, 4]."""
    real, imaginary = z_Td.chunk(2, -1)
    rc, rs, ic, is_ = real * cos_TP, real * sin_TP, imaginary * cos_TP, imaginary * sin_TP
    return torch.stack([rc - is_, rs + ic, rc + is_, rs - ic], -1)


def _outer(x_4: Tensor) -> Tensor:
    return (x_4[..., :, None] * x_4[..., None, :]).flatten(-2)
