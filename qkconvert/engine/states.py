"""Hidden states between layers. They live in files, which keeps memory flat and is all that a resumed run needs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..files import flush
from ..text.windows import Window
from .decoder import Decoder

BATCH_TOKENS = 2048  # matrix products run faster on this many rows than on one window's


class Stream:
    """The hidden states of some windows. Depth 0 is the embedding, and depth n the input of layer n."""

    def __init__(self, folder: Path, name: str, windows: Sequence[Window], decoder: Decoder) -> None:
        self.windows = windows
        self._folder, self._name, self._decoder = folder, name, decoder
        self._starts = [0, *itertools.accumulate(len(window.ids) for window in windows)]

    def start(self) -> None:
        self._write(0, self._decoder.embed([window.ids for window in self.windows]))

    def advance(self, depth: int, layer: Callable[[Tensor], Tensor]) -> None:
        self._write(depth + 1, map(layer, self._batches(depth)))

    def forget(self, depth: int) -> None:
        self._path(depth).unlink(missing_ok=True)

    def at(self, depth: int) -> Iterator[Tensor]:
        return (self.read(depth, window) for window in range(len(self.windows)))

    def read(self, depth: int, window: int) -> Tensor:
        hidden = torch.empty(1, len(self.windows[window].ids), self._decoder.config.hidden_size, dtype=torch.float32)
        with self._path(depth).open("rb") as file:
            file.seek(self._starts[window] * hidden[0, 0].nbytes)
            if file.readinto(hidden.numpy().data) != hidden.nbytes:
                raise OSError(f"{file.name} was cut short; delete the folder that holds it")
        return hidden

    def final(self) -> Iterator[Tensor]:
        """What the head is applied to: [tokens, hidden] for each window."""
        norm = self._decoder.final_norm()
        return (norm(hidden[0].to(self._decoder.device)) for hidden in self.at(self._decoder.depth))

    def _batches(self, depth: int) -> Iterator[Tensor]:
        """Neighbouring windows of one length, stacked."""
        for length, states in itertools.groupby(self.at(depth), lambda hidden: hidden.shape[1]):
            while batch := list(itertools.islice(states, max(1, BATCH_TOKENS // length))):
                yield torch.cat(batch)

    def _write(self, depth: int, states: Iterable[Tensor]) -> None:
        with self._path(depth).open("wb") as file:
            for hidden in states:
                file.write(hidden.float().cpu().contiguous().numpy().data)
        flush(self._path(depth))

    def _path(self, depth: int) -> Path:
        return self._folder / f"{self._name}.{depth}.f32"
