"""The page that `inspect` writes: no scripts, and nothing fetched."""

import itertools
import math
from dataclasses import dataclass
from importlib import resources

import jinja2

from ..logits import LARGE_LOGIT
from ..progress import printable
from ..results.inspection import Inspection
from ..results.privacy import public_name

MARKER = b'<meta name="generator" content="qkconvert">'


@dataclass(frozen=True)
class LogScale:
    low: float
    high: float

    @classmethod
    def covering(cls, values: list[float]) -> "LogScale":
        high = max(*values, 1e-6)
        return cls(max(min(values), high / 1e4) / 1.2, high * 1.2)

    def __call__(self, value: float) -> float:
        """The value's place on the scale, from 0 to 1."""
        return math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)

    def value_at(self, place: float) -> float:
        return self.low * (self.high / self.low) ** place

    def ticks(self) -> list[float]:
        steps = (1, 2, 5) if self.high < 100 * self.low else (1,)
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
    return template.render(
        inspection=inspection,
        name=printable(public_name(inspection.model)),
        logits=logits,
        lengths=lengths,
        covering=LogScale.covering,
        falling=FallingScale.covering,
        large=LARGE_LOGIT,
        places=_places(inspection),
    )


def _places(inspection: Inspection) -> list[float]:
    """Where each checkpoint lies along the run, from 0 to 1: by step if all have one."""
    known = [moment.step for moment in inspection.history if moment.step is not None]
    steps = known if len(set(known)) == len(inspection.history) else list(range(len(inspection.history)))
    return [(step - steps[0]) / max(1, steps[-1] - steps[0]) for step in steps]
