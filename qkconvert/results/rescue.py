"""The result of rescuing a run, and the one line that says whether to resume from it."""

from pydantic import computed_field

from .diagnosis import Diagnosis
from .record import Report, short
from .resumption import FrameworkSettings


class Rescue(Report):
    """The conversion's report, whose `passed` means "go"."""

    checkpoint: str  # the one that was taken
    passed_over: dict[str, str]  # each better or later checkpoint's name, and what is wrong with it
    out: str  # the new run's checkpoint or, if no state was carried, its model
    model: str  # the same model without the training state, where save_total_limit can't delete it
    diagnosis: Diagnosis
    learning_rate: float | None = None  # the top of the new schedule, if that was changed
    settings: FrameworkSettings | None = None  # in the place of `resume.script`, if the run's framework shows

    @computed_field  # type: ignore[prop-decorator]
    @property
    def logits_exploded(self) -> bool:
        """In the run, if not yet in this checkpoint."""
        return self.diagnosis.blames_logits

    @computed_field  # type: ignore[prop-decorator]
    @property
    def peak_before(self) -> float:
        return self.cooling.peak_before if self.cooling else max(layer.source_peak for layer in self.layers)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> str:
        figures = [self._loss_in_words(), f"peak logit {short(self.peak_before)} → at most {short(self.ceiling)}"]
        figures.append(
            f"carried {', '.join(self.resume.carried) if self.resume and self.resume.resumes else 'nothing'}"
        )
        if self.resume and self.resume.lost:
            figures.append(f"lost {', '.join(lost.what for lost in self.resume.lost)}")
        if failures := self.failures():
            retry = " Any other try needs --overwrite." if self.logits_exploded else ""
            return f"Don't: {' '.join(failures)} Measured: {'; '.join(figures)}.{retry}"
        if reservations := self._reservations():
            return f"Go, but {', and '.join(reservations)}. Measured: {'; '.join(figures)}."
        return f"Go: {'; '.join(figures)}."

    def failures(self) -> list[str]:
        if self.logits_exploded:
            return super().failures()
        return [f"The attention logits have not exploded, so QK-norm won't cure this run. {self.diagnosis.advice}"]

    def _reservations(self) -> list[str]:
        diagnosis, trouble, found = self.diagnosis, self.diagnosis.trouble, []
        if diagnosis.is_damaged and trouble:
            better = (
                "" if diagnosis.sound_step in (None, diagnosis.step) else f" (--step {diagnosis.sound_step} is not)"
            )
            found.append(
                f"this model is far worse than the run's best, having been damaged after step {trouble.after:,}{better}"
            )
        if self.resume and self.resume.has_reference:
            found.append("only as printed, or the trainer takes the rescued model for its reference model")
        if not (self.resume and self.resume.resumes):
            found.append("as a new run, with a warm-up")
        return found

    def _loss_in_words(self) -> str:
        before, after = self.fidelity.loss_before, self.fidelity.loss_after
        if before is None or after is None:  # a reward model or an embedder
            return f"{self.fidelity.measure.unit} {self.fidelity.error:.3g} in the outputs"
        text = "your data" if self.options and self.options.data else "the built-in text (--data judges on yours)"
        return f"loss {before:.3f} → {after:.3f} on {text}"
