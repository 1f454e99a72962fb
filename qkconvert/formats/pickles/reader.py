"""Read what torch.save wrote, in its zip format or the one before torch 1.6, with the tensors left on disk.

No code runs. Tensors come back as `Lazy`, and objects other than plain data as `Record`, which writer.py
writes back. torch.load can do neither: it refuses or imports such classes, and its mapped pages stay resident.
"""

import io
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from ...errors import DamagedState, InputError, first_line
from ...lazy import Lazy
from ...records import TENSOR_SUBCLASS, Global, Record
from .unpickler import Builders, InertUnpickler, name_of

PIECE_BYTES = 2**20  # small enough to stay in the CPU's cache between reading, checksumming and writing
STORAGE_CLASSES = {
    torch.float64: Global("torch", "DoubleStorage"),
    torch.float32: Global("torch", "FloatStorage"),
    torch.float16: Global("torch", "HalfStorage"),
    torch.bfloat16: Global("torch", "BFloat16Storage"),
    torch.int64: Global("torch", "LongStorage"),
    torch.int32: Global("torch", "IntStorage"),
    torch.int16: Global("torch", "ShortStorage"),
    torch.int8: Global("torch", "CharStorage"),
    torch.uint8: Global("torch", "ByteStorage"),
    torch.bool: Global("torch", "BoolStorage"),
    torch.complex64: Global("torch", "ComplexFloatStorage"),
    torch.complex128: Global("torch", "ComplexDoubleStorage"),
}
UNTYPED_STORAGE = Global("torch.storage", "UntypedStorage")  # for the newer dtypes
ZIP_HEADER = struct.Struct("<26xHH")  # a member's local header, which ends with the lengths of its name and extra field
_STORAGE_DTYPES = {str(named): dtype for dtype, named in STORAGE_CLASSES.items()} | {str(UNTYPED_STORAGE): torch.uint8}
_RESTORE = "Restore the file, or use an earlier checkpoint."
_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C


class Storage(Lazy):
    """A whole storage, as the record of an unusual tensor refers to it."""


def read_pickle(path: Path, start: int = 0, length: int | None = None) -> Any:
    """The object that was saved. `start` and `length` pick one torch.save out of a file that holds several."""
    try:
        return _Reader(path, start, length).read()
    except InputError:
        raise
    except Exception as error:  # unpickling can raise anything
        cause = f"{path} is truncated or damaged: {first_line(error)}."
        raise InputError(cause, _RESTORE) from error


@dataclass
class _Stored:
    """A storage in the file."""

    storage: Storage
    offset: int = -1  # the older format tells this only after the pickle
    crc: int = 0  # of its bytes, until they have been checked. The older format has none


