"""Each checkpoint's peak logit and held-out loss, measured on one text and only when asked for."""

from collections.abc import Iterable
from typing import Any

import torch

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.run import Run, SavedStep
from ..data.images import selector_for
from ..data.windows import Window
from ..engine.measuring import measure_layers
from ..engine.model import Model
from ..errors import InputError, MachineError
from ..files import scratch_folder
from ..location import Deleted, watching
from ..options import FitOptions
from ..results.inspection import LayerInspection, Moment

TOKENS = 2048


class Measurements:
    def __init__(self, run: Run, options: FitOptions, device: torch.device) -> None:
        self.run, self._options, self._device = run, options, device
        self.has_own_text = options.data is not None
        self._moments: dict[SavedStep, Moment] = {}
        self.errors: dict[SavedStep, InputError] = {}  # of those that can't be measured
        self.layers: dict[SavedStep, list[LayerInspection]] = {}
        self.windows: list[Window] = []
        self._sizes: tuple[Any, ...] = ()

    def of(self, saved: SavedStep) -> Moment:
        if saved not in self._moments:
            self._moments[saved] = self._measure(saved)
        return self._moments[saved]

    def sound(self, steps: Iterable[SavedStep]) -> SavedStep | None:
        """The first of these that can be measured."""
        return next((saved for saved in steps if self.of(saved).flaw is None), None)

    def _measure(self, saved: SavedStep) -> Moment:
        try:
            with watching(saved.path):
                checkpoint = self.run.open(saved).as_exported().downloaded()
        except InputError as error:
            return self._flawed(saved, error)
        architecture = checkpoint.architecture
        sizes = architecture.depth, architecture.head_counts, architecture.text.vocab_size
        if not self.windows:
            self.windows, self._sizes = plain_windows(checkpoint, self._options), sizes
        try:
            if sizes != self._sizes:
                raise InputError(f"{saved.path} is a model of another shape than the run's others.")
            with watching(saved.path), scratch_folder() as scratch:
                model = Model(architecture, checkpoint.tensors, self._device)
                self.layers[saved], loss = measure_layers(model, self.windows, scratch, f"Measuring {saved.name}")
        except InputError as error:
            return self._flawed(saved, error)
        return Moment.of(checkpoint.name, saved.step, self.layers[saved], loss)

    def _flawed(self, saved: SavedStep, error: InputError) -> Moment:
        if isinstance(error, MachineError) and not isinstance(error, Deleted):
            raise error
        self.errors[saved] = error
        return Moment(model=str(saved.path), step=saved.step, flaw=flaw_of(error, saved))


def plain_windows(checkpoint: Checkpoint, options: FitOptions) -> list[Window]:
    return [window for window in selector_for(checkpoint, options).for_evaluation() if not window.answers]


def flaw_of(error: InputError, saved: SavedStep) -> str:
    return error.cause.replace(f"{saved.path}/", "").replace(str(saved.path), saved.name).rstrip(".")
