"""A layer's q and k weights, and the changes to their rows."""

import itertools

import torch
from torch import Tensor

from .maps import RowMap


def project(x_TD: Tensor, w_HdD: Tensor) -> Tensor:
    """[T, H, d]"""
    return (x_TD @ w_HdD.flatten(0, 1).T).unflatten(-1, w_HdD.shape[:2])


class Heads:
    """The methods change the weights in place, and keep count of what they did to the rows."""

    def __init__(self, q_HdD: Tensor, k_KdD: Tensor, has_bias: bool) -> None:
        self.q_HdD, self.k_KdD, self.has_bias = q_HdD, k_KdD, has_bias
        identity = torch.eye(q_HdD.shape[1], device=q_HdD.device)
        self.maps = [
            RowMap(identity.repeat(len(w), 1, 1), w.new_zeros(w.shape[:2], dtype=torch.bool)) for w in (q_HdD, k_KdD)
        ]

    def _by_key_head(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Views as [K, heads that share that key head, d, ...]."""
        return q.unflatten(0, (len(k), -1)), k[:, None]

    def _weights_and_maps(self) -> list[tuple[Tensor, Tensor]]:
        """A map's rows change just as the weight's do."""
        return [self._by_key_head(self.q_HdD, self.k_KdD), self._by_key_head(*(m.matrix_Hdd for m in self.maps))]

    def pair_squares(self, x_TD: Tensor) -> tuple[Tensor, Tensor]:
        """The mean squared length of each RoPE pair of q and of k: [K, heads that share that key head, P]."""
        q_KGP, k_KGP = (
            project(x_TD, w).square().mean(0).view(len(self.k_KdD), -1, 2, w.shape[1] // 2).sum(2)
            for w in (self.q_HdD, self.k_KdD)
        )
        return q_KGP, k_KGP

    def cool(self, factor_H: Tensor) -> None:
        """Scale each query head's logits. This is the one change that attention does see."""
        for q in (self.q_HdD, self.maps[0].matrix_Hdd):
            q *= factor_H[:, None, None]

    def absorb_norms(self, x_TD: Tensor, gains: tuple[Tensor, Tensor]) -> None:
        """Fold in norms that are there already, as if each head's RMS were constant. Ballast makes it nearly so."""
        for w_HdD, gain_d, row_map in zip((self.q_HdD, self.k_KdD), gains, self.maps, strict=True):
            rms_H = project(x_TD, w_HdD).square().mean(-1).sqrt().mean(0) + 1e-12
            w_HdD *= (gain_d / rms_H[:, None])[..., None]
            invertible_d = torch.where(gain_d.abs() > 0.01 * gain_d.abs().mean(), gain_d, gain_d.abs().mean())
            row_map.matrix_Hdd.mul_((invertible_d / rms_H[:, None])[..., None])

    def spread(self, key_head: int, channel: int, q_share_d: Tensor, k_share_d: Tensor) -> None:
        """Add a share of this row to each row of a key head, and likewise in its query heads."""
        for q, k in self._weights_and_maps():
            for w, share_d in ((q, q_share_d), (k, k_share_d)):
                w[key_head] += share_d.to(w.device)[:, None] * w[key_head, :, channel, None]

    def empty(self, key_head: int, channels: list[int]) -> None:
        """Zero these rows of a key head and of its query heads."""
        for w in self._by_key_head(self.q_HdD, self.k_KdD):
            w[key_head, :, channels] = 0
        for fresh in self._by_key_head(*(m.fresh_Hd for m in self.maps)):
            fresh[key_head, :, channels] = True

    def empty_pair(self, key_head: int, pair: int) -> None:
        self.empty(key_head, [pair, pair + self.k_KdD.shape[1] // 2])

    def rotate_pair(self, key_head: int, pair: int, angle: Tensor) -> None:
        """Rotate one RoPE pair of a key head and of its query heads alike, which commutes with RoPE."""
        cos, sin = angle.cos(), angle.sin()
        for w in itertools.chain(*self._weights_and_maps()):
            first, second = w[key_head].unflatten(1, (2, -1))[:, :, pair].unbind(1)
            rotated = first * cos + second * sin, second * cos - first * sin
            first.copy_(rotated[0])
            second.copy_(rotated[1])

    def balance(self, x_TD: Tensor) -> None:
        """Scale k up and q down, or the reverse, so that they are as short as can be and heads can share a gain."""
        q_KGP, k_KGP = self.pair_squares(x_TD)
        by_pair = _balancing_factor(q_KGP.mean(1, keepdim=True), k_KGP)
        longest_query = (q_KGP / by_pair**2).sum(-1, keepdim=True).amax(1, keepdim=True)
        by_head = _balancing_factor(longest_query, (k_KGP * by_pair**2).sum(-1, keepdim=True))
        self._move_length_to_keys(by_pair * by_head)

    def balance_like(self, other: "Heads", x_TD: Tensor) -> None:
        """Share each pair's length between q and k as `other` does."""
        self._move_length_to_keys(self._imbalance(x_TD) / other._imbalance(x_TD))

    def _imbalance(self, x_TD: Tensor) -> Tensor:
        q_KGP, k_KGP = self.pair_squares(x_TD)
        return _balancing_factor(q_KGP.mean(1, keepdim=True), k_KGP)

    def _move_length_to_keys(self, factor_K1P: Tensor) -> None:
        factor = factor_K1P.repeat(1, 1, 2)[..., None]
        for q, k in self._weights_and_maps():
            q /= factor
            k *= factor


def _balancing_factor(q_square: Tensor, k_square: Tensor) -> Tensor:
    floor = 1e-4 * torch.minimum(q_square.mean(), k_square.mean()) + 1e-12  # pruned heads are all zeros
    return ((q_square + floor) / (k_square + floor)) ** 0.25
