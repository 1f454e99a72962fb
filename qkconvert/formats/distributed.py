"""A folder of torch.distributed.checkpoint, read a tensor at a time and by one process.

torch's own loader unpickles the metadata and all plain values without limits, which can run code.
"""

import math
import os
import pickle
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, cast

import torch
from torch import Tensor

from ..errors import InputError, first_line, machine_failures
from ..lazy import Lazy, leaves
from ..location import Location
from ..records import Global, Record
from .pickles.reader import read_pickle
from .pickles.writer import RecordPickler, write_archive

Keys = tuple[Any, ...]  # the way to a value in nested dicts and lists, such as ("optimizer", "param_groups", 0)

METADATA_FILE = ".metadata"
GATHER_NODES = f"Gather the files of every node in that folder, with the hidden {METADATA_FILE}."
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "TensorStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}
_STORAGE_INFO = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):  # where it was saved, which is of no use here
            return lambda *parts: None
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is unsafe to load")
        return super().find_class(module, name)


class Layout(NamedTuple):
    """What a writer needs to save the like of a distributed checkpoint."""

    values: set[Keys]  # those that were saved whole, though they may be dicts or lists
    chunks: int  # the most pieces that any tensor was cut into


class Sharded(NamedTuple):
    content: dict[str, Any]  # the dict that was saved, with a `Lazy` for each tensor
    layout: Layout
    files: list[str]


def read_sharded(location: Location, metadata_file: str) -> Sharded:
    """`metadata_file` is the path of its .metadata within `location`."""
    folder = PurePosixPath(metadata_file).parent
    try:
        return _Folder(location, folder).read()
    except InputError:
        raise
    except Exception as error:  # unpickling can raise anything
        cause = f"Can't read the distributed checkpoint {location.folder / folder}: {first_line(error)}."
        raise InputError(cause, GATHER_NODES) from error


class _Folder:
    def __init__(self, location: Location, folder: PurePosixPath) -> None:
        self._location, self._folder = location, folder
        self._files = {str(folder / METADATA_FILE)}

    def read(self) -> Sharded:
        with self._location.fetch(str(self._folder / METADATA_FILE)).open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        places: dict[str, dict[Any, Any]] = {name: {} for name in metadata.state_dict_metadata}
        for index, place in metadata.storage_data.items():
            self._check(place)
            places[index.fqn][index.offset] = place
        self._location.refuse_copies(sorted(self._files))

        keys = {name: tuple((metadata.planner_data or {}).get(name, [name])) for name in places}
        values = {}
        for name, entry in metadata.state_dict_metadata.items():
            values[keys[name]] = self._value(name, entry, places[name])
        for name in _largest_of_each_state(metadata.state_dict_metadata, keys):
            if isinstance(piece := self._piece(next(iter(places[name].values()))), Record):
                values[keys[name]] = piece  # a tensor subclass, such as torchao's, of which the metadata says nothing
        layout = Layout(set(values), max(map(len, places.values()), default=1))
        return Sharded(_nested(values), layout, sorted(self._files))

    def _check(self, place: Any) -> None:
        file = str(self._folder / place.relative_path)
        if PurePosixPath(file).parent != self._folder:
            raise ValueError(f"{place.relative_path} is outside the folder")
        if self._location.sizes.get(file, -1) < place.offset + place.length:
            raise ValueError(f"{place.relative_path} is missing or truncated")
        if place.transform_descriptors:
            raise ValueError(f"it was saved through {place.transform_descriptors[0]}")
        if file not in self._files:
            self._files.add(file)
            self._location.fetch(file)  # so that a change from now on is noticed

    def _value(self, name: str, entry: Any, places: dict[Any, Any]) -> Any:
        if not hasattr(entry, "chunks"):
            return self._piece(places[None])
        chunks = [chunk for chunk in entry.chunks if math.prod(chunk.sizes) and chunk.offsets in places]
        if sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(entry.size):
            raise ValueError(f"the pieces of {name} don't add up to the whole")
        width = entry.properties.dtype.itemsize
        if all(places[chunk.offsets].length == width * math.prod(chunk.sizes) for chunk in chunks) and chunks:
            cause = f"{self._location.folder / self._folder} is whole, but its tensors are stored as safetensors."
            raise InputError(cause, "Load it in your script, and save it again without serialization_format.")
        if all(chunk.sizes[1:] == entry.size[1:] for chunk in chunks):
            return Lazy.streamed(entry.size, entry.properties.dtype, partial(self._stream_rows, chunks, places))
        return Lazy(entry.size, entry.properties.dtype, partial(self._join, entry, chunks, places))

    def _stream_rows(self, chunks: list[Any], places: dict[Any, Any], start: int, stop: int) -> Iterator[Tensor]:
        """For a tensor that was cut by rows alone, as FSDP cuts them."""
        offset = 0
        for chunk in sorted(chunks, key=lambda chunk: chunk.offsets):
            numel = math.prod(chunk.sizes)
            if offset < stop and start < offset + numel:
                yield from self._chunk(chunk, places).pieces(max(start - offset, 0), min(stop - offset, numel))
            offset += numel

    def _join(self, entry: Any, chunks: list[Any], places: dict[Any, Any]) -> Tensor:
        whole = torch.empty(entry.size, dtype=entry.properties.dtype)
        for chunk in chunks:
            part = tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
            whole[part] = self._chunk(chunk, places).load()
        return whole

    def _chunk(self, chunk: Any, places: dict[Any, Any]) -> Lazy:
        place = places[chunk.offsets]
        piece = self._piece(place)
        if isinstance(piece, Record):
            cause = f"{place.relative_path} in {self._location.name} is whole, but holds tensors of {piece.kind}."
            raise InputError(cause, "Load it in your script, and save it again with plain tensors.")
        if not isinstance(piece, Lazy) or piece.shape != chunk.sizes:
            cause = f"{place.relative_path} in {self._location.name} is not what its {METADATA_FILE} describes."
            raise InputError(cause, GATHER_NODES)
        return piece

    def _piece(self, place: Any) -> Any:
        return read_pickle(self._location.fetch(str(self._folder / place.relative_path)), place.offset, place.length)


def _largest_of_each_state(entries: dict[str, Any], keys: dict[str, Keys]) -> list[str]:
    """One exp_avg, one exp_avg_sq and so on. An optimizer that quantizes any state does so to its largest."""
    states = [name for name, entry in entries.items() if "state" in keys[name] and getattr(entry, "chunks", None)]
    states.sort(key=lambda name: math.prod(entries[name].size))
    return list({keys[name][-1]: name for name in states}.values())


def _nested(values: dict[Keys, Any]) -> Any:
    """The dicts and lists that lead to these values. A list's keys are numbers, and a dict's are always strings."""
    if () in values:
        return values[()]
    children: dict[Any, dict[Keys, Any]] = {}
    for keys, value in values.items():
        children.setdefault(keys[0], {})[keys[1:]] = value
    if children and all(isinstance(key, int) for key in children):
        return [_nested(children.get(index, {})) for index in range(max(children) + 1)]
    return {key: _nested(child) for key, child in children.items()}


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
