"""What each cap on the logits would cost, before anything is fitted."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ..checkpoint.translation import translated
from ..data.windows import Window
from ..fit.cooling import cooling_factors
from ..lazy import Tensors
from ..options import FitOptions
from ..results.inspection import CapCost
from ..results.record import LayerCooling
from .activations import Activations
from .capping import gain_cooling, listed
from .ceiling import channel_ceilings
from .fitting import LayerFit
from .model import Layer, Model
from .readout import mean, score, window_losses
from .walk import Walk

CAPS = (200.0, 100.0, 70.0, 50.0, 30.0, 20.0, 15.0, 10.0)
TOLERANCE = 0.01  # nats over the best cap. An exploded head adds loss of its own, so no cap at all may not be the best
_OTHER_TEXT_TOLERANCE = 0.04  # the same on the built-in text, when --data decides. It leaves room under the limit
_WINDOW_TOKENS = 256


def sweep_caps(model: Model, windows: Sequence[Window], options: FitOptions, folder: Path) -> list[CapCost]:
    """The cost of the uncooled model, then of each cap."""
    windows = [Window(w.ids[:_WINDOW_TOKENS], w.kind) for w in windows if not w.answers and w.origin != "pictures"]
    walk, tensors = Walk("Trying caps", model, folder), translated(model.tensors, model.architecture)
    uncooled, by_cap = walk.add_activations("sweep", windows), dict[float, Activations]()
    heads = model.architecture.head_counts[0]

    def visit(layer: Layer) -> dict[float, int]:
        cool, counts = cooler(layer, tensors, uncooled, options), {}
        for cap in CAPS:
            cooling = cool(cap)
            if cooling and cap not in by_cap:  # up to here it has been the uncooled model
                by_cap[cap] = walk.add_copy(f"sweep-{cap:g}", uncooled)
            if cap in by_cap:
                by_cap[cap].advance(layer.cooled(cooling))
            counts[cap] = heads if cooling.channels else len(cooling.heads)
        uncooled.advance(layer)
        return counts

    counts_by_layer = walk.run(visit)
    costs = [_cost(uncooled, uncooled)]
    for cap in CAPS:
        cost = _cost(uncooled, by_cap[cap]) if cap in by_cap else costs[0]
        costs.append(cost.model_copy(update={"cap": cap, "heads": sum(counts[cap] for counts in counts_by_layer)}))
    return costs


def lowest_free_cap(costs: Sequence[CapCost]) -> float:
    """The lowest cap whose loss is near the best. If every cap costs more than that, the cheapest of them."""
    uncooled, *capped = costs
    if uncooled.built_in_loss is not None:  # narrow data must not vouch for a cap that ruins the rest of the model
        allowed = uncooled.built_in_loss + _OTHER_TEXT_TOLERANCE
        capped = [cost for cost in capped if (cost.built_in_loss or 0) <= allowed] or capped[:1]
    best = min(cost.loss for cost in capped)
    allowed = max(min(uncooled.loss, best) + TOLERANCE, best)
    return min(cost.cap for cost in capped if cost.cap and cost.loss <= allowed)


def cooler(
    layer: Layer, translated: Tensors, text: Activations, options: FitOptions
) -> Callable[[float], LayerCooling]:
    """A function from a cap to about the cooling that this layer would need for it."""
    if layer.model.architecture.has_qk_norm:
        ceilings_Hd = channel_ceilings(layer, text.call(0, layer))
        return lambda cap: gain_cooling(layer, ceilings_Hd, cap)
    estimated_ceiling_H = LayerFit(layer, translated, text, options).estimated_ceilings()
    return lambda cap: LayerCooling(heads=listed(cooling_factors(estimated_ceiling_H, cap)))


@torch.no_grad()
def _cost(uncooled: Activations, cooled: Activations) -> CapCost:
    if cooled.model.architecture.task.readout == "tokens":
        losses = window_losses(cooled)
    else:  # such a model has no loss, so the change in what it returns stands in
        losses = [s.error for s in score(uncooled, cooled)]
    by_origin = defaultdict(list)
    for window, loss in zip(cooled.windows, losses, strict=True):
        by_origin[window.origin].append(loss)
    if "built-in" not in by_origin:  # a run with no tokenizer has only its own ids
        return CapCost(cap=None, heads=0, loss=mean(by_origin["data"]))
    built_in = mean(by_origin["built-in"])
    if "data" in by_origin:
        return CapCost(cap=None, heads=0, loss=mean(by_origin["data"]), built_in_loss=built_in)
    return CapCost(cap=None, heads=0, loss=built_in)
