"""Read all the data files under a folder, a row from each in turn."""

from collections import deque
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path

from ...errors import InputError
from .file import DATA_SUFFIXES, format_suffix, read_file, unreadable
from .rows import Row

MAX_OPEN_FILES = 32

_HIDDEN_PREFIXES = (".", "~$", "__MACOSX", "__pycache__")
# These lie beside a downloaded dataset and describe it.
_NOTES = {"readme.md", "readme.txt", "license.md", "license.txt"}
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


def read_folder(folder: Path) -> Generator[Row, None, None]:
    waiting = map(read_file, _data_files(folder))
    turns = deque(islice(waiting, MAX_OPEN_FILES))
    try:
        while turns:
            row = next(turns[0], None)
            if row is None:
                turns.popleft()
                turns.extend(islice(waiting, 1))
            else:
                yield row
                turns.rotate(-1)
    finally:
        for rows in turns:
            rows.close()


def _data_files(folder: Path) -> list[Path]:
    found = [path for path in _walk(folder, set()) if path.name.lower() not in _METADATA]
    data = [path for path in found if format_suffix(path) in DATA_SUFFIXES]
    if files := [path for path in data if path.name.lower() not in _NOTES]:
        return files
    # A README beside files that can't be read is not what the user came with.
    others = [path for path in found if path not in data]
    if data and not others:
        return data
    example = f", only others such as {others[0].name}" if others else ""
    raise InputError(
        f"The folder {folder} has no data files{example}.",
        f"Add files that end in {', '.join(DATA_SUFFIXES)} (gzipped or not), or name one file directly.",
    )


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    try:
        if (real := folder.resolve()) in visited:  # links can form a loop
            return
        visited.add(real)
        for path in sorted(folder.iterdir()):
            if path.name.startswith(_HIDDEN_PREFIXES):
                continue
            if path.is_dir():
                yield from _walk(path, visited)
            elif path.is_file() or path.is_symlink():  # a broken link to data is reported when it is read
                yield path
    except OSError as error:
        raise unreadable(folder, error) from None
