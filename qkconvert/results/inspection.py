"""What `inspect` measured, and its verdict."""

from typing import Literal

from pydantic import computed_field

from ..logits import DIVERGED_LOGIT, LARGE_LOGIT
from .base import Result
from .diagnosis import Diagnosis, LogEntry
from .record import short


class LayerInspection(Result):
    """The lists have an entry for each query head."""

    peak_logit: list[float]  # the largest magnitude
    centred_peak: list[float]  # the same, after taking from each query's logits the constant that best centres them
    entropy: list[float]  # the mean over queries, in nats
    q_length_first: float  # the mean over heads, at a window's first token
    q_length_rest: float
    k_length_first: float
    k_length_rest: float
    ceiling: float | None  # None without QK-norm

    @computed_field  # type: ignore[prop-decorator]
    @property
    def finding(self) -> Literal["fine", "offset", "spread"]:
        if max(self.centred_peak) > LARGE_LOGIT:
            return "spread"
        return "offset" if max(self.peak_logit) > LARGE_LOGIT else "fine"


class CapCost(Result):
    """What `--max-logit` would do to the held-out loss, by cooling alone."""

    cap: float | None  # None for the model as it is
    heads: int
    loss: float  # on --data, if there is any
    built_in_loss: float | None = None  # and then this is on the built-in text


class Moment(Result):
    """One checkpoint of a run."""

    model: str
    step: int | None  # None if neither its trainer_state.json nor its name says
    peak_logit: list[list[float]] = []  # by layer and head; empty if it can't be measured
    centred_peak: list[list[float]] = []
    loss: float | None = None  # held out
    logged: LogEntry | None = None  # the last entry up to its step
    flaw: str | None = None  # why it can't be measured, or resumed from

    @classmethod
    def of(cls, model: str, step: int | None, layers: list[LayerInspection], loss: float | None) -> "Moment":
        peaks, centred = [layer.peak_logit for layer in layers], [layer.centred_peak for layer in layers]
        return cls(model=model, step=step, peak_logit=peaks, centred_peak=centred, loss=loss)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def peak(self) -> float | None:
        """Of all heads, without the offsets that softmax ignores."""
        return max(map(max, self.centred_peak), default=None)


class Inspection(Result):
    """Of several checkpoints, `history` has all, and the rest describes the latest."""

    model: str
    tokens: int
    layers: list[LayerInspection]
    caps: list[CapCost] = []  # empty for a model that can't be converted or cooled
    recommended_cap: float | None = None  # what `--max-logit auto` would take; None if no layer is near trouble
    history: list[Moment] = []
    diagnosis: Diagnosis | None = None  # of a run's folder
    log: list[LogEntry] = []  # that run's, thinned

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> str:
        if self.diagnosis:
            return self.diagnosis.verdict
        peak = max(max(layer.peak_logit) for layer in self.layers)
        has_diverged = any(max(layer.centred_peak) > DIVERGED_LOGIT for layer in self.layers)
        state, sentences = "Exploded" if has_diverged else "Near trouble", []
        if where := self._where("spread"):
            sentences.append(
                f"{state}: {where}. Logits there are spread over more than ±{LARGE_LOGIT}, "
                "so softmax is close to one-hot and training can spike."
            )
        if where := self._where("offset"):
            sentences.append(
                f"Large logits from a constant offset: {where}. Softmax ignores the offset, "
                "but it costs precision in bf16 and can overflow fp16."
            )
        sentences.append(
            f"The peak logit is {short(peak)}."
            if sentences
            else f"No layer is near trouble: the peak logit is {short(peak)}."
        )
        if ceilings := [layer.ceiling for layer in self.layers if layer.ceiling is not None]:
            return " ".join([*sentences, f"With today's gains, QK-norm lets no logit pass {short(max(ceilings))}."])
        return " ".join([*sentences, "The model has no QK-norm, so nothing bounds its logits in further training."])

    def _where(self, finding: str) -> str:
        found = [str(index) for index, layer in enumerate(self.layers) if layer.finding == finding]
        return f"layer{'s' * (len(found) > 1)} {', '.join(found)}" if found else ""
