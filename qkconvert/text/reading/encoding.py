"""Turn the bytes of a user's file into text, or say why they are not text."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain

from ...errors import InputError

CHUNK_BYTES = 1 << 16

_BYTE_ORDER_MARKS = {  # UTF-32 first: its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_PRINTABLE_ASCII = re.compile(r"[ -~\t\r\n]")
_NON_ASCII = re.compile(r"[^\x00-\x7f]")
_UTF8_ACCENT_OR_QUOTE = re.compile(rb"\xc3[\xa0-\xbf]|\xe2\x80[\x90-\xa6]")
# What other encodings look like when read as Windows-1252, and Western text does not.
_GARBLED = re.compile(
    r"""
      [^\x00-\x7f\xa0“”‘’«»…–—•·]{4,}             # whole words: Cyrillic, Greek, Chinese, Korean
    | (?:[ƒ‚¤¥].){2,}                             # lead bytes of Shift-JIS and Big5
    | (?<=[a-z])[¹³¼¾±¶¿£¥ƒ‚„†‡ˆ‰](?=[a-z])       # a symbol inside a word: Polish, DOS
    | (?<=[a-z]{2})[ŠŽŸŒÀ-ÖØ-Þ]                   # a capital inside a word: Mac Roman
    """,
    re.VERBOSE,
)


class _NotTextError(Exception):
    """The decoder can go no further than `readable`, the sound part of its current chunk."""

    def __init__(self, cause: str, readable: str = "") -> None:
        super().__init__(cause)
        self.readable = readable


def decode(raw: bytes, name: str) -> str:
    """The text of a small file, with every line ending as \\n."""
    return "".join(decode_stream(io.BytesIO(raw), name))


def decode_stream(stream: io.BufferedIOBase, name: str) -> Iterator[str]:
    """The text of a file of any size, in chunks, with every line ending as \\n."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    try:
        for decoded in _decode_chunks(iter(partial(stream.read, CHUNK_BYTES), b"")):
            if text := newlines.decode(decoded):
                line += text.count("\n")
                yield text
    except _NotTextError as error:
        line += newlines.decode(error.readable, final=True).count("\n")
        raise InputError(f"{name}, line {line}: {error}.", "Save it as UTF-8 text.") from None
    if held_back := newlines.decode("", final=True):
        yield held_back


def _decode_chunks(chunks: Iterator[bytes]) -> Iterator[str]:
    head = next(chunks, b"")
    declared = next((codec for mark, codec in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
    codec = declared or _unmarked_wide_codec(head)
    if not codec and _is_binary(head.decode("latin-1")):
        raise _NotTextError("this is binary data, not text")
    chunks = chain([head], chunks)
    for text in _decode_as(codec, chunks) if codec else _decode_narrow(chunks):
        if len(_CONTROL.findall(text)) > CHUNK_BYTES // 50:  # not a share: the last chunk may be a few characters
            raise _NotTextError("this is binary data, not text", _CONTROL.split(text, maxsplit=1)[0])
        yield text


def _is_binary(text: str) -> bool:
    """Scraped text has a stray control character here and there; random bytes have one in ten."""
    return len(_CONTROL.findall(text)) > max(1, len(text) // 50)


def _unmarked_wide_codec(head: bytes) -> str | None:
    """UTF-16 and UTF-32 give themselves away by the zero bytes that pad spaces, line ends and other ASCII."""
    if b"\0" not in head:
        return None
    scores = {codec: _ascii_score(head, codec) for codec in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")}
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] else None


def _ascii_score(head: bytes, codec: str) -> int:
    """How many ASCII characters `codec` finds, or 0 if it cannot be the right one."""
    try:
        text = codecs.getincrementaldecoder(codec)().decode(head)
    except UnicodeDecodeError:
        return 0
    found = len(_PRINTABLE_ASCII.findall(text))
    swallowed_spaces = head.count(b" ") - text.count(" ")  # many, in narrow text with a stray zero byte
    plausible = found > max(1, len(text) // 1000) and swallowed_spaces <= max(found, len(head) // 20)
    return found if plausible and not _is_binary(text) else 0


def _decode_narrow(chunks: Iterator[bytes]) -> Iterator[str]:
    """UTF-8 and Windows-1252 agree on ASCII, so the choice waits for the first other byte, however late."""
    for chunk in chunks:
        if chunk.isascii():
            yield chunk.decode("ascii")
            continue
        sample = chunk + next(chunks, b"")
        rest = chain([sample], chunks)
        yield from _decode_as("utf-8", rest) if _is_mostly_utf8(sample) else map(_decode_windows_1252, rest)


def _is_mostly_utf8(sample: bytes) -> bool:
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(sample)  # the sample may end inside a character
    invalid = text.count("\ufffd") - sample.count("\ufffd".encode())
    return len(_NON_ASCII.findall(text)) - invalid > invalid


def _decode_as(codec: str, chunks: Iterator[bytes]) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(codec)()
    try:
        yield from map(decoder.decode, chunks)
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        cause = f"the text stops being valid {error.encoding.upper()}: it is damaged or mixes encodings"
        raise _NotTextError(cause, error.object[: error.start].decode(error.encoding, "replace")) from None


def _decode_windows_1252(chunk: bytes) -> str:
    text = chunk.decode("cp1252", "replace")
    garbled = [match for match in _GARBLED.finditer(text) if len(match[0]) == 1 or len(set(match[0])) > 1]
    if sum(len(match[0]) for match in garbled) > len(_NON_ASCII.findall(text)) / 5:
        raise _NotTextError("the encoding is neither Unicode nor Windows-1252", text[: garbled[0].start()])
    if "\ufffd" in text:
        raise _NotTextError("the encoding is neither Unicode nor Windows-1252", text.partition("\ufffd")[0])
    if utf8 := _UTF8_ACCENT_OR_QUOTE.search(chunk):
        raise _NotTextError("the text mixes UTF-8 with another encoding", text[: utf8.start()])
    return text
