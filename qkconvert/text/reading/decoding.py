"""Turn the bytes of a user's file into text, or say why they are not text."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TextIO

import chardet

from ...errors import InputError
from .columns import Record

MAX_ROW_CHARS = 64_000_000
_CHUNK_BYTES, _SAMPLE_BYTES = 2**12, 2**16
_WESTERN = "cp1252"
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_SURE, _CLEARLY_MORE = 0.15, 1.1  # chardet's confidence in another code page, and its ratio to that in Windows-1252

_CONTROL_BYTE = re.compile(rb"[\x01-\x08\x0e-\x1f]")
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_WESTERN_WORD_END = re.compile(
    r"""
    (?: (?<=[A-Z]) [Ä-Þ] | ß | [àáã-ï] )  # Windows-1252 that happens to be valid UTF-8: a word's last letter,
    [\xa0’‘”“«»…–—®™]+                    # then punctuation, as in CAFÉ” or Gruß“
    """,
    re.VERBOSE,
)
_GARBLED = re.compile(
    r"""
      (?! (.)\1\1 ) [¡-ª¬-¶¸-º¼-ÿ]{5}           # another alphabet, read as Windows-1252: Ñåãîäíÿ
    | (?: [ƒ‚]. ){3}                            # Shift-JIS: ‚±‚ñ‚É
    | [a-z]{2} (?: [³‚„‡ˆ][a-z] | [ŽŸŠ] )       # another code page: świeci³o
    """,
    re.VERBOSE,
)


def decode(file: io.BufferedIOBase, name: str, refuse_garbled: bool = True) -> Iterator[str]:
    """The text in chunks. The choice of an encoding waits for the first byte that is not plain ASCII, however late."""
    chunks = iter(lambda: file.read(_CHUNK_BYTES), b"")
    line = 1
    while (chunk := next(chunks, b"")) and chunk.isascii() and b"\0" not in chunk:
        line += chunk.count(b"\n")
        yield chunk.decode()

    sample = chunk + file.read(_SAMPLE_BYTES)
    encoding = _encoding(sample, name)
    try:
        for number, text in enumerate(codecs.iterdecode(chain([sample], chunks), encoding)):
            if encoding == _WESTERN and refuse_garbled:
                _check_western(text.encode(_WESTERN), is_first=number == 0)
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        cause = f"{name}, line {line}: the text is not Unicode or Windows-1252, or it mixes encodings."
        raise InputError(cause, "Save it as UTF-8.") from None


def _encoding(sample: bytes, name: str) -> str:
    """The sample's encoding. Almost any bytes are valid Windows-1252, so that is only for one with no UTF-8 at all."""
    probe = sample[:4].title() + sample[4:]  # chardet takes a text that starts with "BMW" for a bitmap
    detected = chardet.detect(probe, include_encodings=("ascii", _WESTERN, *_UNICODE))["encoding"]
    if detected is None:
        raise InputError(f"{name} is binary data, not text.", "Unpack or export it, as UTF-8 text.")
    is_utf8 = _is_utf8(sample)
    has_stray_zeros = is_utf8 and sample.count(0) < len(sample) / 5 and not _CONTROL_BYTE.search(sample)
    if detected.lower().startswith(("utf-16", "utf-32")) and not has_stray_zeros:
        return _utf16_order(sample) if detected.startswith("utf-16-") else detected
    if sample.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    return "utf-8" if is_utf8 or _first_utf8(sample) is not None else _WESTERN


def _utf16_order(sample: bytes) -> str:
    """The byte order that gives spaces and line breaks, or else whose high bytes vary less, as a script's do."""

    def evidence(order: str) -> tuple[int, int]:
        text = sample.decode(order, "ignore")
        high_bytes = {ord(character) >> 8 for character in text}
        return text.count(" ") + text.count("\n"), -len(high_bytes)

    return max("utf-16-le", "utf-16-be", key=evidence)


def _is_utf8(sample: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(sample, final=len(sample) < _SAMPLE_BYTES)
    except UnicodeDecodeError:
        return False
    return True


def _first_utf8(raw: bytes) -> int | None:
    """The offset of the first character that can only be UTF-8."""
    as_western = raw.decode(_WESTERN, "replace")
    for character in _UTF8_CHARACTER.finditer(raw):
        is_valid = character[0].decode(errors="ignore") != ""
        if is_valid and not _WESTERN_WORD_END.fullmatch(as_western, *character.span()):
            return character.start()
    return None


def _check_western(raw: bytes, is_first: bool) -> None:
    """Raise UnicodeDecodeError where these bytes show that they aren't Windows-1252."""
    text = raw.decode(_WESTERN)
    fault = _first_utf8(raw)
    if fault is None and (garbled := _GARBLED.search(text)):
        fault = garbled.start()
    if fault is None and is_first:
        fault = _first_foreign(raw, text)
    if fault is not None:
        raise UnicodeDecodeError(_WESTERN, raw, fault, fault + 1, "another encoding")


def _first_foreign(raw: bytes, as_western: str) -> int | None:
    """The offset of the first letter that a clearly likelier code page, such as Turkish, reads otherwise."""
    best, *others = chardet.detect_all(raw, ignore_threshold=True)
    if best["encoding"] is None or best["confidence"] < _SURE:
        return None
    for other in others:
        is_close = other["confidence"] * _CLEARLY_MORE > best["confidence"]
        if is_close and raw.decode(other["encoding"] or "ascii", "replace") == as_western:
            return None
    pairs = zip(raw.decode(best["encoding"], "replace"), as_western, strict=False)
    return next((offset for offset, (theirs, ours) in enumerate(pairs) if ours.isalpha() and theirs != ours), None)


class TextStream(io.BytesIO):
    """A file's text as UTF-8, for a reader. It stops a malformed file from being loaded whole as one row."""

    def __init__(self, file: io.BufferedIOBase, name: str) -> None:
        self._chunks = decode(file, name)
        self._where = name
        self._row_chars = 0

    def records(self, reader: Callable[[TextIO, str], Iterator[Record]]) -> Iterator[Record]:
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
