"""Some windows on their way through a model: their hidden states at the layer that the walk has reached."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..data.windows import Window
from ..devices import return_freed_memory
from .attention import Observer
from .model import Call, Layer, Model
from .stores import Store, make_store


def batch_tokens(device: torch.device) -> int:
    """Matrix products run faster on more rows than one window's, until a CPU spends the gain on fresh memory."""
    return 1024 if device.type == "cpu" else 4096


class Activations:
    def __init__(self, model: Model, windows: Sequence[Window], path: Path) -> None:
        self.model, self.windows, self.path = model, windows, path
        self.width: int = model.architecture.text.hidden_size
        self._starts = [0, *itertools.accumulate(len(window.ids) for window in windows)]
        self.tokens = self._starts[-1]
        self.store = make_store(self.tokens, self.width, model.device, path)
        self.batches = list(_batches(windows, batch_tokens(model.device)))
        self._calls: list[list[Call]] = []  # by window, then by layer
        embedded = model.embed([windows[batch.start : batch.stop] for batch in self.batches])
        for batch, (hidden, calls) in zip(self.batches, embedded, strict=True):
            self.store.write(self._span(batch), hidden.flatten(0, 1))
            self._calls += [calls] * len(batch)

    def without_first(self, count: int) -> "Activations":
        """A view of the other windows. Advancing it leaves the first ones behind."""
        rest = copy.copy(self)
        rest.windows, rest._starts, rest._calls = self.windows[count:], self._starts[count:], self._calls[count:]
        rest.batches = list(_batches(rest.windows, batch_tokens(self.model.device)))
        return rest

    def advance(self, layer: Layer, observe: Observer | None = None) -> None:
        finite = []
        for batch in self.batches:
            is_real = not self.windows[batch.start].positions  # logits across a gap are like none in real text
            output = layer(self.read_batch(batch), self.call(batch.start, layer), observe if is_real else None)
            finite.append(output.sum(-1, dtype=torch.float32).isfinite().all())
            self.store.write(self._span(batch), output.flatten(0, 1))
        if not torch.stack(finite).all():
            raise layer.not_finite()

    def call(self, window: int, layer: Layer) -> Call:
        return self._calls[window][layer.index]

    def read_batch(self, batch: range) -> Tensor:
        """[windows, tokens, hidden], on the device. It may be the store's own memory, and last only until `advance`."""
        return_freed_memory()  # every loop over the text passes here
        return self.store.read(self._span(batch)).to(self.model.device).unflatten(0, (len(batch), -1))

    def read(self, window: int) -> Tensor:
        return self.read_batch(range(window, window + 1))[0]

    def states(self) -> Iterator[Tensor]:
        return map(self.read, range(len(self.windows)))

    def equals(self, other: "Activations") -> bool:
        return all(map(torch.equal, self.states(), other.states()))

    def copy(self, source: Store, target: Store) -> None:
        """Between two stores of this size."""
        for span in map(self._span, self.batches):
            target.write(span, source.read(span))

    def _span(self, batch: range) -> slice:
        return slice(self._starts[batch.start], self._starts[batch.stop])


def _batches(windows: Sequence[Window], tokens: int) -> Iterator[range]:
    """Runs of neighbours of one length. A window with images or positions of its own goes alone."""
    shapes = [(len(window.ids), bool(window.images or window.positions)) for window in windows]
    for (length, goes_alone), group in itertools.groupby(range(len(windows)), shapes.__getitem__):
        size = 1 if goes_alone else max(1, tokens // length)
        while batch := list(itertools.islice(group, size)):
            yield range(batch[0], batch[-1] + 1)
