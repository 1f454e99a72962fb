"""Read the rows of a CSV or TSV file."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, tee
from typing import TextIO

from ...errors import InputError
from .rows import KNOWN, Record, columns_to_read, names_a_row, normalize

_NULLS = {"NULL", "null", "\\N", "NA", "NaN", "#N/A"}  # how databases, R and spreadsheets write an empty cell
_STRAY_QUOTE = re.compile(r'(?m)(?:^|\t)"(?!(?:[^"\t\n]|""|\n\t+)*+" *(?:\t|$))')  # indented code is in its cell
_QUOTE_IT = 'Put quotes around cells that hold a separator, line break or quote, and write a quote inside as "".'


def table_records(text: TextIO, name: str) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)  # TextStream limits a row
    if not (head := text.readlines(2**20)):
        return
    start, names, separator = _find_header(head[:200])
    known = list(map(normalize, columns_to_read(names, f"{name}, line {start}")))
    if twice := [column for column in known if known.count(column) > 1]:
        raise InputError(f"{name}, line {start}: two columns are called '{twice[0]}'.", "Rename or remove one.")
    padded = f"{separator} " in head[start - 1]
    for number, cells in islice(_split(head[start - 1 :], text, separator, padded), 1, None):
        where = f"{name}, line {start + number}"
        if cells is None:
            raise InputError(f"{where}: a quote is never closed, or text follows the closing one.", _QUOTE_IT)
        bare = [cell.strip().strip("\ufeff\x1a") for cell in cells]
        if not any(bare) or bare == ["```"] or bare[: len(names)] == names:  # joined files repeat their header
            continue
        if any(bare[len(names) :]) or KNOWN.intersection(map(normalize, names[len(cells) :])):
            cause = f"{where}: the header names {len(names)} column(s), but this row has {len(cells)} cell(s)."
            raise InputError(cause, _QUOTE_IT + " Remove any line that is not a row.")
        values = ("" if cell in _NULLS else cell for cell in (bare if padded else cells))
        yield where, dict.fromkeys(names, "") | dict(zip(names, values, strict=False))


def _find_header(lines: list[str]) -> tuple[int, list[str], str]:
    """The number, names and separator of the first line that names a known column. Lines above it are titles."""
    declared, readings = re.search(r'(?im)^"?sep=([^\w"\n])', "".join(lines[:2])), []
    for number, line in enumerate(lines, 1):
        marks = declared[1] if declared else "\x1f,\t;|"  # the first is no separator: in one column, commas are text
        splits = ((next(csv.reader([line[:20_000]], delimiter=mark, skipinitialspace=True)), mark) for mark in marks)
        cells, mark = max(splits, key=lambda split: (names_a_row(split[0]), len(split[0])))
        while cells and not cells[-1].strip():
            cells.pop()
        readings.append((number, [cell.strip() for cell in cells], mark))
    headers = [reading for reading in readings if names_a_row(reading[1])] or [max(readings, key=lambda r: len(r[1]))]
    # A title such as "Messages" looks like the header of one column, but the real header follows closely.
    return next((header for header in headers[:2] if len(header[1]) > 1 and header[0] <= headers[0][0] + 5), headers[0])


def _split(head: list[str], text: TextIO, separator: str, padded: bool) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's cells, or None if its quotes are broken, with the number of lines before it."""
    tabs = head[0].count("\t") if separator == "\t" else 0
    quote = None if _is_unquoted_tsv(head, tabs) else '"'
    tabs = 0 if quote and _STRAY_QUOTE.search("".join(head[:200])) else tabs  # a cell of several lines: the file quotes
    lines, copies = tee(chain(head, text))
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=padded, strict=True)
    for first in copies:
        number, cells = reader.line_num, None
        with suppress(csv.Error):
            cells = next(reader)
        taken = [first, *islice(copies, reader.line_num - number - 1)]
        if _is_unquoted_tsv(taken, tabs):
            yield from enumerate((line.rstrip("\n").split("\t") for line in taken), number)
        else:
            yield number, cells


def _is_unquoted_tsv(lines: list[str], tabs: int) -> bool:
    """Spreadsheets quote cells, but from a script each line is a whole row and a quotation mark is text."""
    whole_rows = tabs > 0 and all(line.count("\t") == tabs for line in lines if line.strip())
    return whole_rows and bool(_STRAY_QUOTE.search("".join(lines)))
