"""What `verify` found."""

from .base import Result
from .record import RECORD_FILE, Checked


class WorstToken(Result):
    kl: float
    kind: str
    position: int
    context: str  # the text up to where the two predictions differ


class Verification(Checked):
    """Of a conversion and its source, whatever changed is a failure. Of any other pair it is only named."""

    is_conversion: bool
    source: str
    converted: str
    bf16_noise_kl: float  # the source run in bf16 against itself in fp32, on the first windows
    kl_by_kind: dict[str, float]
    kl_by_position: dict[str, float]  # keyed "first-last"
    worst_tokens: list[WorstToken]
    tokenizer_difference: str | None
    changed_settings: list[str]
    changed_tensors: list[str]  # of a conversion, only those that should not have changed

    def failures(self) -> list[str]:
        failures = super().failures()
        if not self.is_conversion:
            return failures
        if self.tokenizer_difference:
            failures.append(f"The converted model's tokenizer differs in {self.tokenizer_difference}.")
        if self.changed_settings:
            failures.append(f"The configs disagree on {', '.join(self.changed_settings)}.")
        if changed := self.changed_tensors:
            more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
            failures.append(
                f"Tensors that should be the source's have changed: {', '.join(changed[:3])}{more}. "
                f"If you trained it, remove its outdated {RECORD_FILE} to compare it as any other model."
            )
        return failures
