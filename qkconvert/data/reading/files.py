"""Open one file, unpack it, and hand it to the reader of its format."""

import gzip
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from ...errors import InputError, first_line
from .columns import ColumnChooser, RawRow, columns_to_read
from .decoding import TextStream
from .json_rows import json_line_records, json_records
from .tables import table_records
from .token_files import TOKEN_SUFFIXES

_PIECE_CHARS = 8000
_PIECE = re.compile(
    r"""
      .{2000,7998} \n\n       # up to the last end of a paragraph,
    | .{2000,7999} \n         # else of a line,
    | .{2000,7998} \.[ ]      # a sentence,
    | .{2000,7999} 。
    | .{2000,7999} [ ]        # or a word
    | .{8000}
    """,
    re.VERBOSE | re.DOTALL,
)
_ZIP, _LFS_POINTER = b"PK\x03\x04", b"version https://git-lfs"
_OTHER_FORMATS = {  # by how the file begins
    rb"%PDF-|\{\\rtf|\xd0\xcf\x11\xe0|" + _ZIP: "a PDF, zip or Office file. Unpack it, or save it as .txt or .csv.",
    rb"(?s).{257}ustar[\0 ]|\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ|7z\xbc|Rar!\x1a|\x1f\x8b": "an archive. Unpack it.",
    rb"\x93NUMPY": "a NumPy array. Rename it to .npy.",
    _LFS_POINTER: "a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
}
_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"


def _plain_records(text: TextIO, name: str) -> Iterator[RawRow]:
    """Running text, in pieces of at most 8,000 characters."""
    rest = text.read(_PIECE_CHARS + 1)
    while len(rest) > _PIECE_CHARS and (piece := _PIECE.match(rest)):
        yield RawRow(name, piece[0])
        rest = rest[piece.end() :] + text.read(piece.end())
    yield RawRow(name, rest)


_TEXT_READERS = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst"], _plain_records),
    ".json": json_records,
    **dict.fromkeys([".jsonl", ".ndjson"], json_line_records),
    **dict.fromkeys([".csv", ".tsv"], table_records),
}
_PARQUET_SUFFIXES = (".parquet", ".pq")
ROW_SUFFIXES = (*_TEXT_READERS, *_PARQUET_SUFFIXES)


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".gzip")).suffix


def holds_token_ids(path: Path) -> bool:
    """Whether this is an array of ids rather than rows or text."""
    if format_suffix(path) not in TOKEN_SUFFIXES:
        return False
    if path.suffix.lower() not in TOKEN_SUFFIXES:
        raise InputError(f"{path} is gzipped, and token ids are read from all over a file.", "Unpack it.")
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(_ZIP):
        raise InputError(f"{path} is a zip or torch.save file, not flat token ids.", "Save the ids with np.save.")
    return not start.startswith(_LFS_POINTER)


def file_records(path: Path, columns: ColumnChooser = columns_to_read) -> Iterator[RawRow]:
    """The file's records. Of Parquet and Arrow, only the chosen `columns` are read."""
    name, suffix = str(path), format_suffix(path)
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(b"\x1f\x8b") else raw
            start = file.peek(512)
            for pattern, kind in _OTHER_FORMATS.items():
                if re.match(pattern, start):
                    raise InputError(f"{name} is {kind}")
            if suffix in _PARQUET_SUFFIXES or start.startswith(b"PAR1\x15"):
                yield from _table_records(_parquet_batches(file, name, columns), name, "Parquet")
            elif start.startswith((_ARROW_FILE, _ARROW_STREAM)):
                yield from _table_records(_arrow_batches(file, name, columns), name, "Arrow")
            else:
                yield from TextStream(file, name).records(_TEXT_READERS.get(suffix, _plain_records))
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise InputError(f"{name} is a damaged or incomplete gzip file.", "Download or compress it again.") from None


def _table_records(batches: Iterable[Any], name: str, kind: str) -> Iterator[RawRow]:
    import pyarrow

    number = 0
    try:
        for batch in batches:
            for index in range(batch.num_rows):
                number += 1
                yield RawRow(f"{name}, row {number}", batch.slice(index, 1).to_pylist()[0])
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{name} is damaged or is not {kind} ({first_line(error)}).", "Export it again.") from None


def _parquet_batches(file: Any, name: str, columns: ColumnChooser) -> Iterator[Any]:
    import pyarrow.parquet

    if isinstance(file, gzip.GzipFile):  # Parquet is read by seeking, and gzip seeks by starting over
        with tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(file, unpacked)
            yield from _parquet_batches(unpacked, name, columns)
        return
    table = pyarrow.parquet.ParquetFile(file, buffer_size=2**18, pre_buffer=False)  # else it loads a row group
    yield from table.iter_batches(32, columns=columns(table.schema_arrow.names, name), use_threads=False)


def _arrow_batches(file: Any, name: str, columns: ColumnChooser) -> Iterator[Any]:
    import pyarrow.ipc

    if file.peek(len(_ARROW_FILE)).startswith(_ARROW_FILE):  # the file format wraps the stream format
        file.read(len(_ARROW_FILE))
    stream = pyarrow.ipc.open_stream(file)
    chosen = columns(stream.schema.names, name)
    for batch in stream:
        yield batch.select(chosen)
