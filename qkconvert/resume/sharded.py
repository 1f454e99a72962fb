"""Write a folder as torch.distributed.checkpoint does. Any number of processes can load it.

torch's own writer holds all of a file's tensors at once, and stamps each save with its path and a random id.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import torch

from ..checkpoint.lazy import Lazy, leaves
from ..checkpoint.records import Global, Record
from ..checkpoint.sharded import METADATA_FILE, Keys, Layout
from ..errors import machine_failures
from .storage import RecordPickler, write_archive

_STORAGE_INFO = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")


def write_sharded(content: dict[str, Any], folder: Path, layout: Layout) -> None:
    """Tensors are cut by rows into as many files as `layout` had, so that a rank reads little more than its own."""
    from torch.distributed.checkpoint import metadata as dcp  # slow to import, and seldom needed

    entries: dict[str, Any] = {}
    keys_by_name, places = {}, {}
    with machine_failures(folder):
        folder.mkdir(exist_ok=True)
        for keys, value in _flattened(content, (), layout):
            name = ".".join(map(str, keys))
            keys_by_name[name] = keys
            if not isinstance(value, Lazy):
                entries[name] = dcp.BytesStorageMetadata()
                places[dcp.MetadataIndex(name)] = _append(value, folder, 0)
                continue
            chunks = []
            for rank, (offsets, rows) in enumerate(_chunks(value, layout.chunks)):
                chunks.append(dcp.ChunkStorageMetadata(offsets, torch.Size(rows.shape)))
                places[dcp.MetadataIndex(name, offsets, rank)] = _append(rows, folder, rank)
            entries[name] = dcp.TensorStorageMetadata(
                dcp.TensorProperties(value.dtype), torch.Size(value.shape), chunks
            )
        with (folder / METADATA_FILE).open("wb") as file:
            RecordPickler(file).dump(dcp.Metadata(entries, keys_by_name, places))


def _flattened(value: Any, keys: Keys, layout: Layout) -> Iterator[tuple[Keys, Any]]:
    """Each value that is stored by itself, as torch finds them: it looks into dicts, and lists of dicts or tensors."""
    if keys in layout.values:
        yield keys, value
    elif isinstance(value, dict):
        for key, child in value.items():
            yield from _flattened(child, (*keys, str(key)), layout)
    elif isinstance(value, list) and (leaves(value) or leaves(value, dict)):
        for index, child in enumerate(value):
            yield from _flattened(child, (*keys, index), layout)
    else:
        yield keys, value


def _chunks(tensor: Lazy, count: int) -> Iterator[tuple[torch.Size, Lazy]]:
    """Each block of rows, after its offsets."""
    if len(tensor.shape) < 2 or not tensor.numel:
        yield torch.Size([0] * len(tensor.shape)), tensor
        return
    rows, *others = tensor.shape
    if not tensor.stream:  # or it would be computed again for each block
        tensor = Lazy.of(next(tensor.pieces()))
    width, step = math.prod(others), math.ceil(rows / count)
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        block = tensor.flat(start * width, stop * width).reshape([stop - start, *others])
        yield torch.Size([start] + [0] * len(others)), block


def _append(value: Any, folder: Path, rank: int) -> Record:
    """Adds one torch.save to a rank's file, and returns where it lies."""
    path = folder / f"__{rank}_0.distcp"
    path.touch()
    with path.open("rb+") as file:
        tail = _Tail(file)
        write_archive(value, cast(IO[bytes], tail))
        place = {"relative_path": path.name, "offset": tail.start, "length": tail.tell()}
    return Record(_STORAGE_INFO, state=place)


class _Tail:
    """The end of a file, as if it were a file of its own. A zip archive counts its offsets from its start."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.start = file, file.seek(0, os.SEEK_END)
        self.write, self.flush = file.write, file.flush

    def tell(self) -> int:
        return self._file.tell() - self.start

    def seek(self, offset: int) -> None:
        self._file.seek(self.start + offset)
