"""The result of converting, patching or healing. Saved, it is qkconvert.json."""

import re
import statistics
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, PositiveFloat, ValidationError, computed_field

from .. import __version__
from ..errors import InputError
from ..files import read_json, write_json
from ..options import DEFAULT_MAX_KL, FitOptions, Recipe
from .base import Result
from .privacy import is_path, without_paths
from .resumption import Resumption

RECORD_FILE = "qkconvert.json"
FORMAT_VERSION = 1
_MAX_SCALE_SHARE = 0.02  # of the limit: how far the outputs may move when q and k weights are scaled


class Measure(NamedTuple):
    """How far a converted model is from its source. Each is a mean over the held-out tokens, and 0 is the same."""

    title: str
    unit: str  # what goes before a figure
    limit: float  # the check fails above this, unless --max-kl says otherwise


MEASURES = {
    "tokens": Measure("KL to the source", "a KL of", DEFAULT_MAX_KL),
    "scores": Measure("The change in the scores, over their spread,", "a change of", 0.15),
    "states": Measure("One less the embeddings' cosine to the source's", "a change of", 0.01),
}


def short(value: float) -> str:
    """A logit, as people read it."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


class Source(Result):
    name: str  # a hub id or an absolute path, of which the saved record has only the base name
    revision: str | None
    model_type: str
    class_name: str | None = None
    digest: str  # of its q and k weights
    tokenizer: str | None = None  # the models that these were taken from, if it had none of its own
    config: str | None = None
    base: str | None = None  # if it is an adapter, the model that it was merged into
    base_revision: str | None = None


class Ballast(Result):
    """The ballast channel of each head, or one entry if all share it. `full-width` counts across the heads."""

    q_channels: list[int] = []
    k_channels: list[int] = []

    @classmethod
    def recorded(cls, config: Any, layer: int) -> "Ballast":
        try:
            return cls.model_validate(config.qk_norm_ballast[layer])
        except (AttributeError, LookupError, TypeError, ValueError):  # a note for people, which nothing relies on
            return cls()


class LayerChoices(Result):
    """What the fit chose freely, which `convert --like` repeats. Each entry is a key head, a RoPE pair and an angle."""

    ballast: list[tuple[int, int, int]]
    distance_terms: list[tuple[int, int, int]]
    headrooms: tuple[float, float]  # of q and of k


class LayerReport(Result):
    ballast: Ballast
    ceiling: float  # no input gives a larger attention logit
    source_peak: float  # the source's largest on the held-out text


class LongRange(Result):
    """The error on the second half of one window, whose positions are spread over the model's whole context."""

    context: int
    error: float


class Fidelity(Result):
    """Against the source, with the weights as saved, on the held-out text that gives the worst result."""

    tokens: int
    kl: float | None = None  # this and the next three are None for a model that predicts no tokens
    top1: float | None = None
    ppl_ratio: float | None = None
    recall_ppl_ratio: float | None = None
    scale_kl: float | None = None  # this and `long_range` check a conversion, so other pairs of models have neither
    score_shift: float | None = None  # of a classifier or a reward model
    cosine: float | None = None  # of an embedder
    by_text: dict[str, float] = {}  # the error on each held-out text: "built-in", "data" and "pictures"
    long_range: LongRange | None = None
    loss_before: float | None = None  # the source's, uncooled: on --data if there is any, else on the built-in text
    loss_after: float | None = None  # the converted model's, on the same text

    @property
    def measure(self) -> Measure:
        return MEASURES["tokens" if self.kl is not None else "states" if self.score_shift is None else "scores"]

    @property
    def error(self) -> float:
        return 1 - self.cosine if self.cosine is not None else self.kl or self.score_shift or 0.0

    @property
    def worst_error(self) -> float:
        return max(self.error, self.long_range.error if self.long_range else 0)


class LayerCooling(Result):
    """What the queries were multiplied by. Whatever isn't listed was left alone."""

    heads: dict[int, PositiveFloat] = {}
    channels: dict[int, PositiveFloat] = {}  # of every head; only where the source had shared gains already

    def __bool__(self) -> bool:
        return bool(self.heads or self.channels)


class Cooling(Result):
    """What cooling did to the source, on the text where it cost most. KL is then measured from the cooled source."""

    max_logit: float
    layers: dict[int, LayerCooling]
    peak_before: float
    loss_before: float | None  # None for a model that predicts no tokens
    loss_after: float | None
    change: float  # of the cooled source from the source, in the self-check's measure

    @property
    def cost(self) -> float:
        if self.loss_before is None or self.loss_after is None:
            return self.change
        return self.loss_after - self.loss_before


class AddedBias(Result):
    """Why attention was given biases that nobody asked for."""

    error_without: float
    is_estimate: bool  # from the first layers