class _Reader:
    def __init__(self, path: Path, start: int, length: int | None) -> None:
        status = path.stat()
        self._path, self._stamp = path, _stamp(status)
        self._start, self._end = start, status.st_size if length is None else start + length
        self._stored: dict[str, _Stored] = {}
        self._keys: dict[Storage, str] = {}
        self._tensors: dict[tuple[Any, ...], Lazy] = {}

    def read(self) -> Any:
        with self._path.open("rb") as file:
            file.seek(self._start)
            return self._read_zip(file) if file.read(4) == b"PK\x03\x04" else self._read_old_format(file)

    def _read_zip(self, file: IO[bytes]) -> Any:
        with zipfile.ZipFile(_Window(file, self._start, self._end)) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

        def seek(name: str) -> int:
            if name not in members or members[name].compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"its {name} is missing or compressed")
            file.seek(self._start + members[name].header_offset)
            return file.seek(sum(ZIP_HEADER.unpack(file.read(ZIP_HEADER.size))), os.SEEK_CUR)

        if "byteorder" in members and seek("byteorder") and file.read(3) == b"big":
            raise ValueError("it is big-endian")
        seek("data.pkl")
        pickled = file.read(members["data.pkl"].file_size)
        if members["data.pkl"].CRC not in (0, zlib.crc32(pickled)):  # torch can be told to write none
            raise ValueError("it fails its own checksum")
        content = self._unpickle(io.BytesIO(pickled))
        for key, stored in self._stored.items():
            stored.offset = seek(f"data/{key}")
            member = members[f"data/{key}"]
            if member.file_size < stored.storage.nbytes:
                raise ValueError("a tensor is cut short")
            stored.crc = member.CRC if member.file_size == stored.storage.nbytes else 0
        if self._end - self._start <= PIECE_BYTES:  # a small file may be copied, with no tensor ever read
            for key in self._stored:
                self._check(key)
        return content

    def _read_old_format(self, file: IO[bytes]) -> Any:
        """Three pickles of header, the content, a list of the storages, and then each storage after its length."""
        file.seek(self._start)
        if InertUnpickler(file).load() != _OLD_FORMAT_MAGIC:
            raise ValueError("torch.save did not write it")
        _version, _system, content, keys = (self._unpickle(file) for _ in range(4))
        offset = file.tell()
        for key in keys:
            self._stored[key].offset = offset + 8
            offset += 8 + self._stored[key].storage.nbytes
        if offset > self._end or set(keys) != self._stored.keys():
            raise ValueError("it ends early")
        return content

    def _unpickle(self, file: IO[bytes]) -> Any:
        builders: Builders = {
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": lambda *args: self._tensor(*args[:4]),
            "torch._utils._rebuild_tensor_v3": self._tensor_of_newer_dtype,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
            TENSOR_SUBCLASS: _tensor_with_attributes,
        }
        unpickler = InertUnpickler(file, builders)
        unpickler.persistent_load = self._storage  # type: ignore[method-assign, assignment]
        return unpickler.load()

    def _storage(self, reference: tuple[Any, ...]) -> Storage:
        _, storage_class, key, _device, numel, *view = reference
        if any(view):
            raise ValueError("it was saved by torch 0.3 or earlier")
        if key not in self._stored:
            dtype = _STORAGE_DTYPES[name_of(storage_class)]
            flat = self._view(key, 0, torch.Size([numel]), dtype)
            self._stored[key] = _Stored(Storage(flat.shape, dtype, flat.load, flat.stream))
            self._keys[self._stored[key].storage] = key
        return self._stored[key].storage

    def _tensor(self, storage: Storage, offset: int, shape: Any, stride: Any, dtype: torch.dtype | None = None) -> Lazy:
        """Tied weights give one object."""
        key, dtype = self._keys[storage], dtype or storage.dtype
        layout = torch.empty_strided(shape, stride, device="meta")
        span = layout.untyped_storage().nbytes() // layout.element_size()
        if span and (offset < 0 or (offset + span) * dtype.itemsize > storage.nbytes):
            raise ValueError("a tensor lies outside its storage")
        if layout.is_contiguous():
            tensor = self._view(key, offset, layout.shape, dtype)
        else:
            flat = self._view(key, offset, torch.Size([span]), dtype)
            tensor = Lazy(layout.shape, dtype, lambda: flat.load().as_strided(shape, stride).contiguous())
        return self._tensors.setdefault((key, offset, layout.shape, layout.stride(), dtype), tensor)

    def _tensor_of_newer_dtype(self, *args: Any) -> Lazy:
        storage, offset, shape, stride, _requires_grad, _hooks, dtype, *_ = args
        return self._tensor(storage, offset, shape, stride, dtype)

    def _view(self, key: str, offset: int, shape: torch.Size, dtype: torch.dtype) -> Lazy:
        """No bytes are passed on unchecked, since the writer would give them a good checksum."""
        first_byte = offset * dtype.itemsize

        def stream(start: int, stop: int) -> Iterator[Tensor]:
            first, last = (first_byte + index * dtype.itemsize for index in (start, stop))
            return (piece.view(dtype) for piece in self._checked_pieces(key, first, last, PIECE_BYTES))

        def load() -> Tensor:
            nbytes = shape.numel() * dtype.itemsize
            if not nbytes:
                return torch.empty(shape, dtype=dtype)
            (whole,) = self._checked_pieces(key, first_byte, first_byte + nbytes, nbytes)
            return whole.view(dtype).view(shape)

        return Lazy(shape, dtype, load, stream)

    def _check(self, key: str) -> None:
        for _ in self._checked_pieces(key, 0, self._stored[key].storage.nbytes, PIECE_BYTES):
            pass

    def _checked_pieces(self, key: str, start: int, stop: int, step: int) -> Iterator[Tensor]:
        """A storage that is read whole is checked on the way, before its last piece. Any other is checked first."""
        stored, crc = self._stored[key], 0
        if stored.crc and stop - start < stored.storage.nbytes:
            self._check(key)
        expected = stored.crc
        for first in range(start, stop, step):
            piece = self._read_bytes(stored.offset + first, min(step, stop - first))
            crc = zlib.crc32(bytes_of(piece), crc) if expected else 0
            if first + step >= stop:
                if crc != expected:
                    raise DamagedState(f"{self._path} is damaged: a tensor fails its own checksum.", _RESTORE)
                stored.crc = 0
            yield piece

    def _read_bytes(self, position: int, count: int) -> Tensor:
        piece = torch.empty(count, dtype=torch.uint8)
        with self._path.open("rb") as file:
            file.seek(position)
            if file.readinto(bytes_of(piece)) != count or _stamp(os.fstat(file.fileno())) != self._stamp:
                cause = f"{self._path} changed while it was being read."
                raise InputError(cause, "Wait until it has been saved, or use a copy.")
        return piece


class _Window(io.RawIOBase):
    """The bytes of a file from `start` to `end`, as a file of their own."""

    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self._file, self._start, self._end = file, start, end

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: self._start, os.SEEK_CUR: self._file.tell(), os.SEEK_END: self._end}[whence]
        return self._file.seek(max(origin + offset, self._start)) - self._start

    def read(self, size: int = -1) -> bytes:
        left = max(self._end - self._file.tell(), 0)
        return self._file.read(left if size < 0 else min(size, left))


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def _tensor_with_attributes(rebuild: Any, kind: Any, args: tuple[Any, ...], attributes: Any) -> Any:
    """A plain tensor loses the attributes that were hung on it, as DeepSpeed's are. A subclass becomes a record."""
    if name_of(kind) == "torch.Tensor":
        return rebuild(*args)
    return Record(Global(*TENSOR_SUBCLASS.rsplit(".", 1)), (rebuild, kind, args, attributes), is_called=True)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
