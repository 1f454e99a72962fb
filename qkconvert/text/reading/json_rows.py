"""Find the rows in JSON by its content, whatever the suffix: in lines, in an array, or in an array in an object."""

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain
from typing import Any, NamedTuple, TextIO

import ijson

from ...errors import InputError
from .chats import is_message
from .columns import CHAT, KNOWN, Record, is_blank, names_a_row, normalize

_LOOKAHEAD_BYTES = 2**20
_ROWS = object()  # stands for an array that holds rows whatever lies beside it
_SURE_KEYS = {"data", "rows", "records", *CHAT}
# An array under one of these keys holds rows even if they are bare strings. Elsewhere, strings are tags or the like.
_ROW_KEYS = {"data", "dataset", "rows", "records", "items", "examples", "samples", "results", "train"}
_ROW_KEYS |= {"texts", "documents", "docs", "sentences", "paragraphs", "corpus"}
_ANSWER_KEYS = {"completions", "responses", "answers", "outputs"}

_STRING = r'"(?:[^"\\\n]++|\\.?)*+'  # up to its closing quote, or to the end of its line
_UP_TO_LAST_STRING = re.compile(rf'(?:[^"]*+{_STRING}["\n])*+')
_LAX = re.compile(  # what Python and people write but ijson rejects. A named group is replaced by its name
    rf"""
      ({_STRING}")                  # a string stays as it is
    | (?P<unclosed>{_STRING})
    | (?P<null>NaN|-?Infinity)
    | (?:\#|//|```).*               # a comment or a code fence
    | ,(?=\s*[]}}])                 # a last comma: [1, 2,]
    | [\ufeff\x1a]                  # left where files were joined
    """,
    re.VERBOSE,
)
_HALF_EMOJI = re.compile(
    r"""
      ( \\\\ | \\ud[89ab]..\\ud[c-f].. )    # an escaped backslash or a whole pair stays
    | \\ud[89a-f]..                         # ijson misreads a lone \ud83d
    """,
    re.VERBOSE | re.IGNORECASE,
)


def json_records(text: TextIO, name: str) -> Iterator[Record]:
    parser = _Parser(text, name)
    try:
        for event, scalar in parser.events:
            where = parser.where
            if event == "start_map":
                yield from _object_records(parser)
            elif event != "start_array":
                yield Record(where, scalar)
            elif is_message((array := parser.array()).first):
                yield Record(where, array.values())
            else:
                yield from array.elements
    except (ijson.JSONError, ValueError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        cause = f"{parser.where}: this is not valid JSON ({reason})."
        raise InputError(cause, "Correct it there; if the file is plain text, rename it to .txt.") from None


class _Array(NamedTuple):
    first: Any  # the first element that is not blank
    elements: Iterator[Record]

    def values(self) -> list[Any]:
        return [record.value for record in self.elements]


class _Parser:
    def __init__(self, text: TextIO, name: str) -> None:
        self.where, self.offset = name, 0
        lines = chain([b"null "], self._lines(text, name))  # a blank row, so that an empty file is no fault
        self.events = ijson.basic_parse(ijson.from_iter(lines), multiple_values=True)  # use_float rejects long ids

    def _lines(self, text: TextIO, name: str) -> Iterator[bytes]:
        """Strict JSON, a line at a time, as ijson gives no line numbers."""
        number, rest = 1, ""
        while (block := text.read(max(2**16, len(rest)))) or rest:
            rest += block
            whole = _UP_TO_LAST_STRING.match(rest)
            end = whole.end() if block and whole else len(rest)
            strict = _LAX.sub(lambda match: match[1] or match.lastgroup or "", rest[:end])
            strict = _HALF_EMOJI.sub(lambda match: match[1] or "\ufffd", strict)
            rest = rest[end:]
            for line in strict.encode().splitlines(keepends=True):
                self.where = f"{name}, line {number}"
                self.offset += len(line)
                if line.endswith(b"\n"):
                    number += 1
                yield line

    def value(self, first: tuple[str, Any]) -> Any:
        """The value that starts with the event `first`."""
        events = chain([first], self.events)
        plain = (("", kind, float(scalar) if isinstance(scalar, Decimal) else scalar) for kind, scalar in events)
        return next(ijson.items(plain, prefix=""))

    def array(self) -> _Array:
        """The array that has just opened, whose elements are parsed as they are asked for."""
        starts = iter(self.events.__next__, ("end_array", None))
        elements = (Record(self.where, self.value(event)) for event in starts)
        seen = []
        for record in elements:
            seen.append(record)
            if not is_blank(record.value):
                return _Array(record.value, chain(seen, elements))
            seen[-1] = seen[0]  # blanks keep a column in step with the others, and needn't each take memory
        return _Array(None, elements)


def _object_records(parser: _Parser) -> Iterator[Record]:
    """The object as a row, or the rows that it wraps. The fields that make it a row may follow an array."""
    where, start = parser.where, parser.offset
    fields: dict[str, Any] = {}
    held = []
    wrapped = _wrapped_records(parser, fields)
    for record in wrapped:
        held.append(record)
        if parser.offset - start > _LOOKAHEAD_BYTES and not _is_row(fields):
            break
    if held and not _is_row(fields):
        yield from chain(held, wrapped)
    else:
        yield Record(where, _with_singular_names(fields))


def _with_singular_names(fields: dict[str, Any]) -> dict[str, Any]:
    """{"prompts": [...], "completions": [...]} holds the columns `prompt` and `completion`."""
    names = {key: normalize(key) for key in fields}
    if "prompts" not in names.values() or _is_row(fields):
        return fields
    kept = (key for key, value in fields.items() if isinstance(value, list))
    return {names[key][:-1] if names[key] in {"prompts", *_ANSWER_KEYS} else key: fields[key] for key in kept}


def _is_row(fields: dict[str, Any]) -> bool:
    return _ROWS not in fields.values() and names_a_row(KNOWN.intersection(map(normalize, fields)))


def _wrapped_records(parser: _Parser, fields: dict[str, Any]) -> Iterator[Record]:
    """The elements of the object's arrays that may be rows. Its other values go into `fields`."""
    for _, key in iter(parser.events.__next__, ("end_map", None)):
        name = normalize(key)
        kind, scalar = next(parser.events)
        if kind == "start_map" and name in _ROW_KEYS:
            fields[key] = {}
            yield from _wrapped_records(parser, fields[key])
        elif kind != "start_array":
            fields[key] = parser.value((kind, scalar))
        else:
            array = parser.array()
            of_objects = isinstance(array.first, dict) and names_a_row(array.first)
            of_rows = of_objects and (name in CHAT or name not in KNOWN)
            if is_message(array.first) or not (of_rows or name in _ROW_KEYS):
                fields[key] = array.values()
            else:
                fields[key] = _ROWS if of_rows and name in _SURE_KEYS else [array.first]
                yield from array.elements
