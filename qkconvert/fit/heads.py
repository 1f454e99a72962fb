"""A layer's q and k weights, and the changes to them that attention can't see."""

from dataclasses import dataclass

import torch
from torch import Tensor

_STILL_RADIANS, _STILL_TOKENS = 0.05, 512
_OFFSET_DEVIATIONS = 8


def project(x_TD: Tensor, w_HdD: Tensor) -> Tensor:
    """[T, H, d]"""
    return (x_TD @ w_HdD.flatten(0, 1).T).unflatten(-1, w_HdD.shape[:2])


@dataclass(frozen=True)
class Heads:
    """The methods change the weights in place."""

    q_HdD: Tensor
    k_KdD: Tensor
    has_bias: bool

    @property
    def by_key_head(self) -> tuple[Tensor, Tensor]:
        """Views of q and k as [K, heads that share that key head, d, D]."""
        return self.q_HdD.unflatten(0, (len(self.k_KdD), -1)), self.k_KdD[:, None]

    def remove_key_offsets(self, x_TD: Tensor, radians_P: Tensor) -> bool:
        """Subtract k's huge constants (Qwen2 has some near 170) in channels that RoPE hardly turns.

        They add the same amount to every logit of a query. Softmax ignores that, but a norm's small errors scale it.
        """
        if not self.has_bias:
            return False
        deviation_Kd, mean_Kd = torch.std_mean(project(x_TD, self.k_KdD), dim=0)
        is_still_d = (radians_P * _STILL_TOKENS < _STILL_RADIANS).repeat(2)
        is_offset_Kd = is_still_d & (mean_Kd.abs() > _OFFSET_DEVIATIONS * deviation_Kd)
        self.k_KdD[..., -1] -= mean_Kd * is_offset_Kd
        return bool(is_offset_Kd.any())

    def turn(self, key_head: int, pair: int, angle: Tensor) -> None:
        """Rotate one RoPE pair of a key head and of its query heads alike, which commutes with RoPE."""
        cos, sin = angle.cos(), angle.sin()
        for w in self.by_key_head:
            first, second = w[key_head].unflatten(1, (2, -1))[:, :, pair].unbind(1)
            turned = first * cos + second * sin, second * cos - first * sin
            first.copy_(turned[0])
            second.copy_(turned[1])

    def balance(self, x_TD: Tensor) -> None:
        """Scale k up and q down, or the reverse, so that they are as short as can be and heads can share a gain."""
        q, k = self.by_key_head
        q_KGP, k_KGP = (
            project(x_TD, w).square().mean(0).view(len(k), -1, 2, w.shape[1] // 2).sum(2)
            for w in (self.q_HdD, self.k_KdD)
        )
        by_pair = _balancing_factor(q_KGP.mean(1, keepdim=True), k_KGP)
        longest_query = (q_KGP / by_pair**2).sum(-1, keepdim=True).amax(1, keepdim=True)
        by_head = _balancing_factor(longest_query, (k_KGP * by_pair**2).sum(-1, keepdim=True))
        factor = (by_pair * by_head).repeat(1, 1, 2)[..., None]
        q /= factor
        k *= factor


def _balancing_factor(q_square: Tensor, k_square: Tensor) -> Tensor:
    floor = 1e-4 * torch.minimum(q_square.mean(), k_square.mean()) + 1e-12  # pruned heads are all zeros
    return ((q_square + floor) / (k_square + floor)) ** 0.25
