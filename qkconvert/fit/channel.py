"""What it costs to give up a direction in a RoPE pair: the variance, under attention, of the change in the logits.

Write a pair as a complex number z. Keeping only the direction at angle a gives (z + e^{2ia} conj(z)) / 2, so any
such change to a logit is bilinear in four numbers of the query and four of the key: z and conj(z), each after RoPE.
One pass gathers their moments, which then price every angle.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .context import AttentionSample, Context

ANGLES = torch.arange(32, dtype=torch.float32) * torch.pi / 32


@dataclass(frozen=True)
class Costs:
    direction_KPA: Tensor  # of dropping, from q and from k, the direction at each of ANGLES
    pair_KP: Tensor  # of dropping the whole pair
    unit_variance_K: Tensor  # of a change in the logits whose variance is 1


class _Measured(NamedTuple):
    """Sums over the queries of one or more windows."""

    moments: Tensor  # of each pair: [K, G, P, 16, 16]
    sizes_KGP: Tensor
    stakes_KG: Tensor  # how much it matters where the head attends
    queries: Tensor


def measure_costs(context: Context, attention_samples: Iterable[AttentionSample]) -> Costs:
    output_metric_Hdd = context.o_HdD @ context.o_HdD.mT
    attention_samples = iter(attention_samples)
    total = _measure(context, output_metric_Hdd, next(attention_samples))
    for attention_sample in attention_samples:
        total = _Measured(*map(torch.add, total, _measure(context, output_metric_Hdd, attention_sample)))
    moments = (total.moments * total.stakes_KG[..., None, None, None]).sum(1).cpu().double()
    moments = moments.unflatten(-1, (4, 4)).unflatten(2, (4, 4))
    # A huge pair must not look free by cancellation.
    rounding_KP = 1e-6 * (total.sizes_KGP * total.stakes_KG[..., None]).sum(1).cpu()

    cos, sin = (2 * ANGLES).cos(), (2 * ANGLES).sin()
    identity = torch.eye(2).expand(len(ANGLES), 2, 2)
    whole = torch.cat([identity, torch.zeros_like(identity)], -1)
    kept = torch.cat([identity, -torch.stack([cos, -sin, sin, cos], -1).view(-1, 2, 2)], -1) / 2

    def price(change_A44: Tensor) -> Tensor:
        change_A44 = change_A44.double()
        return torch.einsum("aik,ajl,hpijkl->hpa", change_A44, change_A44, moments) + rounding_KP[..., None]

    return Costs(
        direction_KPA=price(whole.mT @ whole - kept.mT @ kept),
        pair_KP=price(whole.mT @ whole)[..., 0],
        unit_variance_K=total.stakes_KG.sum(1).cpu() * total.queries / context.scaling**2,
    )


def _measure(context: Context, metric_Hdd: Tensor, attention_sample: AttentionSample) -> _Measured:
    asked_Q, p_KGQT = attention_sample.asked_Q, attention_sample.p_KGQT
    keys, tokens, _ = attention_sample.k_KTd.shape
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
    return _Measured(moments, sizes, stakes.clamp_min(0), torch.tensor(len(asked_Q)))


def _features(z_Td: Tensor, cos_TP: Tensor, sin_TP: Tensor) -> Tensor:
    """z and conj(z) after RoPE: [..., T, P, 4]."""
    real, imaginary = z_Td.chunk(2, -1)
    rc, rs, ic, is_ = real * cos_TP, real * sin_TP, imaginary * cos_TP, imaginary * sin_TP
    return torch.stack([rc - is_, rs + ic, rc + is_, rs - ic], -1)


def _outer(x_4: Tensor) -> Tensor:
    return (x_4[..., :, None] * x_4[..., None, :]).flatten(-2)
