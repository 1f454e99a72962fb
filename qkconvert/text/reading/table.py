"""Read the rows of a CSV or TSV file."""

import csv
from collections.abc import Iterator
from itertools import chain, islice

from ...errors import InputError
from . import columns
from .limits import MAX_ROW_CHARS, check_row_length
from .rows import Record
from .table_layout import Layout, find_layout

_SAMPLE_LINES = 200
_SAMPLE_CHARS = 1 << 20
_NULLS = {"NULL", "null", "\\N", "NA", "NaN", "#N/A"}  # how databases, R and spreadsheets write an empty cell
_MARKDOWN_FENCE = "```"
_QUOTE_IT = 'Put quotes around cells that hold a separator, line break or quote, and write a quote inside as "".'


def table_records(chunks: Iterator[str], name: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = _lines(chunks, name)
    sample = _sample(lines)
    layout = find_layout(sample, name)
    if layout is None:
        if any(line.strip() for line in lines):
            raise InputError(f"{name} has no header in its first {_SAMPLE_LINES} lines.", "Remove the blank lines.")
        return
    for where, cells in _split(chain(sample[layout.header_line :], lines), layout, name):
        stripped = [cell.strip() for cell in cells]
        if any(stripped) and stripped != [_MARKDOWN_FENCE] and not _repeats_header(stripped, layout):
            _check_width(stripped, layout, where)
            values = ("" if cell in _NULLS else cell for cell in (stripped if layout.padded else cells))
            yield where, dict.fromkeys(layout.names, "") | dict(zip(layout.names, values, strict=False))


def _lines(chunks: Iterator[str], name: str) -> Iterator[str]:
    pending: list[str] = []
    number, length = 1, 0
    for chunk in chunks:
        *ended, rest = chunk.split("\n")
        for end in ended:
            yield "".join([*pending, end, "\n"])
            pending, number, length = [], number + 1, 0
        pending.append(rest)
        length += len(rest)
        check_row_length(length, f"{name}, line {number}")
    yield "".join(pending).removesuffix("\x1a")  # DOS's end-of-file mark


def _sample(lines: Iterator[str]) -> list[str]:
    sample, length = [], 0
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line)
        if (length := length + len(line)) > _SAMPLE_CHARS:
            break
    return sample


def _split(lines: Iterator[str], layout: Layout, name: str) -> Iterator[tuple[str, list[str]]]:
    """Each row's cells, with the line on which the row begins."""
    where, length = "", 0

    def tracked_lines() -> Iterator[str]:
        nonlocal where, length
        for number, line in enumerate(lines, layout.header_line + 1):
            if not length:
                where = f"{name}, line {number}"
            length += len(line)
            check_row_length(length, where)
            yield line

    try:
        for cells in layout.split(tracked_lines()):
            yield where, cells
            length = 0
    except csv.Error:
        raise InputError(f"{where}: a quote is never closed, or text follows the closing one.", _QUOTE_IT) from None


def _repeats_header(cells: list[str], layout: Layout) -> bool:
    """Files that were joined keep their headers, and the byte-order marks before them."""
    return [cells[0].lstrip("\ufeff"), *cells[1 : len(layout.names)]] == layout.names


def _check_width(cells: list[str], layout: Layout, where: str) -> None:
    """Cells that no column takes, or text columns with no cell, mean that the row was split in the wrong places."""
    width = len(layout.names)
    if any(cells[width:]) or any(columns.normalise(name) in columns.KNOWN for name in layout.names[len(cells) :]):
        cause = f"{where}: the header names {width} column(s), but this row has {len(cells)} cell(s)."
        raise InputError(cause, _QUOTE_IT + " Remove any line that is not a row.")
