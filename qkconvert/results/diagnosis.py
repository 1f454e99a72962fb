"""What went wrong in a run, and that in words."""

import shlex
from pathlib import PurePath
from typing import Literal

from pydantic import computed_field

from .base import Result
from .record import short

Logits = Literal[
    "low",
    "high from the start",
    "high",  # and too little is known of the run to call that steady, or too high to trust
    "exploding",  # with no damage yet
    "exploded first",  # these three are against the damage
    "exploded with it",
    "exploded later",
]


class LogEntry(Result):
    step: int
    loss: float | None = None
    learning_rate: float | None = None
    grad_norm: float | None = None
    peak_logit: float | None = None  # if LogitWatch was there


class Trouble(Result):
    """It began `after` one step, and shows `by` another."""

    kind: Literal["logged loss", "held-out loss", "nan"]
    after: int
    by: int
    until: int | None = None  # if the run has recovered
    loss_before: float | None = None
    loss_after: float | None = None
    ends_in_nan: bool = False
    rates: tuple[float, float] | None = None  # the last at which the loss was falling, and the highest since
    grad_norms: tuple[float, float] | None = None  # the usual one, and the highest as it began

    @property
    def in_words(self) -> str:
        when = f"between steps {self.after:,} and {self.by:,}"
        if self.kind == "nan":
            return f"The run turned to NaN {when}."
        loss = "held-out loss" if self.kind == "held-out loss" else "loss"
        end = f", and had recovered by step {self.until:,}" if self.until else ", and ended in NaN" * self.ends_in_nan
        return f"The {loss} began to rise {when}, from {self.loss_before:.2f} to {self.loss_after:.2f}{end}."


class Diagnosis(Result):
    run: str
    logits: Logits
    trouble: Trouble | None
    peaks: dict[int, float]  # by step: an earlier checkpoint's, and the latest's
    checkpoint: str  # the one to go on from
    step: int
    steps_given_up: int
    is_damaged: bool  # that checkpoint is from after the trouble began
    sound_step: int | None  # of the latest checkpoint that is not

    @computed_field  # type: ignore[prop-decorator]
    @property
    def blames_logits(self) -> bool:
        return self.logits not in ("low", "high from the start")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def advised_rate(self) -> float | None:
        """The last at which the loss was still falling, if it turned as the rate rose."""
        return (
            float(f"{self.trouble.rates[0]:.2g}")
            if self.has_lasting_trouble and self.trouble and self.trouble.rates
            else None
        )

    @property
    def has_lasting_trouble(self) -> bool:
        return self.trouble is not None and self.trouble.until is None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> str:
        return " ".join([*self.findings, self.advice])

    @property
    def findings(self) -> list[str]:
        if not self.trouble:
            return ["The loss shows no damage.", self._logits_in_words()]
        return [self.trouble.in_words, self._logits_in_words(), *self._other_causes(self.trouble)]

    @property
    def advice(self) -> str:
        name = PurePath(self.checkpoint).name
        if not self.has_lasting_trouble:
            if self.blames_logits:
                return f"Add QK-norm to {name}, before the loss suffers."
            return "There is no need to go back." if self.trouble else "Carry on as you are."
        back = f"Go back to {name}, which gives up {self.steps_given_up:,} steps"
        if self.is_damaged:
            back = f"No checkpoint from before that is left, so go on from {name}"
        changes = ["QK-norm"] * self.blames_logits
        changes += [f"a learning rate of at most {self.advised_rate:g}"] if self.advised_rate else []
        return f"{back}, and resume with {' and '.join(changes)}." if changes else f"{back}."

    @computed_field  # type: ignore[prop-decorator]
    @property
    def next_command(self) -> str | None:
        if not self.blames_logits:
            return None
        command = shlex.join(["qkconvert", "rescue", self.run, "--out", f"{self.run}-rescued"])
        return command + (" --learning-rate auto" if self.advised_rate else "")

    def _logits_in_words(self) -> str:
        peaks = " to ".join(f"{short(peak)} at step {step:,}" for step, peak in self.peaks.items())
        peaks = f"the peak went from {peaks}" if len(self.peaks) > 1 else f"the peak is {peaks}"
        not_the_cause = " and are not the cause" if self.trouble else ""
        return {
            "low": f"The attention logits have not exploded{not_the_cause}: {peaks}.",
            "high from the start": f"The attention logits were high from the start{not_the_cause}: {peaks}.",
            "high": f"The attention logits are high enough to make training spike: {peaks}.",
            "exploding": f"The attention logits are exploding: {peaks}.",
            "exploded first": f"The attention logits exploded before that: {peaks}.",
            "exploded with it": f"The attention logits exploded at the same time: {peaks}.",
            "exploded later": f"The attention logits exploded only after that: {peaks}.",
        }[self.logits]

    def _other_causes(self, trouble: Trouble) -> list[str]:
        if trouble.rates:
            return [f"The learning rate rose from {trouble.rates[0]:.2g} to {trouble.rates[1]:.2g} there."]
        if self.logits in ("exploded first", "exploded with it"):
            return []
        norms = (
            [f"The gradient norm jumped from {trouble.grad_norms[0]:.2g} to {trouble.grad_norms[1]:.2g}."]
            if trouble.grad_norms
            else []
        )
        if trouble.kind == "nan":
            return [*norms, "Look for an overflow, as in fp16, or a batch with nothing to predict."]
        return [*norms, "Look at the batches of those steps. If they are sound, lower the learning rate."]
