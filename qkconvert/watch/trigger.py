"""When a run's logits call for a rescue."""

from collections.abc import Mapping, Sequence

from torch import nn

from ..logits import EXPLODED_CEILING, INITIAL_LOGIT, LARGE_LOGIT, MAX_CENTERED_LOGIT, MAX_LOGIT, has_exploded
from .parts import setting

_GROWTH_OVER_CAP = 1.5


class Trigger:
    """It goes by figures that all processes share, so they all decide alike."""

    def __init__(self, every: int, history: Sequence[Mapping[str, float]] = ()) -> None:
        """`history` is what the run logged before a restart."""
        self._every = every
        self.initial_peak = _first(history, INITIAL_LOGIT)
        self._first_peak = _first(history, MAX_CENTERED_LOGIT)
        self._pause = every
        self.next_try = 0  # the earliest step

    def is_due(self, step: int, figures: Mapping[str, float], model: nn.Module) -> bool:
        if self._first_peak is None:
            self._first_peak = figures[MAX_CENTERED_LOGIT]
        if step < self.next_try:
            return False
        if cooling := setting(model, "qk_norm_cooling"):  # its cap was on the raw logits
            return figures[MAX_LOGIT] > max(LARGE_LOGIT, _GROWTH_OVER_CAP * cooling["max_logit"])
        peak = figures[MAX_CENTERED_LOGIT]
        if self.initial_peak is None:  # it may have exploded before it was watched
            return has_exploded(peak, self._first_peak) or peak > EXPLODED_CEILING
        return has_exploded(peak, self.initial_peak)

    def note_failure(self, step: int) -> None:
        """Wait twice as long after each, so that fits that keep failing take little of the run's time."""
        self.next_try = step + self._pause
        self._pause *= 2

    def note_success(self) -> None:
        self._pause = self._every


def _first(history: Sequence[Mapping[str, float]], key: str) -> float | None:
    return next((entry[key] for entry in history if key in entry), None)
