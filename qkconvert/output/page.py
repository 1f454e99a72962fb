"""The page that `inspect` writes: no scripts, and nothing fetched."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

import jinja2

from ..logits import LARGE_LOGIT
from ..progress import printable
from ..results.diagnosis import LogEntry
from ..results.inspection import Inspection, Moment
from ..results.privacy import public_name, without_paths
from .tables import history_rows

MARKER = b'<meta name="generator" content="qkconvert">'
_CHARTS = (("Loss", "loss", "loss"), ("Learning rate", "learning_rate", None), ("Peak logit", "peak_logit", "peak"))

Series = list[tuple[int, float]]


@dataclass(frozen=True)
class LogScale:
    low: float
    high: float

    @classmethod
    def covering(cls, values: list[float]) -> "LogScale":
        high = max(*values, 1e-12)
        return cls(max(min(values), high / 1e4) / 1.2, high * 1.2)

    def __call__(self, value: float) -> float:
        """The value's place on the scale, from 0 to 1."""
        return math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)

    def value_at(self, place: float) -> float:
        return self.low * (self.high / self.low) ** place

    def ticks(self) -> list[float]:
        span = self.high / self.low
        steps = (1, 2, 3, 4, 6, 8) if span < 5 else (1, 2, 5) if span < 100 else (1,)
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
        ticks = [step * 10.0**power for power, step in itertools.product(powers, steps)]
        return [tick for tick in ticks if self.low <= tick <= self.high]


@dataclass(frozen=True)
class FallingScale:
    """A linear scale on which 0 has the highest place."""

    high: float

    @classmethod
    def covering(cls, values: list[float]) -> "FallingScale":
        return cls(1.2 * max(*values, 1e-6))

    def __call__(self, value: float) -> float:
        return 1 - value / self.high

    def value_at(self, place: float) -> float:
        return (1 - place) * self.high


@dataclass(frozen=True)
class StepScale:
    last: int

    def __call__(self, step: int) -> float:
        return step / self.last

    def value_at(self, place: float) -> float:
        return place * self.last


class Chart(NamedTuple):
    title: str
    logged: Series
    measured: Series
    scale: LogScale


def render_page(inspection: Inspection) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["short"] = lambda value: f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    template = environment.from_string((resources.files(__package__) / "page.html").read_text("utf-8"))
    layers = inspection.layers
    logits = {
        "peak": [max(layer.peak_logit) for layer in layers],
        "peak without offset": [max(layer.centred_peak) for layer in layers],
    }
    if ceilings := [layer.ceiling for layer in layers if layer.ceiling is not None]:
        logits["ceiling"] = ceilings
    lengths = {}
    for side in "qk":
        lengths[side] = {
            "first token": [getattr(layer, f"{side}_length_first") for layer in layers],
            "other tokens": [getattr(layer, f"{side}_length_rest") for layer in layers],
        }
    history = [moment for moment in inspection.history if moment.peak is not None]
    last_step = max((each.step or 1 for each in inspection.history[-1:] + inspection.log[-1:]), default=1)
    return template.render(
        inspection=inspection,
        name=printable(public_name(inspection.model)),
        logits=logits,
        lengths=lengths,
        covering=LogScale.covering,
        falling=FallingScale.covering,
        large=LARGE_LOGIT,
        verdict=without_paths(inspection.verdict, [inspection.model]),
        tone=_tone(inspection),
        history=history,
        places=_places(history),
        charts=_charts(inspection) if inspection.diagnosis else [],
        along=StepScale(last_step),
        checkpoint_rows=without_paths(history_rows(inspection), [inspection.model]),
    )


def _tone(inspection: Inspection) -> str:
    """The class that colors the verdict."""
    if diagnosis := inspection.diagnosis:
        return "spread" if diagnosis.has_lasting_trouble else "offset" if diagnosis.blames_logits else ""
    findings = {layer.finding for layer in inspection.layers}
    return next((finding for finding in ("spread", "offset") if finding in findings), "")


def _charts(inspection: Inspection) -> list[Chart]:
    def series(entries: Sequence[LogEntry | Moment], key: str | None) -> Series:
        values = ((entry.step or 0, getattr(entry, key) if key else None) for entry in entries)
        return [(step, value) for step, value in values if value is not None and 0 < value < math.inf]

    charts = []
    for title, logged_key, measured_key in _CHARTS:
        logged, measured = series(inspection.log, logged_key), series(inspection.history, measured_key)
        if values := [value for _, value in logged + measured]:
            charts.append(Chart(title, logged, measured, LogScale.covering(values)))
    return charts


def _places(history: list[Moment]) -> list[float]:
    """Where each checkpoint lies along the run, from 0 to 1: by step if all have one."""
    known = [moment.step for moment in history if moment.step is not None]
    steps = known if len(set(known)) == len(history) else list(range(len(history)))
    return [(step - steps[0]) / max(1, steps[-1] - steps[0]) for step in steps]
