"""Read the rows of a CSV or TSV file, from the first line that names a column of text."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple, TextIO

from ...errors import InputError
from .columns import KNOWN, LABELS, NoTextError, RawRow, columns_to_read, names_a_row, normalize

_HEADER_WITHIN = 200  # lines
_SEPARATORS = "\x1f,\t;|"  # the first is in no text, so in a table of one column a comma is text
_NULLS = {"NULL", "null", "\\N", "NA", "NaN", "#N/A"}  # how databases, R and spreadsheets write an empty cell
_MOST_TITLES = 3  # above a single column, where a title looks like a row
_ONE_WORD = re.compile(r"[\w-]{1,20}", re.ASCII)
_QUOTE_IT = 'Put quotes around cells that hold a separator, line break or quote, and write a quote inside as "".'
_NAME_THEM = "Start the file with a header that names a column 'text', or a pair 'prompt' and 'completion'."


class _Line(NamedTuple):
    """A line, split as if it were the header."""

    number: int
    text: str
    separator: str
    names: list[str]

    @property
    def is_padded(self) -> bool:
        return f"{self.separator} " in self.text

    @property
    def has_unknown_names(self) -> bool:
        return not set(map(normalize, self.names)) <= KNOWN | LABELS


def table_records(text: TextIO, name: str) -> Iterator[RawRow]:
    csv.field_size_limit(2**31 - 1)  # TextStream limits a row
    head = text.readlines(2**20)
    splits = (_as_header(number, line) for number, line in enumerate(head[:_HEADER_WITHIN], 1))
    lines = [line for line in splits if line.names]
    if not lines:
        return
    if lines[0].text.startswith("```"):  # its closing line would pass for a row
        raise InputError(f"{name}, line {lines[0].number}: this is a code fence.", "Remove it, and the closing one.")
    header = _find_header(lines)
    _check_names(header, f"{name}, line {header.number}")
    position = lines.index(header)
    _refuse_row_of_a_table(header, lines[:position], name)
    _refuse_headless(header, lines[position + 1 :], name)

    names = header.names
    for where, cells in _rows(chain(head[header.number :], text), header, name):
        stripped = _trimmed(cells)
        if not stripped or stripped == names:  # joined files repeat their header
            continue
        if not len(stripped) <= len(names) <= len(cells):
            cause = f"{where}: the header names {len(names)} column(s), but this row has {len(cells)} cell(s)."
            raise InputError(cause, f"{_QUOTE_IT} Remove any line that is not a row.")
        if header.separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            cause = f"{where}: a quote spans tabs and line breaks, so this may be one row or several."
            raise InputError(cause, "Save the table as CSV or JSONL.")
        yield RawRow(where, {key: "" if cell in _NULLS else cell for key, cell in zip(names, cells, strict=False)})


def _as_header(number: int, text: str) -> _Line:
    """The line under the separator that gives it a column of text, or else the most cells."""
    splits = {mark: next(csv.reader([text[:20_000]], delimiter=mark, skipinitialspace=True)) for mark in _SEPARATORS}
    separator = max(splits, key=lambda mark: (names_a_row(splits[mark]), len(splits[mark])))
    return _Line(number, text, separator, _trimmed(splits[separator]))


def _trimmed(cells: list[str]) -> list[str]:
    """The cells without their padding, up to the last that is filled."""
    stripped = [cell.strip() for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


def _find_header(lines: list[_Line]) -> _Line:
    """The first line that names a column of text. Failing that, the first with columns, for the refusal to quote."""
    for line, below in zip(lines, [*lines[1:], None], strict=True):
        is_title = len(line.names) == 1 and below and len(below.names) > 1 and names_a_row(below.names)  # "Messages"
        if names_a_row(line.names) and not is_title:
            return line
    return _first_with_columns(lines)


def _first_with_columns(lines: list[_Line]) -> _Line:
    return next((line for line in lines if len(line.names) > 1 and not line.is_padded), lines[0])


def _check_names(header: _Line, where: str) -> None:
    known = [normalize(column) for column in columns_to_read(header.names, where)]
    if twice := [column for column in known if known.count(column) > 1]:
        raise InputError(f"{where}: two columns are called '{twice[0]}'.", "Rename or remove one.")


def _refuse_row_of_a_table(header: _Line, above: list[_Line], name: str) -> None:
    """Below unknown names, a category such as "article", or a line "Question:" in a cell, may pass for the header."""
    is_in_a_cell = sum(line.text.count('"') for line in above) % 2 == 1
    tabular = [line for line in above if header.is_padded or not line.is_padded]  # "Export, March" is a title
    has_table_above = any(len(line.names) >= len(header.names) for line in tabular)
    is_far_down = len(header.names) == 1 and sum(bool(line.names) for line in above) > _MOST_TITLES
    if is_in_a_cell or is_far_down or (has_table_above and header.has_unknown_names):
        first = _first_with_columns(above)
        found = ", ".join(map(repr, first.names))
        cause = f"{name}, line {first.number}: no column is known to hold the text; found {found:.300}."
        raise NoTextError(cause, f"{_NAME_THEM} If the header is line {header.number}, remove the lines above it.")


def _refuse_headless(header: _Line, below: list[_Line], name: str) -> None:
    """Without a header, such a category may be in the first row. Then only other categories lie below it."""
    rows = [line.names for line in below if len(line.names) == len(header.names)]
    texts = [cell for row in rows for key, cell in zip(header.names, row, strict=True) if normalize(key) in KNOWN]
    if header.has_unknown_names and texts and all(map(_ONE_WORD.fullmatch, texts)):
        cause = f"{name}, line {header.number}: this looks like a row, since only single words lie below its names."
        raise NoTextError(cause, f"{_NAME_THEM} If it is the header, remove the other columns.")


def _rows(lines: Iterable[str], header: _Line, name: str) -> Iterator[tuple[str, list[str]]]:
    """The place and the cells of each row below the header."""
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.is_padded, strict=True)
    where = f"{name}, line {header.number + 1}"
    try:
        for cells in reader:
            yield where, cells
            where = f"{name}, line {header.number + reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{where}: the row's quotes are broken ({error}).", _QUOTE_IT) from None
