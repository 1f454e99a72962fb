"""One text in a few long runs, with gaps between their positions so that it spans the model's whole context.

It stands for a real window of that length at a fraction of the cost. Short runs would not do: no model has met so
many gaps, and a few confused tokens then carry most of the error.
"""

import torch

from ..families.architecture import Architecture
from ..results.record import LongRange
from ..text.windows import Window
from .readout import Scores, mean

_RUN_STARTS = (0, 1, 4, 6)  # a Golomb ruler: no two pairs of runs are the same distance apart
_SETTLING_SHARE = 1 / 48  # of the text: this many tokens after a gap lack the neighbours that any real one has


def spread_window(text: Window, architecture: Architecture) -> Window:
    ids = text.ids[: architecture.text.max_position_embeddings]
    spare = max(0, architecture.longest_distance - len(ids))
    starts = [_RUN_STARTS[index * len(_RUN_STARTS) // len(ids)] for index in range(len(ids))]
    positions = tuple(index + spare * start // max(1, starts[-1]) for index, start in enumerate(starts))
    return Window(ids, text.kind, positions=positions)


def long_range_of(spread: Scores) -> LongRange:
    """The error over the second half."""
    positions = torch.tensor(spread.window.positions)
    settling, half = int(_SETTLING_SHARE * len(positions)), len(positions) // 2
    is_settled = positions[half:] - positions[half - settling : len(positions) - settling] == settling
    return LongRange(context=spread.window.positions[-1] + 1, error=mean([spread.error[half:][is_settled]]))
