"""When a run's logits call for a rescue."""

from collections.abc import Iterable, Mapping

from torch import nn

from .parts import setting

MAX_LOGIT = "attention/max_logit"
MAX_CENTERED_LOGIT = "attention/max_centred_logit"
RESCUE_CEILING = "rescue/ceiling"

EXPLODED_LOGIT = 100
_SURELY_EXPLODED = 200  # a pretrained model may rest between the two, so there its logits must also have grown
_GROWTH = 2
_GROWTH_OVER_CAP = 1.5


class Trigger:
    """It goes by figures that all processes share, so they all decide alike."""

    def __init__(self, every: int, history: Iterable[Mapping[str, float]] = ()) -> None:
        """`history` is what the run logged before a restart."""
        self._every = every
        self._first_peak = next((entry[MAX_CENTERED_LOGIT] for entry in history if MAX_CENTERED_LOGIT in entry), None)
        self._pause = every
        self.next_try = 0  # the earliest step

    def is_due(self, step: int, figures: Mapping[str, float], model: nn.Module) -> bool:
        if self._first_peak is None:
            self._first_peak = figures[MAX_CENTERED_LOGIT]
        if step < self.next_try:
            return False
        if cooling := setting(model, "qk_norm_cooling"):  # its cap was on the raw logits
            return figures[MAX_LOGIT] > max(EXPLODED_LOGIT, _GROWTH_OVER_CAP * cooling["max_logit"])
        limit = min(max(EXPLODED_LOGIT, _GROWTH * self._first_peak), _SURELY_EXPLODED)
        return figures[MAX_CENTERED_LOGIT] > limit

    def note_failure(self, step: int) -> None:
        """Wait twice as long after each, so that fits that keep failing take little of the run's time."""
        self.next_try = step + self._pause
        self._pause *= 2

    def note_success(self) -> None:
        self._pause = self._every