class TextUsed(Result):
    tokens: int
    windows: int
    rows: int | None  # of the user's data
    files: str | None = None  # what they came from: "train.bin", or "2 .bin files (left out: 1 .txt)"
    digest: str


class Healing(Result):
    recipe: Annotated[Recipe, BeforeValidator(Recipe.as_run)]
    data: str | None
    digest: str | None = None  # of the text that it trained on
    tokens: int
    kl_by_step: dict[int, float]  # held-out, as trained; step 0 is the input
    kept_step: int
    kl_before: float  # from the input's saved weights, on the same text as `fidelity`


class Checked(Result):
    """Anything that was compared with its source."""

    fidelity: Fidelity
    layers: list[LayerReport]
    max_kl: float | None
    cooling: Cooling | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def kl(self) -> float | None:
        return self.fidelity.kl

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ceiling_ratio(self) -> float | None:
        """A layer's logit ceiling over the source's peak logit there: the median of the layers."""
        ratios = [layer.ceiling / max(layer.source_peak, 1e-9) for layer in self.layers]
        return statistics.median(ratios) if ratios else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool | None:
        """None if nothing failed, but there was no limit to hold the model to."""
        if self.failures():
            return False
        return None if self.max_kl is None else True

    @property
    def ceiling(self) -> float:
        return max(layer.ceiling for layer in self.layers)

    def failures(self) -> list[str]:
        if self.max_kl is None:
            return []
        fidelity, measure = self.fidelity, self.fidelity.measure
        above = f"above the limit of {self.max_kl:g} (--max-kl)"
        remedy = " `qkconvert heal` lowers it." if self.kl is not None and self.layers else ""
        failures = []
        if fidelity.error > self.max_kl:
            failures.append(f"{measure.title} is {fidelity.error:.3g}, {above}.{remedy}")
        elif (far := fidelity.long_range) and far.error > self.max_kl:
            failures.append(f"{measure.title} is {far.error:.3g} at distances of up to {far.context:,}, {above}.")

        # A strict --max-kl is meant for the fit alone.
        limit = max(self.max_kl, measure.limit)
        if self.cooling and self.cooling.cost > limit:
            failures.append(
                f"Cooling to {self.cooling.max_logit:g} costs {self.cooling.cost:.3g} on held-out text, above the "
                f"limit of {limit:g}. Give a higher --max-logit, or --max-logit none for a faithful copy."
            )
        if fidelity.scale_kl and fidelity.scale_kl > _MAX_SCALE_SHARE * limit:
            failures.append(
                f"The norms don't hold: scaling q and k weights moves the outputs by {fidelity.scale_kl:.2g}. "
                "q and k may be so short that the norm's epsilon outweighs them."
            )
        return failures


class Report(Checked):
    format_version: Literal[1] = 1
    qkconvert_version: str = __version__
    fit_version: int | None = None  # None if the record doesn't say which fit made the model
    source: Source
    options: FitOptions | None  # None after healing a model that had no record
    calibration: TextUsed | None
    added_bias: AddedBias | None = None
    choices: list[LayerChoices] = []
    healing: list[Healing] = []
    resume: Resumption | None = None
    warnings: list[str] = []

    def lasting_warnings(self) -> list[str]:
        """Those that still hold after healing. A record of release 0.3 may also warn of its own KL."""
        return [warning for warning in self.warnings if not warning.startswith(self.fidelity.measure.title)]


def write_record(folder: Path, report: Report) -> None:
    write_json(folder / RECORD_FILE, shareable(report).model_dump(mode="json"))


def shareable(report: Report) -> Report:
    """The report as it may be uploaded: every path in it is cut to its base name."""
    source = report.source
    names = [source.name, source.base, source.tokenizer, source.config, report.options and report.options.data]
    names += [healing.data for healing in report.healing]
    paths = [name for name in names if isinstance(name, str) and is_path(name)]
    if report.resume:  # its lines name the output in quotes
        paths += re.findall(r'"([^"]*)"', "\n".join(report.resume.script))
    return without_paths(report, paths)


def read_record(path: Path) -> Report:
    content = read_json(path)
    refuse_newer(content.get("format_version"), str(path))
    if isinstance(options := content.get("options"), dict):
        options.setdefault("bias", False)  # there was none until there was a key for it
    try:
        return Report.model_validate(content)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path} is damaged at '{where}'.", "Restore it, or remove it and pass --teacher.") from None


def refuse_newer(version: Any, name: str, newest: int = FORMAT_VERSION) -> None:
    if isinstance(version, int | float) and version > newest:
        cause = f"{name} has format version {version}, and this release reads up to {newest}."
        raise InputError(cause, "Please upgrade qkconvert.")
