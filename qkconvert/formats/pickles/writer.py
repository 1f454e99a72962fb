"""Write what reader.py reads, as torch.save would, holding one piece of a tensor at a time."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import torch

from ...errors import machine_failures
from ...lazy import Lazy
from ...records import Global, Record
from .reader import STORAGE_CLASSES, UNTYPED_STORAGE, ZIP_HEADER, Storage, bytes_of

_PythonPickler: Any = pickle._Pickler
_ALIGNMENT = 64  # of each tensor in the file, which torch.load(mmap=True) relies on
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = struct.Struct("<2sH")


def write_pickle(tree: Any, path: Path) -> None:
    """Save plain data that may hold `Lazy`s, tensors and `Record`s. The same tree always gives the same bytes."""
    with machine_failures(path.parent), path.open("wb") as file:
        write_archive(tree, file)


def write_archive(tree: Any, file: IO[bytes]) -> None:
    pickled = io.BytesIO()
    pickler = RecordPickler(pickled)
    pickler.dump(tree)
    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, size: int, pieces: Iterable[bytes | memoryview]) -> None:
            member = zipfile.ZipInfo(f"archive/{name}")  # dated 1980
            fixed = ZIP_HEADER.size + len(member.filename) + _PADDING_FIELD.size + _ZIP64_FIELD_BYTES
            padding = -(file.tell() + fixed) % _ALIGNMENT
            member.extra = _PADDING_FIELD.pack(b"FB", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as stream:
                written = sum(map(stream.write, pieces))
            if written != size:
                raise ValueError(f"{written} bytes were given for a tensor of {size}.")

        for name, content in {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}.items():
            add(name, len(content), [content])
        for storage, key in pickler.storages.items():
            add(f"data/{key}", storage.nbytes, map(bytes_of, storage.pieces()))


class RecordPickler(_PythonPickler):
    """The standard library's pickler in Python, since the one in C imports each class whose name it writes."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)  # the only one that torch.load(weights_only=True) takes
        self.storages: dict[Storage, str] = {}

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, Storage):
            return None
        key = self.storages.setdefault(obj, str(len(self.storages)))
        if obj.dtype in STORAGE_CLASSES:
            return "storage", STORAGE_CLASSES[obj.dtype], key, "cpu", obj.numel
        return "storage", UNTYPED_STORAGE, key, "cpu", obj.nbytes

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if isinstance(obj, Global):
            self.write(pickle.GLOBAL + f"{obj.module}\n{obj.name}\n".encode())
        elif id(obj) in self.memo or isinstance(obj, Storage):
            super().save(obj, save_persistent_id)
        elif isinstance(obj, Record):
            self._save_record(obj, obj)
        elif isinstance(obj, Lazy):
            self._save_record(_tensor_record(obj), obj)
        elif isinstance(obj, torch.Tensor):
            self._save_record(_tensor_record(Lazy.of(obj)), obj)
        elif type(obj) in (set, frozenset):  # whose own order differs from one process to the next
            self.save_reduce(type(obj), (sorted(obj, key=repr),), obj=obj)
        else:
            super().save(obj, save_persistent_id)

    def memoize(self, obj: Any) -> None:
        if not isinstance(obj, str):  # whether two equal strings are one object is an accident
            super().memoize(obj)

    def _save_record(self, record: Record, original: Any) -> None:
        self.save(record.maker)
        self.save(record.args)
        self.write(pickle.REDUCE if record.is_called else pickle.NEWOBJ)
        self.memoize(original)
        for item in record.items:
            self.save(item)
            self.write(pickle.APPEND)
        for key, value in record.entries.items():
            self.save(key)
            self.save(value)
            self.write(pickle.SETITEM)
        if record.state is not None:
            self.save(record.state)
            self.write(pickle.BUILD)


def _tensor_record(tensor: Lazy) -> Record:
    """The call with which torch.load rebuilds a contiguous tensor."""
    storage = Storage(tensor.shape, tensor.dtype, tensor.load, tensor.stream)
    stride = torch.empty(tensor.shape, device="meta").stride()
    args: tuple[Any, ...] = (storage, 0, tuple(tensor.shape), stride, False, OrderedDict())
    if tensor.dtype in STORAGE_CLASSES:
        return Record(Global("torch._utils", "_rebuild_tensor_v2"), args, is_called=True)
    return Record(Global("torch._utils", "_rebuild_tensor_v3"), (*args, tensor.dtype), is_called=True)
