"""A short text in a few runs, with gaps between their positions so that it spans the model's whole context."""

from collections.abc import Sequence

import torch

from ..families.architecture import Architecture
from ..results.record import LongRange
from ..text.windows import Window
from .readout import Scores, mean

_TOKENS = 256
_RUN_STARTS = (0, 1, 4, 9, 15, 22, 32, 34)  # a Golomb ruler: no two pairs of runs are the same distance apart


def spread_window(windows: Sequence[Window], architecture: Architecture) -> Window:
    """Short windows are joined, since the source itself breaks down on runs of only a few neighbours."""
    texts = [window for window in windows if not (window.answers or window.images)]
    texts.sort(key=lambda window: window.origin != "built-in")
    ids = torch.cat([window.ids for window in texts])[: min(_TOKENS, architecture.text.max_position_embeddings)]
    spare = max(0, architecture.longest_distance - len(ids))
    starts = [_RUN_STARTS[index * len(_RUN_STARTS) // len(ids)] for index in range(len(ids))]
    positions = tuple(index + spare * start // max(1, starts[-1]) for index, start in enumerate(starts))
    return Window(ids, texts[0].kind, positions=positions)


def long_range_of(spread: Scores) -> LongRange:
    """The token just after a gap doesn't count. No real token lacks a neighbour, and a nudge can make it a sink."""
    positions = torch.tensor(spread.window.positions)
    has_neighbour = positions.diff(prepend=positions[:1]) <= 1
    return LongRange(context=spread.window.positions[-1] + 1, error=mean([spread.error[has_neighbour]]))
