"""Write a folder as torch.distributed.checkpoint does. Any number of processes can load it.

torch's own writer holds all of a file's tensors at once, and stamps each save with its path and a random id.
"""

import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
                chunks.append(dcp.ChunkStorageMetadata(offsets, rows.shape))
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


def _chunks(tensor: Lazy, count: int) -> Iterator[tuple[torch.Size, torch.Tensor]]:
    """Each block of rows, after its offsets."""
    whole = tensor.reshape(tensor.shape).load()  # which also holds it to its stated shape and dtype
    if whole.ndim < 2 or not whole.numel():
        yield torch.Size([0] * whole.ndim), whole
        return
    rows = math.ceil(len(whole) / count)
    for start in range(0, len(whole), rows):
        yield torch.Size([start] + [0] * (whole.ndim - 1)), whole[start : start + rows]


def _append(value: Any, folder: Path, rank: int) -> Record:
    """Adds one torch.save to a rank's file, and returns where it lies."""
    archive, name = io.BytesIO(), f"__{rank}_0.distcp"
    write_archive(value, archive)
    with (folder / name).open("ab") as file:
        place = {"relative_path": name, "offset": file.tell(), "length": file.write(archive.getbuffer())}
    return Record(_STORAGE_INFO, state=place)
