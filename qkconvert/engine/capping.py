"""Bring one layer's ceiling under a cap, by cooling as little as will do."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from ..fit.cooling import cooling_factors
from ..fit.layer import HEADROOM_SHARES, Fitted
from ..results.record import LayerCooling
from .ceiling import channel_ceilings
from .fitting import LayerFit
from .model import Call, Layer

Ceiling = Callable[[Fitted], float]  # that of the layer as it would be saved
_MARGIN = 0.985


def cool_heads(fit: LayerFit, ceiling: Ceiling, cap: float) -> tuple[Fitted, LayerCooling]:
    """The ceiling is only estimated, so the fit is tried, and tried again with a lower limit until it holds."""
    estimated_ceiling_H = fit.estimated_ceilings()
    highest = estimated_ceiling_H.max().item()
    limit = highest if highest * HEADROOM_SHARES[0] <= cap else cap
    for attempt in itertools.count(1):
        factor_H = cooling_factors(estimated_ceiling_H, limit)
        fitted = fit.fit(factor_H)
        if (found := ceiling(fitted)) <= cap:
            break
        limit *= cap / found * _MARGIN**attempt
    return fitted, LayerCooling(heads=listed(factor_H))


def lower_gains(layer: Layer, call: Call, ceiling: Ceiling, cap: float) -> tuple[Fitted, LayerCooling]:
    """For a layer that has its norms already, and so ignores the scale of q's rows."""
    offset, norm = layer.model.architecture.family.gain_offset, layer.attention.q_norm
    name, offset = ("temperature", 0) if hasattr(norm, "temperature") else ("weight", offset)
    gains, ceilings_Hd = getattr(norm, name) + offset, channel_ceilings(layer, call)
    for attempt in itertools.count(ceilings_Hd.max().item() > cap):
        cooling = gain_cooling(layer, ceilings_Hd, cap * _MARGIN**attempt)
        factors = torch.tensor(_factors(cooling, layer), device=gains.device)
        fitted = Fitted({f"q_norm.{name}": (gains.view(len(factors), -1) * factors[:, None]).flatten()}, {})
        if ceiling(fitted) <= cap:
            break
    return fitted, cooling


def gain_cooling(layer: Layer, ceilings_Hd: Tensor, limit: float) -> LayerCooling:
    """Each head apart if it has gains of its own, and otherwise each channel."""
    if layer.model.architecture.style == "qwen3":
        return LayerCooling(channels=listed(cooling_factors(ceilings_Hd.amax(0), limit)))
    return LayerCooling(heads=listed(cooling_factors(ceilings_Hd.amax(1), limit)))


def listed(factors: Tensor) -> dict[int, float]:
    return {index: factor for index, factor in enumerate(factors.tolist()) if factor < 1}


def _factors(cooling: LayerCooling, layer: Layer) -> list[float]:
    architecture = layer.model.architecture
    if architecture.style == "qwen3":
        return [cooling.channels.get(channel, 1.0) for channel in range(architecture.head_dim)]
    return [cooling.heads.get(head, 1.0) for head in range(architecture.head_counts[0])]
