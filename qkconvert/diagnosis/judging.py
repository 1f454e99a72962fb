"""Judge a run from its log and from as few checkpoints as will do."""

import bisect

from ..checkpoint.run import SavedStep
from ..errors import NotFinite
from ..logits import DIVERGED_LOGIT, LARGE_LOGIT, LOGIT_GROWTH, has_exploded
from ..results.diagnosis import Diagnosis, Logits, Trouble
from .log import Log
from .measurements import Measurements

_SAMPLES = 5  # checkpoints that are measured where the log shows nothing, before bisecting between two of them
_LEAST_RISE, _LEAST_SHARE = 0.05, 0.02  # of the held-out loss, in nats and of its best
_DRIFT = 5  # a healthy fine-tune may lose this many times as much on text that is not its own
_FEWEST_STEPS = 20  # over which steady logits are known to be steady


class Judgement:
    """`sound_until` counts the checkpoints, from the oldest, that are from before any damage."""

    def __init__(self, measurements: Measurements) -> None:
        self._measured, self._steps = measurements, measurements.run.steps
        self.log = Log(measurements.run.log())
        last = measurements.sound(reversed(self._steps))
        if last is None:
            raise measurements.errors[self._steps[-1]]
        self.last: SavedStep = last
        self._first = measurements.sound(self._steps) or last
        self.sound_until = len(self._steps)
        self.trouble = self.log.trouble()
        if self.trouble and self.trouble.until is None:
            self._place(self.trouble)
        else:
            self.trouble = self._find_in_checkpoints() or self.trouble

    def candidates(self) -> list[SavedStep]:
        """From the best to resume: the latest before the damage, then earlier ones, then the least damaged."""
        return [*reversed(self._steps[: self.sound_until]), *self._steps[self.sound_until :]]

    def diagnosis(self, chosen: SavedStep) -> Diagnosis:
        before = self._measured.sound(reversed(self._steps[: self.sound_until]))
        order = self._order_of_explosion(before)
        latest_step = max(self._steps[-1].step, *(entry.step for entry in self.log.entries[-1:]), 0)
        return Diagnosis(
            run=str(self._measured.run.path),
            logits=order or self._state_of_logits(),
            trouble=self.trouble,
            peaks=self._peaks_to_name(before),
            checkpoint=str(chosen.path),
            step=chosen.step,
            steps_given_up=latest_step - chosen.step,
            is_damaged=self._steps.index(chosen) >= self.sound_until,
            sound_step=before.step if before else None,
        )

    # When the damage began.

    def _place(self, trouble: Trouble) -> None:
        """The log leaves open only the checkpoints between its last good entry and its first bad one."""
        good = sum(saved.step < trouble.after for saved in self._steps)
        bad = sum(saved.step < trouble.by for saved in self._steps)
        self.sound_until = good
        if good < bad and (reference := self._measured.sound([*reversed(self._steps[:good]), *self._steps[good:bad]])):
            self.sound_until = self._bisect(reference, max(good, self._steps.index(reference) + 1), bad)

    def _find_in_checkpoints(self) -> Trouble | None:
        """For a log that is missing, coarse or noisy."""
        samples = self._samples()
        best = min(samples.values(), key=lambda saved: self._loss(saved) or 0, default=None)
        if best is None or not self._is_worse(self.last, best):
            return self._nan_after_the_last()
        good = max(index for index, saved in samples.items() if not self._is_worse(saved, best))
        bad = min(index for index in samples if index > good)
        self.sound_until = self._bisect(best, good + 1, bad)
        trouble = Trouble(
            kind="held-out loss",
            after=self._steps[self.sound_until - 1].step,
            by=self._steps[self.sound_until].step,
            loss_before=self._loss(best),
            loss_after=self._loss(self.last),
        )
        explained = self.log.explained(trouble, trouble.after)
        return explained if explained.rates else self.log.explained(trouble, best.step)

    def _samples(self) -> dict[int, SavedStep]:
        """A few that have a loss, evenly from the first to the last, by their places in the run."""
        first, last = self._steps.index(self._first), self._steps.index(self.last)
        places = (first + round(part * (last - first) / (_SAMPLES - 1)) for part in range(_SAMPLES))
        return {index: self._steps[index] for index in places if self._loss(self._steps[index]) is not None}

    def _nan_after_the_last(self) -> Trouble | None:
        later = self._steps[self._steps.index(self.last) + 1 :]
        if first_bad := next((saved for saved in later if isinstance(self._measured.errors[saved], NotFinite)), None):
            self.sound_until = self._steps.index(first_bad)
            return self.log.explained(Trouble(kind="nan", after=self.last.step, by=first_bad.step), self.last.step)
        return None

    def _bisect(self, reference: SavedStep, start: int, stop: int) -> int:
        """The first of these that is worse than `reference`, or else `stop`."""
        return bisect.bisect_left(self._steps, True, start, stop, key=lambda saved: self._is_worse(saved, reference))

    def _is_worse(self, saved: SavedStep, reference: SavedStep) -> bool:
        loss, best = self._loss(saved), self._loss(reference)
        if loss is None or best is None:
            return isinstance(self._measured.errors.get(saved), NotFinite)
        margin = max(_LEAST_RISE, _LEAST_SHARE * best)
        may_be_drift = not self._measured.has_own_text and self._peak(saved) < LOGIT_GROWTH * self._peak(reference)
        return loss > best + margin * (_DRIFT if may_be_drift else 1)

    # Whether the logits have a part in it.

    def _order_of_explosion(self, before: SavedStep | None) -> Logits | None:
        """Against the damage. None if there is none, or the logits stayed as they were."""
        if not self.trouble or self.trouble.until is not None:
            return None
        level = self._peak(before) if before else self.log.initial_peak or 0
        until_then = [level, *self.log.values("peak_logit", until=self.trouble.after)[-1:]]
        if any(has_exploded(peak, self._born_with) or peak > DIVERGED_LOGIT for peak in until_then):
            return "exploded first"
        damaged = self._measured.sound(self._steps[self.sound_until :])
        peaks = [self._peak(saved) for saved in (damaged, self.last) if saved]
        if not any(has_exploded(peak, level) for peak in [*peaks, *self.log.values("peak_logit", self.trouble.after)]):
            return None
        was_calm_at_first = damaged and peaks[0] <= min(LOGIT_GROWTH * level, LARGE_LOGIT)
        return "exploded later" if was_calm_at_first else "exploded with it"

    def _state_of_logits(self) -> Logits:
        peak = self._peak(self.last)
        if peak <= LARGE_LOGIT:
            return "low"
        if has_exploded(peak, self._born_with):
            return "low" if self.sound_until < len(self._steps) else "exploding"  # such slow growth didn't do that
        is_known = self.log.initial_peak is not None or self.last.step - self._first.step >= _FEWEST_STEPS
        return "high from the start" if is_known and peak <= DIVERGED_LOGIT else "high"

    @property
    def _born_with(self) -> float:
        return self.log.initial_peak or self._peak(self._first)

    def _peaks_to_name(self, before: SavedStep | None) -> dict[int, float]:
        """The latest, and the last from before they grew."""
        start = self._first
        if before and before is not self.last and not has_exploded(self._peak(before), self._born_with):
            start = before
        return {saved.step: self._peak(saved) for saved in (start, self.last)}

    def _peak(self, saved: SavedStep) -> float:
        return self._measured.of(saved).peak or 0

    def _loss(self, saved: SavedStep) -> float | None:
        return self._measured.of(saved).loss
