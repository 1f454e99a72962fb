"""Step through JSON of any size, parsing one value at a time."""

import json
import re
from collections.abc import Iterator

from ...errors import InputError
from .limits import MAX_ROW_CHARS, check_row_length

TOO_LONG = object()

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # joined files keep their byte-order and end-of-file marks
_LONGEST_TOKEN = 16  # a number, literal or escape this close to the end of the buffer may go on in the next chunk


class JsonCursor:
    """Built on `json`, as streaming parsers give no line numbers and reject the NaN that Python and pandas write."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self._chunks = chunks
        self._name = name
        self._buffer = ""
        self._index = 0
        self._line = 1
        self.offset = 0

    @property
    def where(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """Move to the next character that is not a space and return it, or '' at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._index)
            self._move_to(space.end() if space else self._index)
            if self._index < len(self._buffer) or not self._read_more():
                return self._buffer[self._index : self._index + 1]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        if found:
            self._move_to(self._index + 1)
        return found

    def skip_line(self) -> None:
        while (end := self._buffer.find("\n", self._index)) < 0:
            self._move_to(len(self._buffer))
            if not self._read_more():
                return
        self._move_to(end)

    def expect(self, mark: str) -> None:
        if not self.skip(mark):
            raise self.invalid(f"Expecting '{mark}'" if self.peek() else "the file ends too early")

    def members(self, closer: str) -> Iterator[None]:
        """Stop at each member of the array or object just opened, for the caller to consume it."""
        while not self.skip(closer):
            yield
            if self.peek() != closer:
                self.expect(",")

    def preview(self, limit: int) -> object:
        """The next value, without moving past it, or TOO_LONG if `limit` characters don't hold it."""
        return self._parse(limit)[0]

    def take(self) -> object:
        value, end = self._parse(MAX_ROW_CHARS)
        check_row_length(end - self._index, self.where)
        self._move_to(end)
        return value

    def invalid(self, reason: str) -> InputError:
        remedy = "Correct it there; if the file is plain text, rename it to .txt."
        return InputError(f"{self.where}: this is not valid JSON ({reason}).", remedy)

    def _parse(self, limit: int) -> tuple[object, int]:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._index)
                if end < len(self._buffer) - _LONGEST_TOKEN or not self._read_more():
                    return value, end
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos >= len(self._buffer) - _LONGEST_TOKEN
                if cut_short and len(self._buffer) - self._index > limit:
                    return TOO_LONG, len(self._buffer)
                if not (cut_short and self._read_more()):
                    raise self._explain(error) from None
            except RecursionError:
                raise InputError(f"{self.where}: the JSON is nested too deeply.", "Flatten it.") from None
            except ValueError:
                raise self.invalid("a number has thousands of digits") from None

    def _explain(self, error: json.JSONDecodeError) -> InputError:
        before, after = self._buffer[: error.pos], self._buffer[error.pos :]
        if not after.strip():
            self._move_to(len(before.rstrip()))
            return self.invalid("the file ends too early")
        self._move_to(error.pos)
        if before.rstrip().endswith(",") and after.startswith(("}", "]")):
            return self.invalid("a comma comes before the closing bracket")
        return self.invalid(error.msg.removesuffix(" at").removesuffix(" starting"))

    def _read_more(self) -> bool:
        """Double the unread text, so that a long value is parsed only a few times."""
        chunks, missing = [], min(len(self._buffer) - self._index, MAX_ROW_CHARS // 4)
        for chunk in self._chunks:
            chunks.append(chunk)
            if (missing := missing - len(chunk)) <= 0:
                break
        if chunks:
            self._buffer, self._index = "".join([self._buffer[self._index :], *chunks]), 0
        return bool(chunks)

    def _move_to(self, index: int) -> None:
        self._line += self._buffer.count("\n", self._index, index)
        self.offset += index - self._index
        self._index = index
