"""Turn the bytes of a user's file into text, or say why they are not text."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TextIO

import chardet

from ...errors import InputError
from .rows import Record

MAX_ROW_CHARS = 64_000_000
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Almost any bytes are valid Windows-1252. Read so, these are UTF-8, another alphabet, Shift-JIS and another code page.
_GARBLED = re.compile(r"Ã[¡-¿]|â€[“”˜™œ¦]|(?!(.)\1\1)[¡-ª¬-¶¸-º¼-ÿ]{5}|(?:[ƒ‚].){3}|[a-z]{2}(?:[³‚„‡ˆ][a-z]|[ŽŸŠ])")


def decode(file: io.BufferedIOBase, name: str, refuse_garbled: bool = True) -> Iterator[str]:
    """The text in chunks. The choice of an encoding waits for the first byte that is not plain ASCII, however late."""
    chunks, line = iter(lambda: file.read(4096), b""), 1
    while (chunk := next(chunks, b"")) and chunk.isascii() and b"\0" not in chunk:
        line += chunk.count(b"\n")
        yield chunk.decode()
    chunk += file.read(2**16)
    sample = chunk[:4].title() + chunk[4:]  # chardet takes a text that starts with "BMW" for a bitmap
    if not (encoding := chardet.detect(sample, include_encodings=("ascii", "cp1252", *_UNICODE))["encoding"]):
        raise InputError(f"{name} is binary data, not text.", "Unpack or export it, as UTF-8 text.")
    try:
        for text in codecs.iterdecode(chain([chunk], chunks), encoding.replace("ascii", "utf-8")):
            if refuse_garbled and encoding == "Windows-1252" and (garbled := _GARBLED.search(text)):
                raise UnicodeDecodeError(encoding, text.encode(encoding), *garbled.span(), "garbled")
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        cause = f"{name}, line {line}: the text is not Unicode or Windows-1252, or it mixes encodings."
        raise InputError(cause, "Save it as UTF-8.") from None


class TextStream(io.BytesIO):
    """Hands a file's text to a reader, and stops a malformed file from being loaded whole as one row."""

    def __init__(self, file: io.BufferedIOBase, name: str) -> None:
        self._chunks, self._where, self._row_chars = decode(file, name), name, 0

    def records(self, reader: Callable[[TextIO, str], Iterator[Record]]) -> Iterator[Record]:
        for record in reader(io.TextIOWrapper(self, "utf-8"), self._where):
            self._where, self._row_chars = record[0], 0
            yield record

    def read1(self, size: int | None = -1, /) -> bytes:
        if self._row_chars > MAX_ROW_CHARS:
            cause = f"{self._where}: the next row is longer than {MAX_ROW_CHARS:,} characters."
            raise InputError(cause, "Look for a quote that is never closed, split the row, or save it as plain text.")
        self._row_chars += len(chunk := next(self._chunks, ""))
        return chunk.encode()
