"""Open one file, unpack it, and hand it to the reader of its format."""

import gzip
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from io import BufferedIOBase, BufferedReader
from pathlib import Path

from ...errors import InputError, first_line
from .encoding import decode_stream
from .json_file import json_records
from .parquet import parquet_records
from .plain import text_records
from .rows import Record, Row, to_rows
from .table import table_records

_TEXT_READERS: dict[str, Callable[[Iterator[str], str], Iterator[Record]]] = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst"], text_records),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], json_records),
    **dict.fromkeys([".csv", ".tsv"], table_records),
}
_PARQUET_SUFFIXES = (".parquet", ".pq")
DATA_SUFFIXES = (*_TEXT_READERS, *_PARQUET_SUFFIXES)

_EXPORT = "Save its text as .txt or .csv."
_UNPACK = "Unpack it and give the file or folder inside."
_OTHER_FORMATS = (  # how the file begins, what it is, what to do
    (rb"%PDF-", "a PDF", _EXPORT),
    (rb"\{\\rtf", "an RTF document", _EXPORT),
    (rb"\xd0\xcf\x11\xe0", "an Excel or Word file", _EXPORT),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive or an Office file", "Unpack it, or save its text as .txt or .csv."),
    (rb"(?s).{257}ustar[\0 ]", "a tar archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a", "compressed, but not with gzip", _UNPACK),
    (rb"\x1f\x8b", "gzipped twice", _UNPACK),
    (rb"ARROW1|\xff\xff\xff\xff", "an Arrow file", "Export it with Dataset.to_parquet()."),
    (rb"version https://git-lfs", "a Git LFS pointer, not the data", "Run `git lfs pull` in its repository."),
)


def format_suffix(path: Path) -> str:
    """The suffix that tells the format: '.csv' for 'Chats.CSV.gz'."""
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".gzip")).suffix


def unreadable(path: Path, error: OSError) -> InputError:
    reason = error.strerror or first_line(error)
    return InputError(f"Can't read {path}: {reason}.", "Check the path and its permissions.")


def read_file(path: Path) -> Generator[Row, None, None]:
    try:
        with ExitStack() as stack:
            stream: BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
            yield from to_rows(_records(stream, stream.peek(512), path))
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        cause = f"{path} is a damaged or incomplete gzip file ({first_line(error)})."
        raise InputError(cause, "Download or compress it again.") from None
    except OSError as error:
        raise unreadable(path, error) from None


def _records(stream: BufferedIOBase, head: bytes, path: Path) -> Iterator[Record]:
    for signature, kind, remedy in _OTHER_FORMATS:
        if re.match(signature, head):
            raise InputError(f"{path} is {kind}.", remedy)
    name, suffix = str(path), format_suffix(path)
    if suffix in _PARQUET_SUFFIXES or head.startswith(b"PAR1\x15"):
        return parquet_records(stream, name)
    return _TEXT_READERS.get(suffix, text_records)(decode_stream(stream, name), name)
