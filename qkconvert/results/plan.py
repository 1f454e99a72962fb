"""What a job would do: the result of a dry run."""

from ..options import Recipe
from .base import Result
from .diagnosis import Diagnosis
from .record import TextUsed
from .resumption import Resumption


class PlannedHealing(Result):
    recipe: Recipe  # with every key, as it applies to this model
    steps: int


class Plan(Result):
    source: str
    out: str
    architecture: str
    layers: int
    dtype: str
    device: str
    text: TextUsed
    sample: str  # the start of the text, decoded, so that a misread file shows
    download_bytes: int
    disk_bytes: int
    disk_free_bytes: int
    memory_bytes: int
    memory_free_bytes: int
    runtime_problems: dict[str, list[str]]
    warnings: list[str]
    seconds: float | None = None  # a rough estimate for converting, without downloading or healing
    healing: PlannedHealing | None = None
    resume: Resumption | None = None  # the training state that would be carried
    diagnosis: Diagnosis | None = None  # of the run, for a rescue
