"""Choose the files of a folder that are its data: those of the one kind that holds most of its bytes."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from .columns import NoTextError
from .files import ROW_SUFFIXES, format_suffix
from .token_files import TOKEN_SUFFIXES

DATA_SUFFIXES = (*ROW_SUFFIXES, ".arrow", *TOKEN_SUFFIXES)
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_NEVER_DATA = (  # these may share the kind of the data, or outweigh it
    *(".*", "~$*", "__macosx", "__pycache__"),
    *("readme", "readme.md", "readme.txt", "license", "license.md", "license.txt"),
    *("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"),
    *("*.idx", "*_idx.npy", "*_index.npy"),
    *(f"*{suffix}" for suffix in IMAGE_SUFFIXES),  # images are read apart from the text
)
_SAVED_TO_DISK = {"state.json": "*.arrow", "dataset_dict.json": "*/*.arrow"}
_SAVED_DATASET, _NO_SUFFIX = "saved dataset", "suffixless"


class FolderData(NamedTuple):
    kind: str
    paths: list[Path]  # files, or folders that save_to_disk wrote
    left_out: Counter[str]  # how many of each other kind

    def summary(self) -> str:
        noun = self.kind if self.kind == _SAVED_DATASET else f"{self.kind} file"
        read = f"{len(self.paths):,} {noun}{'s' if len(self.paths) > 1 else ''}"
        others = ", ".join(f"{count:,} {kind}" for kind, count in self.left_out.most_common())
        return f"{read} (left out: {textwrap.shorten(others, 80)})" if others else read


def folder_data(folder: Path) -> FolderData:
    found = {path: _kind(path) for path in _walk(folder, set())}
    readable = ", ".join(DATA_SUFFIXES)
    if not found:
        raise NoTextError(f"The folder {folder} has no data files.", f"Add files that end in {readable}.")
    sizes = Counter[str]()
    for path, kind in found.items():
        sizes[kind] += _size(path)
    [(largest, _)] = sizes.most_common(1)
    paths = [path for path, kind in found.items() if kind == largest]
    if largest not in (*DATA_SUFFIXES, _SAVED_DATASET):
        cause = f"The folder {folder} is mostly {largest} files, such as {paths[0].name}, which can't be read as data."
        remedy = f"Unpack or export them to one of {readable}. If other files are the data, name one or their folder."
        raise NoTextError(cause, remedy)
    return FolderData(largest, paths, Counter(kind for kind in found.values() if kind != largest))


def _kind(path: Path) -> str:
    return _SAVED_DATASET if path.is_dir() else format_suffix(path) or _NO_SUFFIX


def _size(path: Path) -> int:
    files = path.rglob("*.arrow") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    if any((folder / marker).is_file() and any(folder.glob(shards)) for marker, shards in _SAVED_TO_DISK.items()):
        yield folder
        return
    visited.add(folder.resolve())  # links can form a loop
    for path in sorted(folder.iterdir()):
        if any(fnmatchcase(path.name.lower(), pattern) for pattern in _NEVER_DATA):
            continue
        is_lost_data = not path.exists() and format_suffix(path) in DATA_SUFFIXES  # a broken link, to be reported
        if path.is_file() or is_lost_data:
            yield path
        elif path.is_dir() and path.resolve() not in visited:
            yield from _walk(path, visited)
