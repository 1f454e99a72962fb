"""Cut running text into pieces that, joined again, are the text."""

from collections.abc import Iterator

from .rows import Record

PIECE_CHARS = 8000

_BREAKS = ("\n\n", "\n", ". ", "。", " ")  # best first


def text_records(chunks: Iterator[str], name: str) -> Iterator[Record]:
    text = ""
    for chunk in chunks:
        text += chunk
        while len(text) > PIECE_CHARS:
            end = _end_of_piece(text)
            yield name, text[:end]
            text = text[end:]
    yield name, text


def _end_of_piece(text: str) -> int:
    for mark in _BREAKS:
        if (start := text.rfind(mark, PIECE_CHARS // 4, PIECE_CHARS)) >= 0:
            return start + len(mark)
    return PIECE_CHARS
