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
from .decoding import TextStream
from .json_rows import json_records
from .rows import Record, columns_to_read
from .tables import table_records
from .token_files import TOKEN_SUFFIXES

_PIECE = re.compile(r"(?s).{2000,7998}\n\n|.{2000,7999}\n|.{2000,7998}\. |.{2000,7999}。|.{2000,7999} |.{8000}")
_OTHER_FORMATS = {  # by how the file begins
    rb"%PDF-|\{\\rtf|\xd0\xcf\x11\xe0|PK\x03\x04": "a PDF, zip or Office file. Unpack it, or save it as .txt or .csv.",
    rb"(?s).{257}ustar[\0 ]|\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ|7z\xbc|Rar!\x1a|\x1f\x8b": "an archive. Unpack it.",
    rb"\x93NUMPY": "a NumPy array. Rename it to .npy.",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
}


def _plain_records(text: TextIO, name: str) -> Iterator[Record]:
    """Pieces of at most 8,000 characters, cut at the end of a paragraph, else of a line, a sentence or a word."""
    rest = ""
    while len(rest := rest + text.read(8001 - len(rest))) > 8000 and (piece := _PIECE.match(rest)):
        yield name, piece[0]
        rest = rest[piece.end() :]
    yield name, rest


def _parquet_records(file: Any, name: str) -> Iterator[Record]:
    import pyarrow.parquet

    if isinstance(file, gzip.GzipFile):  # Parquet is read by seeking, and gzip seeks by starting over
        shutil.copyfileobj(file, file := tempfile.TemporaryFile())  # noqa: SIM115 - it is gone once dropped
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**18, pre_buffer=False)  # else it loads a row group
        batches = table.iter_batches(32, columns=columns_to_read(table.schema_arrow.names, name), use_threads=False)
        yield from _numbered(batches, name)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{name} is damaged or is not Parquet ({first_line(error)}).", "Export it again.") from None


def _arrow_records(file: Any, name: str) -> Iterator[Record]:
    import pyarrow.ipc

    if file.peek(8).startswith(b"ARROW1"):  # the file format is the stream format after these 8 bytes
        file.read(8)
    try:
        stream = pyarrow.ipc.open_stream(file)
        columns = columns_to_read(stream.schema.names, name)
        yield from _numbered((batch.select(columns) for batch in stream), name)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{name} is damaged or is not Arrow ({first_line(error)}).", "Export it again.") from None


def _numbered(batches: Iterable[Any], name: str) -> Iterator[Record]:
    number = 0
    for batch in batches:
        for index in range(batch.num_rows):
            number += 1
            yield f"{name}, row {number}", batch.slice(index, 1).to_pylist()[0]


READERS = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst"], _plain_records),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], json_records),
    **dict.fromkeys([".csv", ".tsv"], table_records),
    **dict.fromkeys([".parquet", ".pq"], _parquet_records),
}


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".gzip")).suffix


def holds_token_ids(path: Path) -> bool:
    """Whether this is an array of ids rather than rows or text."""
    if format_suffix(path) not in TOKEN_SUFFIXES:
        return False
    with path.open("rb") as file:
        start = file.read(512)
    if path.suffix.lower() not in TOKEN_SUFFIXES:
        raise InputError(f"{path} is gzipped, and token ids are read from all over a file.", "Unpack it.")
    if start.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a zip or torch.save file, not flat token ids.", "Save the ids with np.save.")
    return not start.startswith(b"version https://git-lfs")


def file_records(path: Path) -> Iterator[Record]:
    name, reader = str(path), READERS.get(format_suffix(path), _plain_records)
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(b"\x1f\x8b") else raw
            if kind := next((kind for start, kind in _OTHER_FORMATS.items() if re.match(start, file.peek(512))), None):
                raise InputError(f"{name} is {kind}")
            if reader is _parquet_records or file.peek(5).startswith(b"PAR1\x15"):
                yield from _parquet_records(file, name)
            elif file.peek(6).startswith((b"ARROW1", b"\xff\xff\xff\xff")):
                yield from _arrow_records(file, name)
            else:
                yield from TextStream(file, name).records(reader)
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise InputError(f"{name} is a damaged or incomplete gzip file.", "Download or compress it again.") from None
