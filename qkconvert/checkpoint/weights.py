"""A checkpoint's tensors: listed from the files' headers, read one at a time, under their class's names."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..compat import open_safetensors, read_tensor
from ..errors import InputError, first_line
from ..families.refusals import UNQUANTIZED
from ..files import RESTORE, read_json
from .layouts import refuse_other_layouts
from .lazy import Lazy, Spec
from .location import Location
from .pickles import read_pickle
from .saves import FSDP_FULL, Save, find_weights, save_files
from .tensors import BLOCK_ROWS, Tensors
from .zero.files import has_zero_files

# In the order in which transformers prefers them.
ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
DTYPES = FLOATS | {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
DTYPES |= {"BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
RECOMPUTED = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")


@dataclass(frozen=True)
class Entry(Spec):
    file: str
    key: str  # its name in that file


class Weights(Tensors):
    entries: dict[str, Entry]

    def __init__(self, location: Location, name_of: Callable[[str], str], entry_file: str | None = None) -> None:
        self.location, self.name_of = location, name_of
        self.entry_file = entry_file or next((file for file in ENTRY_FILES if file in location.sizes), None)
        self.files, listed = weight_files(location, entry_file)
        self.entries = {}
        self._lazy: dict[str, dict[str, Lazy]] = {}  # by file and key, for all formats but safetensors
        for file in self.files:
            for entry in self._list(file):
                if not RECOMPUTED.search(entry.key):
                    self._add(entry)
        stored = {entry.key for entry in self.entries.values()}
        if absent := sorted(key for key in listed - stored if not RECOMPUTED.search(key)):
            raise InputError(f"The index of {location.name} lists {absent[0]}, which no shard holds.", RESTORE)

    @classmethod
    def assumed(cls, location: Location, files: list[str], entries: dict[str, Entry]) -> "Weights":
        """Entries that no file has confirmed: enough to plan with, but not to read."""
        weights = cls.__new__(cls)
        weights.location, weights.files, weights.entries, weights.entry_file = location, files, entries, None
        return weights

    def read(self, name: str) -> Tensor:
        entry = self.entries[name]
        if entry.file in self._lazy:
            return self._lazy[entry.file][entry.key].load()
        with self._open(entry.file) as file:
            return read_tensor(file, entry.key)

    def row_blocks(self, name: str) -> Iterator[Tensor]:
        entry = self.entries[name]
        lazy = self._lazy[entry.file][entry.key] if entry.file in self._lazy else None
        if lazy and not lazy.stream:
            yield from super().row_blocks(name)
            return
        rows, *others = entry.shape
        width = math.prod(others)
        for start in range(0, rows, BLOCK_ROWS):
            stop = min(start + BLOCK_ROWS, rows)
            if lazy:
                block = lazy.flat(start * width, stop * width).load().view(stop - start, *others)
            else:
                with safe_open(self.location.fetch(entry.file), "pt") as file:  # mapped afresh, so pages don't add up
                    block = file.get_slice(entry.key)[start:stop].clone()
            yield block

    def _add(self, entry: Entry) -> None:
        name = self.name_of(entry.key)
        if twin := self.entries.get(name):
            cause = f"{name} is stored twice, in {twin.file} and in {entry.file}."
            raise InputError(cause, "Load the model in the program that saved it, and save it to a fresh folder.")
        self.entries[name] = entry

    def _list(self, file: str) -> list[Entry]:
        if not file.endswith(".safetensors"):
            self._lazy[file] = self._read_lazily(file)
            return [Entry(tuple(lazy.shape), lazy.dtype, file, key) for key, lazy in self._lazy[file].items()]
        if self.location.repo and not self.location.is_fetched(file):
            header = self.location.remote_header(file)
            return [Entry(tuple(t.shape), self._dtype(t.dtype), file, k) for k, t in header.tensors.items()]
        with self._open(file) as opened:
            slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118 - not a dict
            return [Entry(tuple(t.get_shape()), self._dtype(t.get_dtype()), file, k) for k, t in slices.items()]

    def _dtype(self, code: str) -> torch.dtype:
        if code not in DTYPES:
            raise InputError(f"{self.location.name} is quantized ({code}).", UNQUANTIZED)
        return DTYPES[code]

    def _open(self, file: str) -> safe_open:
        path = self.location.fetch(file)
        try:
            return open_safetensors(path)
        except (SafetensorError, OSError) as error:
            raise _damaged(path, error) from error

    def _read_lazily(self, file: str) -> dict[str, Lazy]:
        if self.entry_file is None and file != FSDP_FULL and file in save_files(self.location):
            save = Save.read(self.location, file)
            return save.tensors_at(save.models[0])
        path = self.location.fetch(file)
        try:
            tensors = read_pickle(path)
        except InputError as error:
            raise _damaged(path, error.__cause__ or error) from error
        if not isinstance(tensors, dict) or not all(isinstance(t, Lazy) for t in tensors.values()):
            raise InputError(f"{path} holds more than named tensors.", "Save the model again with save_pretrained.")
        return tensors


def weight_files(location: Location, entry_file: str | None) -> tuple[list[str], set[str]]:
    """The files that hold the weights, and the tensors that an index promises."""
    candidates = [entry_file] if entry_file else [*ENTRY_FILES, FSDP_FULL]
    entry = next((file for file in candidates if file in location.sizes), None)
    if entry is None and not location.repo and has_zero_files(location):
        return [], set()  # zero/weights.py lists them
    if entry is None and (save := find_weights(location)):
        return [save.file], set()
    if entry is None:
        raise _no_weights(location)
    if not entry.endswith(".json"):
        return [entry], set()
    weight_map = read_json(location.fetch(entry)).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(f, str) for f in weight_map.values()):
        raise InputError(f"{entry} of {location.name} has no valid weight_map.", RESTORE)
    files = sorted({PurePosixPath(file).as_posix() for file in weight_map.values()})
    for file in files:
        if file.startswith("/") or ".." in file.replace("\\", "/").split("/"):
            raise InputError(f"{entry} names {file}, which is outside the model's folder.", RESTORE)
        if file not in location.sizes:
            raise InputError(f"The shard {file} is missing from {location.name}.", RESTORE)
    return files, set(weight_map)


def _no_weights(location: Location) -> InputError:
    refuse_other_layouts(location)
    if location.repo and all(location.is_fetched(file) for file in location.sizes):
        return InputError(f"The weights of {location.name} are not cached.", "Run again when the hub can be reached.")
    cause = f"{location.name} has no weights: none of {', '.join(ENTRY_FILES)} is there."
    return InputError(cause, "Pass a folder written by save_pretrained, or finish the download.")


def _damaged(path: Path, error: BaseException) -> InputError:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError:
        return InputError(f"Can't read {path}: {first_line(error)}.", "Check that it is there and readable.")
    if start.startswith(b"version https://git-lfs"):
        return InputError(f"{path} is a Git LFS pointer, not the weights.", "Run `git lfs pull` in that folder.")
    return InputError(f"{path} is truncated or damaged: {first_line(error)}.", RESTORE)
