"""Find the header, separator and quoting of a CSV or TSV file from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ...errors import InputError
from . import columns

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # in a file of one column, commas are text
_MAX_HEADER_CHARS = 100_000
_MAX_TITLE_LINES = 5


@dataclass(frozen=True)
class Layout:
    header_line: int
    names: list[str]
    separator: str
    padded: bool
    quoted: bool = True

    def split(self, lines: Iterable[str]) -> Iterator[list[str]]:
        quote = '"' if self.quoted else None
        return csv.reader(lines, delimiter=self.separator, quotechar=quote, skipinitialspace=self.padded, strict=True)


def find_layout(lines: list[str], name: str) -> Layout | None:
    """The header is the first line that names a known column; lines above it are titles. None if all are blank."""
    readings = list(_readings(lines))
    headers = [reading for reading in readings if columns.names_a_row(reading.names)]
    if not readings:
        return None
    if not headers:
        raise _no_header(readings, name)
    layout = headers[1] if len(headers) > 1 and _is_title(headers[0], headers[1]) else headers[0]
    _refuse_repeats(layout, name)
    return _with_quoting(layout, lines[layout.header_line :])


def _readings(lines: list[str]) -> Iterator[Layout]:
    """Each line that is not blank, read as a header with the separator that suits it best."""
    separators = _SEPARATORS
    for number, line in enumerate(lines, 1):
        if declared := re.match(r'"?sep=([^\w"\n])', line, re.IGNORECASE):
            separators = declared[1]
            continue
        readings = (_as_header(line, number, separator) for separator in separators)
        best = max(readings, key=lambda reading: (columns.names_a_row(reading.names), *_width(reading)))
        if best.names:
            yield best


def _width(reading: Layout) -> tuple[int, bool]:
    return len(reading.names), reading.separator != _NO_SEPARATOR


def _is_title(first: Layout, second: Layout) -> bool:
    """A title such as 'Messages' looks like the header of one column, but the real header follows closely."""
    return len(first.names) == 1 < len(second.names) and second.header_line - first.header_line <= _MAX_TITLE_LINES


def _as_header(line: str, number: int, separator: str) -> Layout:
    cells = next(csv.reader([line[:_MAX_HEADER_CHARS]], delimiter=separator, skipinitialspace=True), [])
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    padded = f"{separator} " in line
    return Layout(number, names, separator if len(cells) > 1 else _NO_SEPARATOR, padded)


def _refuse_repeats(layout: Layout, name: str) -> None:
    for column, count in Counter(map(columns.normalise, layout.names)).items():
        if count > 1 and column in columns.KNOWN:
            cause = f"{name}, line {layout.header_line}: two columns are called '{column}'."
            raise InputError(cause, "Rename or remove one.")


def _with_quoting(layout: Layout, body: list[str]) -> Layout:
    """Spreadsheets quote the cells of a TSV file, but in one from a script a quotation mark is text."""
    rows = [line.rstrip("\n").split("\t") for line in body if line.strip()]
    if layout.separator != "\t" or any(len(cells) != len(layout.names) for cells in rows):
        return layout
    opens_quote = (cell for cells in rows for cell in cells if cell.startswith('"'))
    return replace(layout, quoted=all(re.fullmatch(r'"(?:[^"]++|"")*+"\s*', cell) for cell in opens_quote))


def _no_header(readings: list[Layout], name: str) -> InputError:
    """Quote the likeliest header: the first line with the usual number of cells."""
    [(width, _)] = Counter(len(reading.names) for reading in readings).most_common(1)
    likeliest = next(reading for reading in readings if len(reading.names) == width)
    error = columns.no_text_column(likeliest.names, f"{name}, line {likeliest.header_line}")
    return InputError(str(error), "If the file has no header line, add one.")
