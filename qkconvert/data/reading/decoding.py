"""Turn the bytes of a user's file into text, or say why they are not text."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TextIO

import charset_normalizer

from ...errors import InputError
from .columns import RawRow

MAX_ROW_CHARS = 64_000_000
_CHUNK_BYTES, _SAMPLE_BYTES = 2**12, 2**16
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_UNMARKED = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]  # any line break or space has a zero byte in these
_MOST_MESS = 1.0  # on charset_normalizer's scale. Its own limit of 0.2 refuses ordinary Finnish
# How a sample ends if it cuts a character of UTF-8 or UTF-16 in two, which would rule that encoding out.
_CUT_CHARACTER = re.compile(rb"([\xc2-\xf4]|[\xd8-\xf4].|[\xf0-\xf4]..)\Z", re.DOTALL)


def decode(file: io.BufferedIOBase, name: str) -> Iterator[str]:
    """The text in chunks. The choice of an encoding waits for the first byte that is not plain ASCII, however late."""
    chunks = iter(lambda: file.read(_CHUNK_BYTES), b"")
    line = 1
    while (chunk := next(chunks, b"")) and chunk.isascii() and b"\0" not in chunk:
        line += chunk.count(b"\n")
        yield chunk.decode()

    sample = chunk + file.read(_SAMPLE_BYTES)
    while _CUT_CHARACTER.search(sample[-3:]) and len(sample) < 2 * _SAMPLE_BYTES and (more := file.read(4)):
        sample += more
    try:
        for text in codecs.iterdecode(chain([sample], chunks), _encoding(sample, name)):
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        raise InputError(f"{name}, line {line}: the text mixes encodings.", "Save it as UTF-8.") from None


def _encoding(sample: bytes, name: str) -> str:
    matches = charset_normalizer.from_bytes(
        sample,
        cp_isolation=_ENCODINGS + _UNMARKED if b"\0" in sample else _ENCODINGS,
        threshold=_MOST_MESS,
        preemptive_behaviour=False,
    )
    fitting = [match.encoding for match in matches]  # the best first
    if not fitting:
        cause = f"{name} is binary data, or text that is not Unicode or Windows-1252."
        raise InputError(cause, "Save it as UTF-8 if it is text, or rename it to .bin if it is flat token ids.")
    # Valid UTF-8 is never chance, but the library ranks Windows-1252 above it for as little as "H₂O".
    return "utf_8_sig" if "utf_8" in fitting and fitting[0] not in _UNMARKED else fitting[0]


class TextStream(io.BytesIO):
    """A file's text as UTF-8, for a reader. It stops a malformed file from being loaded whole as one row."""

    def __init__(self, file: io.BufferedIOBase, name: str) -> None:
        self._chunks = decode(file, name)
        self._where = name
        self._row_chars = 0

    def records(self, reader: Callable[[TextIO, str], Iterator[RawRow]]) -> Iterator[RawRow]:
        for record in reader(io.TextIOWrapper(self, "utf-8"), self._where):
            self._where, self._row_chars = record.where, 0
            yield record

    def read1(self, size: int | None = -1, /) -> bytes:
        if self._row_chars > MAX_ROW_CHARS:
            cause = f"{self._where}: the next row is longer than {MAX_ROW_CHARS:,} characters."
            raise InputError(cause, "Look for a quote that is never closed, split the row, or save it as plain text.")
        chunk = next(self._chunks, "")
        self._row_chars += len(chunk)
        return chunk.encode()
