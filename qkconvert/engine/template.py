"""Another conversion, whose choices `convert --like` repeats."""

from dataclasses import dataclass

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.identity import fingerprint
from ..errors import InputError
from ..families.architecture import Architecture
from ..fit.choices import Choices, Freed
from ..options import FitOptions
from ..results.record import RECORD_FILE, Report
from .comparison import changed_settings

_CONVERT_FIRST = "Give --like a folder that this release converted with the default --init, before any training."


@dataclass(frozen=True)
class OtherConversion:
    checkpoint: Checkpoint
    record: Report

    @classmethod
    def checked(cls, checkpoint: Checkpoint, source: Checkpoint) -> "OtherConversion":
        record = checkpoint.record()
        if record is None or len(record.choices) != checkpoint.architecture.depth:
            raise InputError(f"{checkpoint.name} has no {RECORD_FILE} with the choices of its fit.", _CONVERT_FIRST)
        try:
            changed_settings(source, checkpoint)
        except InputError as error:
            cause = f"{checkpoint.name} is not of the same shape as {source.name}, so the two can't be averaged."
            raise InputError(cause, "Give --like the conversion of a model that has the same base.") from error
        return cls(checkpoint.downloaded(), record)

    def options_for(self, source: Architecture, asked: FitOptions) -> FitOptions:
        """The options that give the same class. A flag that asks for another is refused."""
        other = self.checkpoint.architecture
        needed = {"style": other.style, "init": "ballast", "bias": other.has_qk_bias and not source.has_qk_bias}
        for name, value in asked.model_dump(exclude_defaults=True, include={"headroom", *needed}).items():
            if value != needed.get(name):
                raise InputError(f"--like takes --{name} from {self.checkpoint.name}.", "Leave out one of the two.")
        if self.record.options:
            needed["headroom"] = self.record.options.headroom
        return asked.model_copy(update=needed)

    def fingerprint(self) -> str:
        return fingerprint(self.checkpoint.tensors)

    def choices(self, layer: int) -> Choices:
        stored = self.record.choices[layer]
        ballast, distance_terms = (
            [Freed(*freed) for freed in part] for part in (stored.ballast, stored.distance_terms)
        )
        return Choices(ballast, distance_terms, stored.headrooms)
