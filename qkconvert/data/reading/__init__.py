"""Read the text or token ids that `--data` names: a file, a folder or a dataset on the Hugging Face Hub."""

import os
import re
from collections import deque
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path

from ...errors import InputError, did_you_mean
from .columns import NoTextError
from .files import file_records, holds_token_ids
from .folders import DATA_SUFFIXES, folder_data
from .hub import dataset_records
from .rows import Row, to_rows
from .token_files import IdOptions, file_ids
from .token_rows import TokenIds

Rows = Iterator[Row | TokenIds]

MAX_OPEN_FILES = 32
_OTHER_SUFFIXES = (".gz", ".zip", ".zst", ".tar", ".xlsx", ".xls", ".docx", ".pdf", ".py")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:]+)?", re.ASCII)  # owner/name, or owner/name:config
_REMEDY = "Give a file or folder with text in it, or a Hub dataset as owner/name."


def read_rows(data: str, id_options: IdOptions | None = None) -> Generator[Row | TokenIds, None, None]:
    """The non-blank rows of a file, folder or Hub dataset, read as they are asked for and always in the same order."""
    try:
        rows = _open(data, id_options or IdOptions())
        first = next(rows, None)
        if first is None:
            raise NoTextError(f"{data} holds no text: it is empty, or all its rows are blank.", _REMEDY)
        yield first
        yield from rows
    except OSError as error:
        raise InputError(f"Can't read {error.filename or data}: {error.strerror}.", "Check its permissions.") from None


def data_path(data: str) -> Path:
    """The path that `data` names, which may not exist. Megatron's pair goes by either file, or by their prefix."""
    path = Path(os.path.expanduser(data))  # noqa: PTH111 - Path.expanduser raises for "~draft.txt"
    if path.suffix == ".idx":
        return path.with_suffix(".bin")
    if not path.is_file() and Path(f"{path}.idx").is_file():  # a folder of that name is Megatron's cache
        return Path(f"{path}.bin")
    return path


def describe_files(data: str) -> str | None:
    """What `read_rows` reads from disk, in words that hold no path. None for a Hub dataset."""
    path = data_path(data)
    if path.is_dir():
        return folder_data(path).summary()
    return path.name if path.exists() else None


def _open(data: str, id_options: IdOptions) -> Rows:
    path = data_path(data)
    if data and path.exists():
        paths = folder_data(path).paths if path.is_dir() else [path]
        return _in_turn(_rows_of(path, id_options) for path in paths)
    is_file_name = path.suffix.lower() in DATA_SUFFIXES + _OTHER_SUFFIXES
    if _HUB_NAME.fullmatch(data) and not is_file_name:
        return to_rows(dataset_records(data))
    similar = did_you_mean(path.name, (sibling.name for sibling in path.parent.glob("*")))
    raise InputError(f"There is no file or folder {path if data else 'with an empty name'}.", similar + _REMEDY)


def _rows_of(path: Path, id_options: IdOptions) -> Rows:
    if path.is_dir():
        return to_rows(dataset_records(str(path), saved=True))
    if holds_token_ids(path):
        return file_ids(path, id_options)
    return to_rows(file_records(path))


def _in_turn(waiting: Iterator[Rows]) -> Rows:
    """A row from each open file in turn. When one ends, the next that waits is opened."""
    turns = deque(islice(waiting, MAX_OPEN_FILES))
    while turns:
        rows = turns.popleft()
        row = next(rows, None)
        if row is None:
            turns.extend(islice(waiting, 1))
        else:
            yield row
            turns.append(rows)
