"""Foretell a conversion's error from its first layers."""

from pathlib import Path

import torch

from ..checkpoint.translation import translated
from ..options import FitOptions
from .cap_sweep import cooler
from .model import Layer
from .readout import error_by_text, score
from .selfcheck import SelfCheck
from .walk import Walk

_SHARE_OF_LAYERS = 4
_TOTAL_OVER_FIRST_QUARTER = 1.25  # error arises early: in the models measured, the whole is 1.25 to 1.8 times this part
_DRIFT_WORTH_A_LOOK = 0.1  # of the limit. Trained models end with a KL of 2 to 5 times their drift at this depth


def early_layers(depth: int) -> int:
    """The first quarter, in which most of a conversion's error arises."""
    return -(-depth // _SHARE_OF_LAYERS)


def is_time_to_look(layer: Layer, check: SelfCheck, limit: float) -> bool:
    """Whether this layer ends the first quarter, with hidden states that have drifted enough to be in doubt."""
    depth = layer.model.architecture.depth
    return layer.index + 1 == early_layers(depth) < depth and check.drift() > _DRIFT_WORTH_A_LOOK * limit


def estimate_error(last: Layer, check: SelfCheck, options: FitOptions, cap: float | None, folder: Path) -> float:
    """Take the held-out text, from where it is, through the rest of the source's layers, and compare."""
    source = last.model
    walk = Walk("Looking ahead", source, folder, visible=False)
    tensors = translated(source.tensors, source.architecture)
    reference = walk.add_copy("ahead-reference", check.reference)
    converted = walk.add_copy("ahead-converted", check.converted)

    def visit(layer: Layer) -> None:
        if cap is not None:  # an exploded head would magnify an error that the cooled one won't
            layer = layer.cooled(cooler(layer, tensors, reference, options)(cap))
        reference.advance(layer)
        converted.advance(layer)

    walk.run(visit, first_layer=last.index + 1)
    with torch.no_grad():
        return _TOTAL_OVER_FIRST_QUARTER * max(error_by_text(score(reference, converted)).values())
