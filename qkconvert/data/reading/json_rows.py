"""Read the rows of JSON Lines, and of a JSON file of any size."""

import json
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import Any, TextIO

import ijson

from ...errors import InputError
from .chats import is_chat, is_message
from .columns import KNOWN, RawRow, names_a_row, normalize

_FEED_CHARS = 2**16


def json_line_records(text: TextIO, name: str) -> Iterator[RawRow]:
    for number, line in enumerate(text, 1):
        if line.isspace():
            continue
        where = f"{name}, line {number}"
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            remedy = "Correct it there. If rows span several lines, rename the file to .json."
            raise InputError(f"{where}: this is not valid JSON ({reason}).", remedy) from None
        if isinstance(value, list) and not is_chat(value):  # as json.dump writes all the rows
            yield from (RawRow(where, element) for element in value)
        else:
            yield RawRow(where, value)


def json_records(text: TextIO, name: str) -> Iterator[RawRow]:
    """The rows of an array, or of the arrays that an object wraps. Any other value is itself a row."""
    parser = _Parser(text, name)
    try:
        for event in parser.events:
            if event[0] == "start_map":
                yield from _object_records(parser)
            elif event[0] == "start_array":
                yield from _array_records(parser)
            else:
                yield parser.record(event)
    except (ijson.JSONError, ValueError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        remedy = "Correct it there, or save it as .jsonl with a row on each line."
        raise InputError(f"{parser.where}: this is not valid JSON ({reason}).", remedy) from None


class _Parser:
    """ijson's events, and the line that they have reached."""

    def __init__(self, text: TextIO, name: str) -> None:
        self.where = name
        self.events = ijson.basic_parse(ijson.from_iter(self._feed(text, name)), multiple_values=True)

    def _feed(self, text: TextIO, name: str) -> Iterator[bytes]:
        """No more than a line at a time, as ijson counts no lines."""
        yield b"null "  # a blank row, so that an empty file is no fault
        number = 1
        while piece := text.readline(_FEED_CHARS):
            self.where = f"{name}, line {number}"
            number += piece.count("\n")
            yield piece.encode()

    def record(self, first: tuple[str, Any]) -> RawRow:
        """The value that starts with the event `first`."""
        events = chain([first], self.events)
        # ijson's own use_float would reject ids of 64 bits.
        plain = (("", kind, float(scalar) if isinstance(scalar, Decimal) else scalar) for kind, scalar in events)
        return RawRow(self.where, next(ijson.items(plain, prefix="")))

    def array(self) -> tuple[Any, Iterator[RawRow]]:
        """The first value of the array that has just opened, and all its elements, parsed as they are asked for."""
        elements = map(self.record, iter(self.events.__next__, ("end_array", None)))
        head = list(islice(elements, 1))
        return head[0].value if head else None, chain(head, elements)


def _array_records(parser: _Parser) -> Iterator[RawRow]:
    where = parser.where
    first, elements = parser.array()
    if is_message(first):
        yield RawRow(where, [element.value for element in elements])
    else:
        yield from elements


def _object_records(parser: _Parser) -> Iterator[RawRow]:
    """The object as a row, or the rows that it wraps, as {"version": 1, "data": [...]} does."""
    where, wrapper = parser.where, None
    fields: dict[str, Any] = {}
    for _, key in iter(parser.events.__next__, ("end_map", None)):
        event = next(parser.events)
        if event[0] != "start_array" or normalize(key) in KNOWN:
            fields[key] = parser.record(event).value
            continue
        first, elements = parser.array()
        if _is_row(first):
            wrapper = key
            yield from elements
        else:
            fields[key] = [element.value for element in elements]
    if wrapper is None:
        yield RawRow(where, fields)
    elif names_a_row(fields):
        cause = f"{where}: both this object and the objects in its '{wrapper}' could be rows."
        raise InputError(cause, "Save the rows as one array, or as .jsonl with a row on each line.")


def _is_row(value: object) -> bool:
    return isinstance(value, dict) and names_a_row(value) and not is_message(value)
