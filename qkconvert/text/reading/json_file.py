"""Find the rows in JSON by its content, whatever the suffix: in lines, in an array, or in an array in an object."""

from collections.abc import Generator, Iterator
from itertools import chain
from typing import Any

from . import columns
from .chat import is_message
from .json_cursor import JsonCursor
from .limits import check_row_length
from .rows import Record
from .values import is_blank

_PREVIEW_CHARS = 1 << 20
_MAX_WRAPPERS = 8
_ROWS = object()
# An array under one of these keys holds rows even if they are bare strings. Elsewhere, strings are tags or the like.
_ROW_KEYS = {
    *("data", "dataset", "rows", "records", "items", "examples", "samples", "results", "train"),
    *("texts", "documents", "docs", "sentences", "paragraphs", "prompts", "corpus"),
}


def json_records(chunks: Iterator[str], name: str) -> Iterator[Record]:
    cursor = JsonCursor(chunks, name)
    while opener := cursor.peek():
        if opener in "#/`":  # a comment or a Markdown fence
            cursor.skip_line()
        elif opener == "[":
            yield from _array(cursor)
        elif opener == "{" and not _is_row(cursor.preview(_PREVIEW_CHARS)):
            yield from _wrapper(cursor)
        else:
            yield cursor.where, cursor.take()
        cursor.skip(",")  # lines copied out of an array keep their commas


def _is_row(value: object) -> bool:
    if not (isinstance(value, dict) and columns.names_a_row(value)):
        return False
    arrays = ((key, field) for key, field in value.items() if isinstance(field, list) and field)
    return not any(_holds_rows(columns.normalise(key), array[0], in_row=True) for key, array in arrays)


def _holds_rows(key: str, first: object, in_row: bool) -> bool:
    """Whether an array holds rows, judged by its key, its first element and whether its object looks like a row."""
    if is_message(first):
        return False
    names = list(first) if isinstance(first, dict) else []
    if key in columns.KNOWN:
        return any(columns.normalise(name) in columns.CHAT for name in names)
    if in_row:  # the arrays inside a row are mostly its sources or labels
        return key in ("data", "rows", "records") and columns.names_a_row(names)
    return key in _ROW_KEYS or columns.names_a_row(names)


def _elements(cursor: JsonCursor) -> Iterator[Record]:
    cursor.expect("[")
    for _ in cursor.members("]"):
        yield cursor.where, cursor.take()


def _first_element(cursor: JsonCursor) -> tuple[object, Iterator[Record]]:
    """The first element of the array here that is not blank, and all the elements from it on."""
    elements = _elements(cursor)
    first = next((record for record in elements if not is_blank(record[1])), None)
    return (first[1], chain([first], elements)) if first else (None, elements)


def _collect(cursor: JsonCursor, elements: Iterator[Record]) -> list[object]:
    where, start, values = cursor.where, cursor.offset, []
    for _, value in elements:
        check_row_length(cursor.offset - start, where)
        values.append(value)
    return values


def _array(cursor: JsonCursor) -> Iterator[Record]:
    """An array of messages is one chat; any other holds rows."""
    where = cursor.where
    first, elements = _first_element(cursor)
    if is_message(first):
        yield where, _collect(cursor, elements)
    else:
        yield from elements


def _wrapper(cursor: JsonCursor) -> Iterator[Record]:
    """The rows in an object's arrays. With no such array, the object is itself a row: a long one, or a faulty one."""
    where = cursor.where
    fields = yield from _unwrap(cursor, depth=0)
    if fields is not None:
        yield where, fields


def _unwrap(cursor: JsonCursor, depth: int) -> Generator[Record, None, dict[str, Any] | None]:
    """Yield the rows that the object here wraps, or return its fields if it wraps none."""
    where, start, found_rows = cursor.where, cursor.offset, False
    fields: dict[str, Any] = {}
    known: set[str] = set()
    for key in _keys(cursor):
        name = columns.normalise(key)
        value = yield from _unwrap_value(cursor, name, columns.names_a_row(known), depth)
        known |= {name} & columns.KNOWN
        if value is _ROWS:
            found_rows = True
        elif not found_rows:
            check_row_length(cursor.offset - start, where)
            fields[key] = value
    return None if found_rows else fields


def _keys(cursor: JsonCursor) -> Iterator[str]:
    cursor.expect("{")
    for _ in cursor.members("}"):
        if cursor.peek() != '"':
            raise cursor.invalid("Expecting a key in double quotes")
        key = str(cursor.take())
        cursor.expect(":")
        yield key


def _unwrap_value(cursor: JsonCursor, key: str, in_row: bool, depth: int) -> Generator[Record, None, object]:
    """Yield the rows in the value here and return _ROWS, or return the value if it holds none."""
    if cursor.peek() == "{" and key in _ROW_KEYS and depth < _MAX_WRAPPERS:
        fields = yield from _unwrap(cursor, depth + 1)
        return _ROWS if fields is None else fields
    if cursor.peek() != "[":
        return cursor.take()
    first, elements = _first_element(cursor)
    if not _holds_rows(key, first, in_row):
        return _collect(cursor, elements)
    yield from elements
    return _ROWS
