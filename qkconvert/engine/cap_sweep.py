"""What each cap on the logits would cost, before anything is fitted."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ..checkpoint.tensors import Translated
from ..fit.cooling import cooling_factors
from ..options import FitOptions
from ..results.inspection import CapCost
from ..results.record import LayerCooling
from ..text.windows import Window
from .activations import Activations
from .capping import gain_cooling, listed
from .ceiling import channel_ceilings
from .fitting import LayerFit
from .model import Layer, Model
from .readout import mean, mean_loss, score
from .walk import Walk

CAPS = (200.0, 100.0, 70.0, 50.0, 30.0, 20.0, 15.0, 10.0)
TOLERANCE = (
    0.01  # nats over the best row. An exploded head adds loss of its own, so the uncooled one may not be the best
)
_WINDOW_TOKENS = 256


def sweep_caps(model: Model, windows: Sequence[Window], options: FitOptions, folder: Path) -> list[CapCost]:
    """The uncooled model, then each cap."""
    windows = [Window(w.ids[:_WINDOW_TOKENS], w.kind) for w in windows if not w.answers and w.origin != "pictures"]
    walk, translated = Walk("Trying caps", model, folder), Translated(model.tensors, model.architecture)
    uncooled, by_cap = walk.add_activations("survey", windows), dict[float, Activations]()

    def visit(layer: Layer) -> dict[float, int]:
        cool = _cooler(layer, translated, uncooled, options)
        coolings = {cap: cool(cap) for cap in CAPS}
        for cap, cooling in coolings.items():
            if cooling and cap not in by_cap:  # up to here it has been the uncooled stream
                by_cap[cap] = walk.add_activations(f"survey-{cap:g}", windows)
                uncooled.copy(uncooled.store, by_cap[cap].store)
            if cap in by_cap:
                by_cap[cap].advance(layer.cooled(cooling))
        uncooled.advance(layer)
        heads = model.architecture.head_counts[0]
        return {cap: heads if cooling.channels else len(cooling.heads) for cap, cooling in coolings.items()}

    counts = walk.run(visit)
    plain = CapCost(cap=None, heads=0, loss=_loss(uncooled, uncooled))
    losses = {cap: _loss(uncooled, activations) for cap, activations in by_cap.items()}
    return [plain, *(CapCost(cap=c, heads=sum(n[c] for n in counts), loss=losses.get(c, plain.loss)) for c in CAPS)]


def lowest_free_cap(costs: Sequence[CapCost]) -> float:
    """If every cap costs more than the tolerance, the cheapest of them."""
    capped = {cost.cap: cost.loss for cost in costs if cost.cap}
    allowed = max(min(cost.loss for cost in costs) + TOLERANCE, min(capped.values()))
    return min(cap for cap, loss in capped.items() if loss <= allowed)


def _cooler(
    layer: Layer, translated: Translated, text: Activations, options: FitOptions
) -> Callable[[float], LayerCooling]:
    if layer.model.architecture.has_qk_norm:
        ceilings_Hd = channel_ceilings(layer, text.call(0, layer))
        return lambda cap: gain_cooling(layer, ceilings_Hd, cap)
    estimated_ceiling_H = LayerFit(layer, translated, text, options).estimated_ceilings()
    return lambda cap: LayerCooling(heads=listed(cooling_factors(estimated_ceiling_H, cap)))


@torch.no_grad()
def _loss(uncooled: Activations, activations: Activations) -> float:
    """A model that predicts no tokens has no loss, so the change in what it returns stands in."""
    if activations.model.architecture.task.readout == "tokens":
        return mean_loss(activations)
    return mean([s.error for s in score(uncooled, activations)])
