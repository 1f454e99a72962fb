"""Find the rows in JSON by its content, whatever the suffix: in lines, in an array, or in an array in an object."""

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain
from typing import Any, TextIO

import ijson

from ...errors import InputError
from .rows import CHAT, KNOWN, Record, is_blank, is_message, names_a_row, normalize

_LOOKAHEAD_BYTES = 2**20
_ROWS = object()  # stands for an array that holds rows whatever lies beside it
# An array under one of these keys holds rows even if they are bare strings. Elsewhere, strings are tags or the like.
_ROW_KEYS = {"data", "dataset", "rows", "records", "items", "examples", "samples", "results", "train"}
_ROW_KEYS |= {"texts", "documents", "docs", "sentences", "paragraphs", "prompts", "corpus"}
_STRING = r'"(?:[^"\\\n]++|\\.?)*+'
_UP_TO_LAST_STRING = re.compile(rf'(?:[^"]*+{_STRING}["\n])*+')
# What Python and people write between the strings, but ijson rejects: NaN, comments, fences and a last comma.
_LAX = rf'({_STRING}")|(?P<unclosed>{_STRING})|(?P<null>NaN|-?Infinity)|(#|//|```).*|,(?=\s*[]}}])|[\ufeff\x1a]'
_HALF_EMOJI = r"(?i)(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f].."  # ijson misreads its escape


def json_records(text: TextIO, name: str) -> Iterator[Record]:
    parser = _Parser(text, name)
    try:
        for event, scalar in parser.events:
            where = parser.where
            if event == "start_array":
                first, elements = parser.array()
                yield from [(where, [value for _, value in elements])] if is_message(first) else elements
            else:
                yield from _object_records(parser) if event == "start_map" else [(where, scalar)]
    except (ijson.JSONError, ValueError) as error:
        cause = f"{parser.where}: this is not valid JSON ({str(error).splitlines()[0].rstrip('.')})."
        raise InputError(cause, "Correct it there; if the file is plain text, rename it to .txt.") from None


class _Parser:
    def __init__(self, text: TextIO, name: str) -> None:
        self.where, self.offset = name, 0
        lines = chain([b"null "], self._lines(text, name))  # a blank row, so that an empty file is no fault
        self.events = ijson.basic_parse(ijson.from_iter(lines), multiple_values=True)  # use_float rejects long ids

    def _lines(self, text: TextIO, name: str) -> Iterator[bytes]:
        """ijson is fed a line at a time, as it gives no line numbers."""
        number, rest = 1, ""
        while (block := text.read(max(2**16, len(rest)))) or rest:
            rest += block
            end = whole.end() if block and (whole := _UP_TO_LAST_STRING.match(rest)) else len(rest)
            strict, rest = re.sub(_LAX, lambda match: match[1] or match.lastgroup or "", rest[:end]), rest[end:]
            for line in re.sub(_HALF_EMOJI, lambda match: match[1] or "\ufffd", strict).encode().splitlines(True):
                self.where, self.offset = f"{name}, line {number}", self.offset + len(line)
                number += line.endswith(b"\n")
                yield line

    def value(self, first: tuple[str, Any]) -> Any:
        events = (("", kind, float(v) if isinstance(v, Decimal) else v) for kind, v in chain([first], self.events))
        return next(ijson.items(events, prefix=""))

    def array(self) -> tuple[Any, Iterator[Record]]:
        """The first element of the array just opened that is not blank, and all the elements from it on."""
        elements = ((self.where, self.value(event)) for event in iter(self.events.__next__, ("end_array", None)))
        first = next((record for record in elements if not is_blank(record[1])), None)
        return (first[1], chain([first], elements)) if first else (None, elements)


def _object_records(parser: _Parser) -> Iterator[Record]:
    """An object is a row or wraps rows. The fields that make it a row may follow an array, such as its sources."""
    where, start, held, fields = parser.where, parser.offset, [], dict[str, Any]()
    for record in (wrapped := _wrapped_records(parser, fields)):
        held.append(record)
        if parser.offset - start > _LOOKAHEAD_BYTES and not _is_row(fields):
            break
    yield from chain(held, wrapped) if held and not _is_row(fields) else [(where, fields)]


def _is_row(fields: dict[str, Any]) -> bool:
    return _ROWS not in fields.values() and names_a_row(KNOWN.intersection(map(normalize, fields)))


def _wrapped_records(parser: _Parser, fields: dict[str, Any]) -> Iterator[Record]:
    """The elements of the object's arrays that may be rows. Its other values go into `fields`."""
    for _, key in iter(parser.events.__next__, ("end_map", None)):
        name, event = normalize(key), next(parser.events)
        if event[0] == "start_map" and name in _ROW_KEYS:
            fields[key] = {}
            yield from _wrapped_records(parser, fields[key])
        elif event[0] != "start_array":
            fields[key] = parser.value(event)
        else:
            first, elements = parser.array()
            of_rows = isinstance(first, dict) and names_a_row(first) and (name in CHAT or name not in KNOWN)
            fields[key] = _ROWS if of_rows and name in ("data", "rows", "records", *CHAT) else [first]
            if is_message(first) or not (of_rows or name in _ROW_KEYS):
                fields[key] = [value for _, value in elements]
            yield from elements
