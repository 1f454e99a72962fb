"""The result of reverting. Saved, it is a reverted folder's qkconvert.json."""

import math
import statistics
from typing import Literal

from pydantic import computed_field

from .. import __version__
from ..options import TextOptions
from .base import Result
from .privacy import is_path, without_paths
from .record import Fidelity, Source, TextUsed

_RELATED = 0.5  # models that were trained apart have a cosine near 0, and fine-tunes of one model over 0.9


class RevertedLayer(Result):
    peak_logit: float  # on the held-out text. Nothing bounds it any more
    cosine: float | None  # between its q and k rows and those of --like


class Reversion(Result):
    format_version: Literal[1] = 1
    qkconvert_version: str = __version__
    reverted_from: Source
    class_name: str
    like: str | None
    fidelity: Fidelity  # against the model with its norms
    layers: list[RevertedLayer]
    max_kl: float | None
    adds_biases: bool  # the source had none, but these have trained and its class can hold them
    drops_output_bias: bool  # it had trained, and the source's class has none
    options: TextOptions
    calibration: TextUsed
    warnings: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def kl(self) -> float | None:
        return self.fidelity.kl

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool | None:
        """None if nothing failed, but there was no limit to hold the model to."""
        return False if self.failures() else None if self.max_kl is None else True

    @property
    def title(self) -> str:
        """Of the check's measure."""
        return "The change from the normed model" if self.kl is None else "KL to the normed model"

    @property
    def cosine(self) -> float | None:
        cosines = [layer.cosine for layer in self.layers if layer.cosine is not None]
        return statistics.mean(cosines) if cosines else None

    def failures(self) -> list[str]:
        failures, fidelity = [], self.fidelity
        limit = math.inf if self.max_kl is None else self.max_kl
        above = f"above the limit of {limit:g} (--max-kl)"
        habit = "its norms, or on the output bias that was dropped" if self.drops_output_bias else "its norms"
        advice = f"The model has come to depend on {habit}. Serve it as it is, or fine-tune the reverted model briefly."
        if fidelity.error > limit:
            failures.append(f"{self.title} is {fidelity.error:.3g}, {above}. {advice}")
        elif (far := fidelity.long_range) and far.error > limit:
            failures.append(f"{self.title} is {far.error:.3g} at distances of up to {far.context:,}, {above}. {advice}")
        if self.cosine is not None and self.cosine < _RELATED:
            failures.append(
                f"Its q and k have a cosine of only {self.cosine:.2f} to those of {self.like}, so merging the two "
                "would wreck both. Give --like the model that it was converted from."
            )
        return failures

    def shareable(self) -> "Reversion":
        """As it may be uploaded: every path in it is cut to its base name."""
        model = self.reverted_from
        names = (model.name, model.base, model.tokenizer, model.config, self.like, self.options.data)
        return without_paths(self, [name for name in names if name and is_path(name)])
