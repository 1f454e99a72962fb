"""The result of rescuing a run, and the one line that says whether to resume from it."""

from pydantic import computed_field

from .inspection import LARGE_LOGIT
from .record import Report, short
from .resumption import Settings


class Rescue(Report):
    """The conversion's report, whose `passed` means "go"."""

    checkpoint: str  # the one that was taken
    passed_over: dict[str, str]  # each later checkpoint's name, and what is wrong with it
    out: str  # the new run's checkpoint
    model: str  # the same model without the training state, where save_total_limit can't delete it
    logits_exploded: bool
    settings: Settings | None = None  # in the place of `resume.script`, where the run's files show its framework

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
            return f"Don't: {' '.join(failures)} Measured: {'; '.join(figures)}. Any other try needs --overwrite."
        return f"Go: {'; '.join(figures)}."

    def failures(self) -> list[str]:
        if self.logits_exploded:
            return super().failures()
        return ["The attention logits have not exploded, so QK-norm won't cure this run.", *super().failures()]

    def _loss_in_words(self) -> str:
        before, after = self.fidelity.loss_before, self.fidelity.loss_after
        if before is None or after is None:  # a reward model or an embedder
            return f"{self.fidelity.measure.unit} {self.fidelity.error:.3g} in the outputs"
        text = "your data" if self.options and self.options.data else "the built-in text (--data judges on yours)"
        return f"loss {before:.3f} → {after:.3f} on {text}"


def has_exploded(report: Report) -> bool:
    """Large logits that needed no cooling are a constant offset, as Qwen2's are, which softmax ignores."""
    return report.cooling is not None and report.cooling.peak_before > LARGE_LOGIT
