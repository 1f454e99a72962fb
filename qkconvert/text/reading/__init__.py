"""Read the text or token ids that `--data` names: a file, a folder or a dataset on the Hugging Face Hub."""

import os
import re
from collections import deque
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path

from ...errors import InputError, did_you_mean
from .columns import NoTextError
from .files import ROW_SUFFIXES, file_records, format_suffix, holds_token_ids
from .hub import dataset_records
from .rows import Row, to_rows
from .token_files import TOKEN_SUFFIXES, IdOptions, file_ids
from .token_rows import TokenIds

Rows = Iterator[Row | TokenIds]

MAX_OPEN_FILES = 32
_ARRAY_SUFFIXES = (*TOKEN_SUFFIXES, ".arrow")
_OTHER_SUFFIXES = (".gz", ".zip", ".zst", ".tar", ".xlsx", ".xls", ".docx", ".pdf", ".py")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:]+)?", re.ASCII)  # owner/name, or owner/name:config
_HIDDEN = (".", "~$", "__MACOSX", "__pycache__")
_NOTES = {"readme.md", "readme.txt", "license.md", "license.txt"}
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_SAVED_TO_DISK = {"state.json": "*.arrow", "dataset_dict.json": "*/*.arrow"}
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
    if not path.exists() and Path(f"{path}.idx").is_file():
        return Path(f"{path}.bin")
    return path


def _open(data: str, id_options: IdOptions) -> Rows:
    path = data_path(data)
    if data and path.exists():
        paths = _data_files(path) if path.is_dir() else [path]
        return _in_turn(_rows_of(path, id_options) for path in paths)
    is_file_name = path.suffix.lower() in (*ROW_SUFFIXES, *_ARRAY_SUFFIXES, *_OTHER_SUFFIXES)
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


def _data_files(folder: Path) -> list[Path]:
    """The files of rows and the saved datasets. Arrays count only without those, and a README only by itself."""
    found = list(_walk(folder, set()))
    listed = [path for path in found if format_suffix(path) in ROW_SUFFIXES or path.is_dir()]
    if data := [path for path in listed if path.name.lower() not in _NOTES]:
        return data
    if arrays := [path for path in found if path.suffix.lower() in _ARRAY_SUFFIXES]:
        return arrays
    if found and found == listed:
        return found
    cause = f"The folder {folder} has no data files"
    if others := set(found) - set(listed):
        cause += f", only others such as {min(others).name}"
    suffixes = ", ".join(ROW_SUFFIXES + _ARRAY_SUFFIXES)
    raise NoTextError(f"{cause}.", f"Add files that end in {suffixes}, or name one file directly.")


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    if any((folder / marker).is_file() and any(folder.glob(shards)) for marker, shards in _SAVED_TO_DISK.items()):
        yield folder
        return
    visited.add(folder.resolve())  # links can form a loop
    for path in sorted(folder.iterdir()):
        if path.name.startswith(_HIDDEN) or path.name.lower() in _METADATA:
            continue
        if path.is_file() or not path.exists():  # a broken link to data is reported when it is read
            yield path
        elif path.is_dir() and path.resolve() not in visited:
            yield from _walk(path, visited)
