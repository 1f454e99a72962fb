"""The result of converting, patching or healing. Saved, it is qkconvert.json."""

import statistics
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, computed_field

from .. import __version__
from ..errors import InputError
from ..files import read_json, write_json
from ..options import WARN_KL, FitOptions, Recipe

RECORD_FILE = "qkconvert.json"
FORMAT_VERSION = 1
_MAX_SCALE_KL = 1e-3


class Result(BaseModel):
    model_config = ConfigDict(frozen=True)


class Source(Result):
    name: str  # a hub id or an absolute path
    revision: str | None
    model_type: str
    digest: str  # of its q and k weights


class Ballast(Result):
    """The ballast channel of each head, or one entry if all share it. `full-width` counts across the heads."""

    q_channels: list[int] = []
    k_channels: list[int] = []


class LayerReport(Result):
    ballast: Ballast
    ceiling: float  # no input gives a larger attention logit
    source_peak: float  # the source's largest on the held-out text


class Fidelity(Result):
    """Against the source, on held-out text, with the weights as saved."""

    tokens: int
    kl: float
    top1: float
    ppl_ratio: float
    recall_ppl_ratio: float | None
    scale_kl: float


class TextUsed(Result):
    tokens: int
    windows: int
    rows: int | None  # of the user's data
    digest: str


class Healing(Result):
    recipe: Recipe
    data: str | None
    tokens: int
    kl_by_step: dict[int, float]  # held-out, as trained; step 0 is the input
    kept_step: int
    kl_before: float  # from the input's saved weights, on the same text as `fidelity`


class Checked(Result):
    """Anything that was compared with its source."""

    fidelity: Fidelity
    layers: list[LayerReport]
    max_kl: float | None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def kl(self) -> float:
        return self.fidelity.kl

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ceiling_ratio(self) -> float:
        """A layer's logit ceiling over the source's peak logit there: the median of the layers."""
        return statistics.median(layer.ceiling / max(layer.source_peak, 1e-9) for layer in self.layers)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return not self.failures()

    def failures(self) -> list[str]:
        if self.max_kl is not None and self.kl > self.max_kl:
            return [f"KL to the source is {self.kl:.3g}, above the limit of {self.max_kl:g} (--max-kl)."]
        return []

    def doubts(self) -> list[str]:
        """What the figures say that falls short of a failure."""
        doubts = []
        if self.kl > WARN_KL and self.passed:
            doubts.append(
                f"KL to the source is {self.kl:.3g}, so its outputs have changed. `qkconvert heal` lowers it."
            )
        if self.fidelity.scale_kl > _MAX_SCALE_KL:
            doubts.append("Scaling q and k changes the outputs: they are so short that the norm's epsilon matters.")
        return doubts


class Report(Checked):
    format_version: Literal[1] = 1
    qkconvert_version: str = __version__
    source: Source
    options: FitOptions | None  # None after healing a model that had no record
    calibration: TextUsed | None
    healing: list[Healing] = []
    warnings: list[str] = []


def write_record(folder: Path, report: Report) -> None:
    write_json(folder / RECORD_FILE, report.model_dump(mode="json"))


def read_record(path: Path) -> Report:
    content = read_json(path)
    refuse_newer(content.get("format_version"), str(path))
    try:
        return Report.model_validate(content)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path} is damaged at '{where}'.", "Restore it, or remove it and pass --teacher.") from None


def refuse_newer(version: Any, name: str) -> None:
    if isinstance(version, int | float) and version > FORMAT_VERSION:
        cause = f"{name} has format version {version}, and this release reads up to {FORMAT_VERSION}."
        raise InputError(cause, "Please upgrade qkconvert.")
