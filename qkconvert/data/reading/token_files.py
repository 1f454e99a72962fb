"""Read token ids from a NumPy array, or from a flat file as nanoGPT, llm.c, OLMo, Megatron and datatrove write."""

import math
import struct
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import InputError, first_line
from .token_rows import TokenIds

TOKEN_SUFFIXES = (".bin", ".npy", ".ds")
_NPY_MAGIC = b"\x93NUMPY"
_SAMPLE_BLOCKS, _SAMPLE_BLOCK = 256, 2**14  # what is checked when a file is opened
_GOLDEN_RATIO = 0.618034
_SMALL = 16  # no vocabulary reaches 16 × 65,536, so the upper half of a uint32 id is below this
_TEXT_BYTES = bytes([9, 10, 13, *range(32, 256)])

_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents
_MEGATRON_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_LLM_C_DTYPES = {20240520: "uint16", 20240801: "uint32"}  # by the number that opens its header
_LLM_C_HEADER_BYTES = 1024


class IdOptions(NamedTuple):
    """What a file of ids can't say for itself."""

    dtype: str | None = None
    row_length: int = 512
    vocab_size: int = 2**16


def file_ids(path: Path, options: IdOptions) -> Iterator[TokenIds]:
    """Rows from all over the file, which is never loaded whole. No two overlap."""
    with path.open("rb") as file:
        start = file.read(4096)
    if not start:
        return
    array = _npy_array(path) if start.startswith(_NPY_MAGIC) else _flat_array(path, start, options)
    TokenIds(_sample(array), str(path)).check(options.vocab_size)
    rows: Iterator[np.ndarray]
    if array.ndim == 1 or array.shape[1] <= 1:
        rows = _blocks(array, options.row_length)
    elif array.flags.c_contiguous:
        rows = _blocks(array, array.shape[1])
    else:
        rows = (array[index] for index in _spread(len(array)))
    for row in rows:
        yield TokenIds(np.array(row, dtype=np.int64), str(path))


def _spread(count: int) -> Iterator[int]:
    """Every number below `count`, in an order whose every prefix covers the range about evenly."""
    stride = round(count * _GOLDEN_RATIO)
    while math.gcd(stride, count) > 1:
        stride += 1
    return (step * stride % count for step in range(count))


def _blocks(array: np.memmap, length: int) -> Iterator[np.ndarray]:
    """Runs of ids as they lie in the file. They are read, since touching a map can make megabytes resident."""
    for index in _spread(math.ceil(array.size / length)):
        start = index * length
        count = min(length, array.size - start)
        yield np.fromfile(str(array.filename), array.dtype, count, offset=array.offset + start * array.itemsize)


def _sample(array: np.memmap) -> np.ndarray:
    blocks = islice(_blocks(array, _SAMPLE_BLOCK), _SAMPLE_BLOCKS)
    return np.concatenate([np.empty(0, array.dtype), *blocks])


def _npy_array(path: Path) -> np.memmap:
    remedy = "Save token ids with np.save, as an integer array of one or two dimensions."
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # numpy parses the header as Python, and passes on whatever that raises
        raise InputError(f"{path} can't be read as an array ({first_line(error)}).", remedy) from None
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        raise InputError(f"{path} holds {array.dtype} of shape {array.shape}, not token ids.", remedy)
    return array


def _flat_array(path: Path, start: bytes, options: IdOptions) -> np.memmap:
    index, header_bytes = path.with_suffix(".idx"), 0
    if dtype := _LLM_C_DTYPES.get(int.from_bytes(start[:4], "little")):
        header_bytes = _LLM_C_HEADER_BYTES
    else:
        dtype = _megatron_dtype(index, path) or options.dtype or _evident_dtype(path, start, options.vocab_size)
        if options.dtype == dtype:
            _refuse_too_narrow(path, dtype)
    size = path.stat().st_size - header_bytes
    if size <= 0 or size % np.dtype(dtype).itemsize:
        cause = f"{path} is not a whole number of {dtype} ids."
        raise InputError(cause, "Copy it again if it was cut short, or correct --data-dtype.")
    return np.memmap(path, dtype, mode="r", offset=header_bytes)


def _refuse_too_narrow(path: Path, dtype: str) -> None:
    """Wider ids would pass for valid ones, with their upper parts in between."""
    width = np.dtype(dtype).itemsize
    if width == 8 or not (whole_bytes := path.stat().st_size // 8 * 8):
        return
    raw = _sample(np.memmap(path, np.uint8, mode="r", shape=whole_bytes))
    for wider, part, small in (("int64", "<u4", 1), ("uint32", "<u2", _SMALL), ("uint16", "u1", 1)):
        is_small = raw.view(part) < small
        if np.dtype(wider).itemsize > width and is_small[1::2].all() and is_small[0::2].mean() < 0.95:
            cause = f"Read as {dtype}, {path} has filler between its ids: they are {wider}."
            raise InputError(cause, f"Give --data-dtype {wider}.")


def _megatron_dtype(index: Path, data: Path) -> str | None:
    """The dtype that Megatron's index states, if there is such an index. It must describe this very file."""
    if not index.is_file():
        return None
    with index.open("rb") as file:
        header = file.read(_MEGATRON_HEADER.size)
        if not header.startswith(_MEGATRON_MAGIC):
            return None
        try:
            _, _, code, sequences, _ = _MEGATRON_HEADER.unpack(header)
            dtype = _MEGATRON_DTYPES[code]
            file.seek(len(header) + 4 * (sequences - 1))  # first each sequence's length, then each one's offset
            (last_length,) = struct.unpack("<i", file.read(4))
            file.seek(len(header) + 4 * sequences + 8 * (sequences - 1))
            (last_offset,) = struct.unpack("<q", file.read(8))
        except (struct.error, KeyError, ValueError, OSError):
            raise InputError(f"{index} is damaged, or is no index of token ids.", "Copy it again.") from None
    expected, found = last_offset + last_length * np.dtype(dtype).itemsize, data.stat().st_size
    if found != expected:
        raise InputError(f"{data} has {found:,} bytes, but {index.name} describes {expected:,}.", "Copy both again.")
    return dtype


def _evident_dtype(path: Path, start: bytes, vocab_size: int) -> str:
    """The width of the ids. Read as uint16, wider ids alternate with their small upper halves, and uint16 ids don't."""
    remedy = "Give --data-dtype uint16 or uint32."
    if not start.translate(None, _TEXT_BYTES):
        raise InputError(f"{path} looks like text, not token ids.", f"If it is text, rename it to .txt. Else: {remedy}")
    if whole_bytes := path.stat().st_size // 8 * 8:
        raw = _sample(np.memmap(path, np.uint8, mode="r", shape=whole_bytes))
        is_small = raw.view("<u2") < _SMALL
        lower, upper = is_small[0::2].mean(), is_small[1::2].mean()
        if upper == 1 and lower < 0.95:
            return "uint32" if raw.view("<u4")[1::2].any() else "int64"
        if upper < 0.95 and abs(upper - lower) < 0.2:
            if vocab_size > 2**16:
                cause = f"{path} looks like uint16, which is too narrow for this model's {vocab_size:,} token ids."
                raise InputError(cause, "Tokenize with its own tokenizer, as uint32; or give --data-dtype uint16.")
            return "uint16"
    raise InputError(f"The width of the token ids in {path} can't be told from its bytes.", remedy)
