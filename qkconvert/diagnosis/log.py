"""Where a run's logged loss went wrong, and what the learning rate and the gradients did there."""

import bisect
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..logits import INITIAL_LOGIT, MAX_CENTERED_LOGIT
from ..results.diagnosis import LogEntry, Trouble

_LEAST_RISE, _LEAST_SHARE = 0.05, 0.05  # of the loss, in nats and of its best
_NOISE_MULTIPLE = 9  # a third of this only makes up for the best so far being a lucky one
_SMOOTH_STEPS = 5  # an entry that averages so many steps can be believed by itself
_WIDTHS = (1, 3, 9, 27)  # of the running medians, in entries
_FEWEST_ENTRIES = 5
_LASTING_NANS = 3  # fp16's loss scaler skips a step now and then, with a gradient norm of NaN
_RATE_RISE = 1.1


class _Rise(NamedTuple):
    """A stretch in which the running median stood above its best. The numbers index the log's entries."""

    last_falling: int
    last_good: int
    surely_bad: int
    end: int | None  # None if it lasts
    best: float
    worst: float


class Log:
    def __init__(self, history: Iterable[Mapping[str, Any]]) -> None:
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for entry in history:
            for key, value in entry.items() if type(entry.get("step")) is int else ():
                with suppress(TypeError, ValueError):
                    by_step[entry["step"]][key] = float(value)
        self.entries = [
            LogEntry(
                step=step,
                loss=values.get("loss"),
                learning_rate=values.get("learning_rate"),
                grad_norm=values.get("grad_norm"),
                peak_logit=values.get(MAX_CENTERED_LOGIT),
            )
            for step, values in sorted(by_step.items())
        ]
        self.initial_peak = next(
            (values[INITIAL_LOGIT] for values in by_step.values() if INITIAL_LOGIT in values), None
        )
        self._losses = [entry for entry in self.entries if entry.loss is not None]

    def at(self, step: int) -> LogEntry | None:
        """The last entry with a loss, up to this step."""
        index = bisect.bisect_right(self._losses, step, key=lambda entry: entry.step)
        return self._losses[index - 1] if index else None

    def values(self, key: str, after: float = -math.inf, until: float = math.inf) -> list[float]:
        found = (getattr(entry, key) for entry in self.entries if after < entry.step <= until)
        return [value for value in found if value is not None and math.isfinite(value)]

    def trouble(self) -> Trouble | None:
        """The trouble that lasts to the end or, if there is none, the worst that the run has recovered from."""
        finite = self._before_lasting_nans()
        entries = [entry for entry in finite if math.isfinite(entry.loss or 0)]
        rise = _find_rise(np.array([entry.loss for entry in entries]), [entry.step for entry in entries])
        if len(finite) < len(self._losses) and not (rise and rise.end is None):
            last_good = finite[-1].step if finite else 0
            return self.explained(Trouble(kind="nan", after=last_good, by=self._losses[len(finite)].step), last_good)
        if rise is None:
            return None
        trouble = Trouble(
            kind="logged loss",
            after=entries[rise.last_good].step,
            by=entries[rise.surely_bad].step,
            until=None if rise.end is None else entries[rise.end].step,
            loss_before=rise.best,
            loss_after=rise.worst,
            ends_in_nan=len(finite) < len(self._losses),
        )
        return self.explained(trouble, entries[rise.last_falling].step)

    def explained(self, trouble: Trouble, last_falling: int) -> Trouble:
        """With the rate and the gradient norm, if either rose."""
        changes: dict[str, tuple[float, float]] = {}
        entry = self.at(last_falling)
        later_rates = self.values("learning_rate", last_falling, trouble.until or math.inf)
        if entry and entry.learning_rate and max(later_rates, default=0) > _RATE_RISE * entry.learning_rate:
            changes["rates"] = entry.learning_rate, max(later_rates)
        usual, since = (
            self.values("grad_norm", until=trouble.after),
            self.values("grad_norm", trouble.after, trouble.by),
        )
        if usual and max(since, default=0) > 2 * statistics.median(usual[-100:]):
            changes["grad_norms"] = statistics.median(usual[-100:]), max(since)
        return trouble.model_copy(update=changes)

    def _before_lasting_nans(self) -> list[LogEntry]:
        """The Trainer logs a loss of NaN as 0, so only the gradient norm may show it."""
        finite = list(self._losses)
        while finite and not all(math.isfinite(value or 0) for value in (finite[-1].loss, finite[-1].grad_norm)):
            finite.pop()
        rest = self._losses[len(finite) :]
        has_no_loss = any(entry.loss == 0 or not math.isfinite(entry.loss or 0) for entry in rest)
        return finite if has_no_loss or len(rest) >= _LASTING_NANS else self._losses


def _find_rise(losses: np.ndarray, steps: list[int]) -> _Rise | None:
    """A narrow median places a sudden rise best. A wide one sees a slow rise sooner, and a small one at all."""
    if len(losses) < _FEWEST_ENTRIES:
        return None
    noise = 1.4826 * float(np.median(np.abs(np.diff(losses)))) / math.sqrt(2)  # a standard deviation, robustly
    is_smooth = np.median(np.diff(steps)) >= _SMOOTH_STEPS
    lasting: _Rise | None = None
    passed = []
    for width in _WIDTHS:
        if 2 * width > len(losses) or (width == 1 and not is_smooth):
            continue
        for rise in _rises(losses, width, noise):
            if rise.end is not None:
                passed.append(rise)
            elif lasting is None or rise.last_good < lasting.last_good - 2 * width:
                lasting = rise
    return lasting or max(passed, key=lambda rise: rise.worst - rise.best, default=None)


def _rises(losses: np.ndarray, width: int, noise: float) -> Iterator[_Rise]:
    medians = np.median(np.lib.stride_tricks.sliding_window_view(losses, width), axis=1)  # each from its index on
    best = np.minimum.accumulate(medians)
    wobble = 1.25 * noise / math.sqrt(width)
    margin = np.maximum(max(_LEAST_RISE, _NOISE_MULTIPLE * wobble), _LEAST_SHARE * np.abs(best))
    excess = medians - best
    edges = np.flatnonzero(np.diff(excess > margin / 2, prepend=False, append=False))
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        if len(bad := np.flatnonzero(excess[start:stop] > margin[start:stop])):
            usual = medians[max(start - 1 - width, 0)]
            yield _Rise(
                last_falling=max(int(np.flatnonzero(excess[:start] <= wobble)[-1]) - 1, 0),
                last_good=int(start) - 1,
                surely_bad=int(start + bad[0]) + width - 1,
                end=None if stop == len(medians) else int(stop) + width // 2,
                best=float(usual),
                worst=float(np.quantile(medians[start:stop], 0.9)),
            )
