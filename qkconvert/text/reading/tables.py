"""Read the rows of a CSV or TSV file."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, tee
from typing import NamedTuple, TextIO

from ...errors import InputError
from .columns import KNOWN, LABELS, NoTextError, Record, columns_to_read, names_a_row, normalize

_HEADER_WITHIN = 200  # lines
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # in a table of one column, commas are text
_NULLS = {"NULL", "null", "\\N", "NA", "NaN", "#N/A"}  # how databases, R and spreadsheets write an empty cell
_DECLARED_SEPARATOR = re.compile(r'(?im)^"?sep=([^\w"\n])')
_PUNCTUATION = re.compile("[,;|] ")
_CATEGORY = re.compile(r"[\w-]{0,20}", re.ASCII)
_NUMBER = re.compile(r"-?\d[\d.,:/ -]*")
_STRAY_QUOTE = re.compile(
    r"""
    (?: ^ | \t ) "                            # a quote opens a cell, as in: "No," he said
    (?! (?: [^"\t\n] | "" | \n\t+ )*+         # and no closing one ends it. Indented code is in its cell
        " [ ]* (?: \t | $ ) )
    """,
    re.VERBOSE | re.MULTILINE,
)
_QUOTE_IT = 'Put quotes around cells that hold a separator, line break or quote, and write a quote inside as "".'
_NAME_THEM = "Start the file with a header that names a column 'text', or a pair 'prompt' and 'completion'."


class _Line(NamedTuple):
    number: int  # from 1
    cells: list[str]
    separator: str
    width: int  # filled cells, where a separator before a space is only punctuation


def table_records(text: TextIO, name: str) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)  # TextStream limits a row
    head = text.readlines(2**20)
    if not head:
        return
    start, names, separator, _ = _find_header(head[:_HEADER_WITHIN], name)
    known = columns_to_read(names, f"{name}, line {start}")
    normalized = list(map(normalize, known))
    if twice := [column for column in normalized if normalized.count(column) > 1]:
        raise InputError(f"{name}, line {start}: two columns are called '{twice[0]}'.", "Rename or remove one.")

    is_padded = f"{separator} " in head[start - 1]
    for offset, cells in islice(_split(head[start - 1 :], text, separator, is_padded), 1, None):
        where = f"{name}, line {start + offset}"
        if cells is None:
            raise InputError(f"{where}: a quote is never closed, or text follows the closing one.", _QUOTE_IT)
        bare = [cell.strip().strip("\ufeff\x1a") for cell in cells]
        if not any(bare) or bare == ["```"] or bare[: len(names)] == names:  # joined files repeat their header
            continue
        if any(bare[len(names) :]) or KNOWN.intersection(map(normalize, names[len(cells) :])):
            cause = f"{where}: the header names {len(names)} column(s), but this row has {len(cells)} cell(s)."
            raise InputError(cause, f"{_QUOTE_IT} Remove any line that is not a row.")
        values = ("" if cell in _NULLS else cell for cell in (bare if is_padded else cells))
        yield Record(where, dict.fromkeys(names, "") | dict(zip(names, values, strict=False)))


def _find_header(texts: list[str], name: str) -> _Line:
    """The table's first line. Only titles may lie above it, so a row that holds a column's name is never taken."""
    declared = _DECLARED_SEPARATOR.search("".join(texts[:2]))
    separators = declared[1] if declared else _NO_SEPARATOR + _SEPARATORS
    lines = [_read_line(number, text, separators) for number, text in enumerate(texts, 1)]
    named = [line for line in lines if names_a_row(line.cells)]
    if not named:
        return max(lines, key=lambda line: (line.width, len(line.cells)))

    header = named[0]
    if len(header.cells) == 1:  # it may be a title, such as "Messages", above a wider table
        for line in named[1:2]:
            if all(below.width > 1 for below in lines[line.number - 1 : line.number + 1]):
                header = line
    above = lines[: header.number - 1]
    is_in_a_cell = "".join(texts[: header.number - 1]).count('"') % 2 == 1
    if is_in_a_cell or not _are_titles(above, header):
        first = max(above, key=lambda line: line.width)
        cause = (
            f"{name}, line {first.number}: no column is known to hold the text; found {str(first.cells)[1:-1]:.300}."
        )
        raise NoTextError(cause, f"{_NAME_THEM} If the header is line {header.number}, remove the lines above it.")
    if _is_a_row(header, lines[header.number :]):
        raise NoTextError(f"{name}, line {header.number}: this looks like a row, not a header.", _NAME_THEM)
    return header


def _read_line(number: int, text: str, separators: str) -> _Line:
    """The line under the separator that gives it known names, or else the most cells."""
    is_markup = _DECLARED_SEPARATOR.match(text) or text.startswith("```")
    if is_markup or not text.strip(f'{separators}" \n'):
        return _Line(number, [], _NO_SEPARATOR, 0)
    splits = {separator: _cells(text, separator) for separator in separators}
    best = max(splits, key=lambda separator: (names_a_row(splits[separator]), len(splits[separator])))
    cells = splits[best]
    while cells and not cells[-1]:
        cells.pop()
    prose = _PUNCTUATION.sub(" ", text)
    width = max(_filled(_cells(prose, separator)) for separator in separators)
    return _Line(number, cells, best, width)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _cells(line: str, separator: str) -> list[str]:
    reader = csv.reader([line[:20_000]], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def _are_titles(above: list[_Line], header: _Line) -> bool:
    """Whether these lines can't be the start of a table in which `header` is a row."""
    titles = [line for line in above if line.cells]
    if not titles:
        return True
    if not above[-1].cells and set(map(normalize, header.cells)) <= KNOWN | LABELS:
        return True
    if len(header.cells) == 1:
        return all(line.width == 1 for line in titles) and " " in "".join(titles[0].cells)
    is_padded = header.width < _filled(header.cells)
    widest = max(len(line.cells) if is_padded else line.width for line in titles)
    return widest < max(_filled(header.cells), 2)


def _is_a_row(header: _Line, below: list[_Line]) -> bool:
    """Whether this is the first row of a file without a header, with a category such as "article" among its cells."""
    if _NUMBER.fullmatch(header.cells[0]):
        return True
    named = [index for index, cell in enumerate(header.cells) if cell and normalize(cell) in KNOWN | LABELS]
    if len(named) > 1 or not any(" " in cell for cell in header.cells):
        return False
    column = [line.cells[named[0]] for line in below if len(line.cells) == len(header.cells)]
    return bool(column) and all(map(_CATEGORY.fullmatch, column))


def _split(head: list[str], text: TextIO, separator: str, is_padded: bool) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's cells, or None if its quotes are broken, with the number of lines before it."""
    tabs = head[0].count("\t") if separator == "\t" else 0
    quote = None if _is_unquoted_tsv(head, tabs) else '"'
    if quote and _STRAY_QUOTE.search("".join(head[:_HEADER_WITHIN])):  # a cell of several lines, so the file quotes
        tabs = 0
    lines, copies = tee(chain(head, text))
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=is_padded, strict=True)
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
    """Whether each line is a whole row, in which a quotation mark is text. A script writes TSV so."""
    whole_rows = tabs > 0 and all(line.count("\t") == tabs for line in lines if line.strip())
    return whole_rows and bool(_STRAY_QUOTE.search("".join(lines)))
