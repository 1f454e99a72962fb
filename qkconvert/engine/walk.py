"""The one loop over a model's layers. Every verb is a short function that it calls on each."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from pydantic import TypeAdapter

from ..data.windows import Window
from ..files import flush, replacing
from ..progress import progress
from .activations import Activations
from .model import Layer, Model
from .stores import OnDisk

Note = TypeVar("Note")

# Saving is kept to a twentieth of the time, on a disk that writes 500 MB a second.
SECONDS_PER_BYTE_SAVED = 20 / 500e6
_JOURNAL = "journal.json"


def forget_progress(folder: Path) -> None:
    """Make the next walk in this folder start from the first layer."""
    (folder / _JOURNAL).unlink(missing_ok=True)


class Walk:
    """Add activations, then `run`. `folder` takes what doesn't fit in memory, and the journal."""

    def __init__(self, title: str, model: Model, folder: Path, visible: bool = True) -> None:
        self.model, self._title, self._folder, self._visible = model, title, folder, visible
        self._activations: list[Activations] = []
        self._journal = folder / _JOURNAL

    @torch.no_grad()
    def add_activations(self, name: str, windows: Sequence[Window], model: Model | None = None) -> Activations:
        self._activations.append(Activations(model or self.model, windows, self._folder / f"{name}.f32"))
        return self._activations[-1]

    def add_copy(self, name: str, original: Activations) -> Activations:
        """The same hidden states, to go on through this walk's model."""
        copy = self.add_activations(name, original.windows)
        copy.copy(original.store, copy.store)
        return copy

    @torch.no_grad()
    def run(
        self, visit: Callable[[Layer], Note], journal: TypeAdapter[list[Note]] | None = None, first_layer: int = 0
    ) -> list[Note]:
        """`visit` moves the activations through a layer, and returns a note on it. One layer is loaded at a time.

        With a `journal`, the notes and activations are saved now and then, and a later run carries on from there.
        """
        notes = self._restore(journal) if journal else []
        depth = self.model.architecture.depth
        saved_bytes = sum(4 * activations.tokens * activations.width for activations in self._activations)
        interval, saved_at = SECONDS_PER_BYTE_SAVED * saved_bytes, time.monotonic()
        with progress(self._title, depth, len(notes), self._visible) as advance:
            for index in range(first_layer + len(notes), depth):
                notes.append(visit(self.model.layer(index)))
                if journal and (time.monotonic() - saved_at >= interval or len(notes) == depth):
                    self._save(len(notes), journal.dump_json(notes))
                    saved_at = time.monotonic()
                advance()
        return notes

    def _snapshot(self, activations: Activations, depth: int) -> OnDisk:
        return OnDisk(activations.path.with_suffix(f".{depth}.saved"), activations.width)

    def _save(self, depth: int, notes: bytes) -> None:
        for activations in self._activations:
            activations.copy(activations.store, self._snapshot(activations, depth))
        for path in (*self._folder.glob(f"*.{depth}.saved"), *self._folder.glob("*.safetensors")):
            flush(path)  # the second are whatever `visit` has kept
        with replacing(self._journal) as scratch:
            scratch.write_bytes(notes)
        for path in set(self._folder.glob("*.saved")) - set(self._folder.glob(f"*.{depth}.saved")):
            path.unlink()

    def _restore(self, journal: TypeAdapter[list[Note]]) -> list[Note]:
        notes = journal.validate_json(self._journal.read_bytes()) if self._journal.exists() else []
        for activations in self._activations if notes else ():
            activations.copy(self._snapshot(activations, len(notes)), activations.store)
        return notes
