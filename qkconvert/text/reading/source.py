"""Decide what `--data` names."""

from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path

from ...errors import InputError, did_you_mean
from .file import read_file, unreadable
from .folder import read_folder
from .hub import looks_like_dataset, read_dataset
from .rows import Row

_REMEDY = "Give a file or folder with text in it, or a Hub dataset as owner/name."


def read_rows(data: str) -> Generator[Row, None, None]:
    """The non-blank rows of a file, folder or Hub dataset, read as they are asked for and always in the same order."""
    with closing(_open_source(data)) as rows:
        first = next(rows, None)
        if first is None:
            raise InputError(f"{data} holds no text: it is empty, or all its rows are blank.", _REMEDY)
        yield first
        yield from rows


def _open_source(data: str) -> Generator[Row, None, None]:
    if not data.strip():
        raise InputError("The name of the data is empty.", _REMEDY)
    path = Path(data)
    with suppress(RuntimeError):  # "~draft.txt" names no user
        path = path.expanduser()
    try:
        if path.exists():
            return read_folder(path) if path.is_dir() else read_file(path)
    except OSError as error:
        raise unreadable(path, error) from None
    if looks_like_dataset(data):
        return read_dataset(data)
    raise InputError(f"There is no file or folder {data}.", _similar_name(path) + _REMEDY)


def _similar_name(path: Path) -> str:
    try:
        return did_you_mean(path.name, (sibling.name for sibling in path.parent.iterdir()))
    except (OSError, ValueError):
        return ""
