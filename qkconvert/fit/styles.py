"""Where each style of norm can hide its ballast, and how it stores its gains."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .channel_selector import ChannelSelector
from .heads import Heads

BALLAST_GAIN = 2.0**-14  # zero in effect, but some fused norm kernels give NaN gradients for an exact zero

Channels = tuple[list[int], list[int]]  # of each q vector and each k vector that is normalized


def _one_channel_for_all(heads: Heads, selector: ChannelSelector) -> Channels:
    pair = int(selector.costs.direction_KPA.amin(-1).sum(0).argmin())
    for key_head in range(len(heads.k_KdD)):
        selector.free(key_head, pair)
    return [pair] * len(heads.q_HdD), [pair] * len(heads.k_KdD)


def _a_channel_per_key_head(heads: Heads, selector: ChannelSelector) -> Channels:
    pairs_K = selector.costs.direction_KPA.amin(-1).argmin(-1)
    for key_head, pair in enumerate(pairs_K.tolist()):
        selector.free(key_head, pair)
    return pairs_K.repeat_interleave(len(heads.q_HdD) // len(pairs_K)).tolist(), pairs_K.tolist()


def _two_pairs_per_key_head(heads: Heads, selector: ChannelSelector) -> Channels:
    """No gain can hide the ballast, so q's and k's each go in a pair where the other has only zeros."""
    pairs_K2 = selector.costs.pair_KP.argsort(dim=-1, stable=True)[:, :2]
    for key_head, pairs in enumerate(pairs_K2.tolist()):
        for pair in pairs:
            selector.free_whole(key_head, pair)
    return pairs_K2[:, 0].repeat_interleave(len(heads.q_HdD) // len(pairs_K2)).tolist(), pairs_K2[:, 1].tolist()


def _one_channel_in_one_head(heads: Heads, selector: ChannelSelector) -> Channels:
    key_head, pair = divmod(int(selector.costs.direction_KPA.amin(-1).argmin()), selector.costs.pair_KP.shape[1])
    selector.free(key_head, pair)
    group, dim = len(heads.q_HdD) // len(heads.k_KdD), heads.k_KdD.shape[1]
    return [key_head * group * dim + pair], [key_head * dim + pair]


def _gains(rms_V: Tensor, channels: list[int], width: int) -> Tensor:
    gains = rms_V[:, None].repeat(1, width)
    gains[list(range(len(channels))), channels] = BALLAST_GAIN
    return gains


def _store_vectors(
    heads: Heads, rms: tuple[Tensor, Tensor], channels: Channels, full: bool = False
) -> dict[str, Tensor]:
    sides = zip("qk", (heads.q_HdD, heads.k_KdD), rms, channels, strict=True)
    return {f"{s}_norm.weight": _gains(r, c, w.shape[1] * (len(w) if full else 1))[0] for s, w, r, c in sides}


def _store_full_width(heads: Heads, rms: tuple[Tensor, Tensor], channels: Channels) -> dict[str, Tensor]:
    return _store_vectors(heads, rms, channels, full=True)


def _store_per_head(heads: Heads, rms: tuple[Tensor, Tensor], channels: Channels) -> dict[str, Tensor]:
    dim = heads.k_KdD.shape[1]
    temperature = torch.full_like(rms[0], dim**-0.5)
    return {
        "q_norm.weight": _gains(rms[0], channels[0], dim),
        "q_norm.temperature": temperature,
        "k_norm.weight": _gains(rms[1], channels[1], dim),
    }


def _store_cosine(heads: Heads, rms: tuple[Tensor, Tensor], channels: Channels) -> dict[str, Tensor]:
    """The temperature is the product of the two lengths, times the 1/sqrt(d) that it replaces."""
    product = rms[0].view(len(rms[1]), -1) * rms[1][:, None]
    return {"q_norm.temperature": product.flatten() * heads.k_KdD.shape[1] ** 0.5}


@dataclass(frozen=True)
class NormStyle:
    select_channels: Callable[[Heads, ChannelSelector], Channels]
    store: Callable[[Heads, tuple[Tensor, Tensor], Channels], dict[str, Tensor]]
    shares_gain: bool = False
    spans_heads: bool = False

    def vectors(self, w_HdD: Tensor) -> Tensor:
        """A view of the weights by normalized vector: [V, width, D]."""
        return w_HdD.flatten(0, 1)[None] if self.spans_heads else w_HdD


STYLES = {
    "qwen3": NormStyle(_one_channel_for_all, _store_vectors, shares_gain=True),
    "per-head": NormStyle(_a_channel_per_key_head, _store_per_head),
    "cosine": NormStyle(_two_pairs_per_key_head, _store_cosine),
    "full-width": NormStyle(_one_channel_in_one_head, _store_full_width, spans_heads=True),
}
