"""The exceptions that bad input raises."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class InputError(Exception):
    """Something the user can put right. The message names the cause, then the remedy."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause, self.remedy = cause, remedy


class MachineError(InputError):
    """The machine stopped the work, not the input, so what is done so far is worth keeping."""


class NotFinite(InputError):
    """A model's weights or outputs hold NaN or infinity."""


class DamagedState(InputError):
    """A checkpoint's state turned out to be unusable as it was read. An earlier checkpoint may do."""


class CheckFailed(InputError):
    """`patch` has left the model as it was, because the conversion failed its check. `report` has the figures."""

    def __init__(self, report: Any) -> None:
        cause = f"The model is left unchanged, because the conversion failed its check. {' '.join(report.failures())}"
        super().__init__(cause, "To accept it all the same, raise max_kl.")
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or nothing if none is close."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f"Did you mean '{close[0]}'? " if close else ""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside a message of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text[:300].rstrip(".")


@contextmanager
def machine_failures(folder: Path, resumable: bool = False) -> Iterator[None]:
    """Explain a full disk, a lack of memory or a failed read or write, while working in `folder`."""
    again = "then run it again" + ("; it carries on where it stopped." if resumable else ".")
    try:
        yield
    except Exception as error:
        # torch and safetensors report these as errors of their own, in words that differ by device.
        words = str(error).lower()
        if isinstance(error, InputError):
            raise
        if isinstance(error, MemoryError) or "out of memory" in words or "allocate memory" in words:
            raise MachineError("Ran out of memory.", f"Free some, or choose another --device, {again}") from error
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "no space left" in words:
            raise MachineError(f"The disk that holds {folder} is full.", f"Free some space, {again}") from error
        if isinstance(error, OSError) or "i/o error" in words:
            raise MachineError(
                f"Reading or writing failed: {first_line(error)}.", f"Put that right, {again}"
            ) from error
        raise
