"""Which heads have exploded logits, and by how much to scale them down."""

import torch
from torch import Tensor

from .context import Context
from .heads import Heads
from .offsets import remove_key_offsets


def estimate_ceilings(heads: Heads, context: Context, sample: list[Tensor], headroom: float) -> Tensor:
    """For each query head, about the ceiling that it would force on its layer. Spoils `heads`.

    That is the product of the lengths of q and k, once they are balanced and rid of offsets that softmax ignores.
    """
    for term in remove_key_offsets(heads, context, sample):
        term.write(heads)
    q_KGP, k_KGP = heads.pair_squares(torch.cat(sample))
    stretch_P = context.cos_TP[0] ** 2  # YaRN lengthens both q and k
    return ((q_KGP * k_KGP).sqrt() * stretch_P).sum(-1).flatten() * context.scaling * headroom


def cooling_factors(estimated_ceiling_H: Tensor, limit: float) -> Tensor:
    """An exploded head is nearly one-hot, and stays sharp when scaled to the limit. Others stay as they are."""
    return torch.where(estimated_ceiling_H > limit, limit / estimated_ceiling_H, 1)
