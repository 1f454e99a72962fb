"""Read the text that `--data` names: a file, a folder or a dataset on the Hugging Face Hub."""

import os
import re
from collections import deque
from collections.abc import Generator, Iterator
from itertools import chain, islice
from pathlib import Path

from ...errors import InputError, did_you_mean
from .files import READERS, file_records, format_suffix, holds_token_ids
from .hub import dataset_records
from .rows import Row, to_rows
from .token_files import TOKEN_SUFFIXES, IdOptions, file_ids
from .token_rows import TokenIds

MAX_OPEN_FILES = 32
_OTHER_SUFFIXES = {".idx", ".gz", ".zip", ".zst", ".tar", ".arrow", ".xlsx", ".xls", ".docx", ".pdf", ".py"}
_FILE_SUFFIXES = {*READERS, *TOKEN_SUFFIXES, *_OTHER_SUFFIXES}
_HIDDEN = (".", "~$", "__MACOSX", "__pycache__")
_NOTES = {"readme.md", "readme.txt", "license.md", "license.txt"}
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_SAVED_TO_DISK = {"state.json": "*.arrow", "dataset_dict.json": "*/*.arrow"}
_REMEDY = "Give a file or folder with text in it, or a Hub dataset as owner/name."


def read_rows(data: str, id_options: IdOptions | None = None) -> Generator[Row | TokenIds, None, None]:
    """The non-blank rows of a file, folder or Hub dataset, read as they are asked for and always in the same order."""
    try:
        if not (first := next(rows := _open(data, id_options or IdOptions()), None)):
            raise InputError(f"{data} holds no text: it is empty, or all its rows are blank.", _REMEDY)
        yield from chain([first], rows)
    except OSError as error:
        raise InputError(f"Can't read {error.filename or data}: {error.strerror}.", "Check its permissions.") from None


def _open(data: str, id_options: IdOptions) -> Iterator[Row | TokenIds]:
    path = Path(os.path.expanduser(data))  # noqa: PTH111 - Path.expanduser raises for "~draft.txt"
    if path.suffix == ".idx":
        path = path.with_suffix(".bin")
    elif data and not path.exists() and Path(f"{path}.idx").is_file():  # as Megatron's --data-path names the pair
        path = Path(f"{path}.bin")
    if data and path.exists():
        paths = _data_files(path) if path.is_dir() else [path]
        return _in_turn(_rows_of(path, id_options) for path in paths)
    if re.fullmatch(r"(?a)\w[\w.-]*/\w[\w.-]*(:[^:]+)?", data) and path.suffix.lower() not in _FILE_SUFFIXES:
        return to_rows(dataset_records(data))
    similar = did_you_mean(path.name, (sibling.name for sibling in path.parent.glob("*")))
    raise InputError(f"There is no file or folder {data or 'with an empty name'}.", similar + _REMEDY)


def _rows_of(path: Path, id_options: IdOptions) -> Iterator[Row | TokenIds]:
    if path.is_dir():
        return to_rows(dataset_records(str(path), saved=True))
    if holds_token_ids(path):
        return file_ids(path, id_options)
    return to_rows(file_records(path))


def _in_turn(waiting: Iterator[Iterator[Row | TokenIds]]) -> Iterator[Row | TokenIds]:
    turns = deque(islice(waiting, MAX_OPEN_FILES))
    while turns:
        if row := next(rows := turns.popleft(), None):
            yield row
        turns.extend([rows] if row else islice(waiting, 1))


def _data_files(folder: Path) -> list[Path]:
    found = list(_walk(folder, set()))
    others = {path for path in found if format_suffix(path) not in READERS and not path.is_dir()}
    data = [path for path in found if path not in others and path.name.lower() not in _NOTES]
    data = data or [path for path in found if path.suffix.lower() in (*TOKEN_SUFFIXES, ".arrow")]
    if data or (found and not others):  # a README counts only where it is all there is
        return data or found
    cause = f"The folder {folder} has no data files" + (f", only others such as {min(others).name}." if others else ".")
    raise InputError(cause, f"Add files that end in {', '.join(READERS)} (gzipped or not), or name one file directly.")


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    if any((folder / mark).is_file() and any(folder.glob(shards)) for mark, shards in _SAVED_TO_DISK.items()):
        yield folder
        return
    visited.add(folder.resolve())  # links can form a loop
    for path in sorted(p for p in folder.iterdir() if not (p.name.startswith(_HIDDEN) or p.name.lower() in _METADATA)):
        if path.is_file() or not path.exists():  # a broken link to data is reported when it is read
            yield path
        elif path.is_dir() and path.resolve() not in visited:
            yield from _walk(path, visited)
