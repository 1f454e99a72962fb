"""The one exception that bad input raises."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Something the user can put right. The message names the cause, then the remedy."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}".strip())


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or nothing if none is close."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f"Did you mean '{close[0]}'? " if close else ""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside a message of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text[:300].rstrip(".")


def is_out_of_memory(error: BaseException) -> bool:
    """torch reports a failed allocation as a RuntimeError, in different words on each device."""
    return isinstance(error, MemoryError) or any(s in str(error) for s in ("out of memory", "can't allocate memory"))
