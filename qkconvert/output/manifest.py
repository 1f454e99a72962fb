"""Tell the files that we wrote in an output from those that its owner has added or changed."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import InputError
from ..files import SCRATCH_PREFIX, read_json, write_json
from ..results.record import RECORD_FILE

MODEL_ALONE = "_model"  # beside a run's state. The Trainer's push_to_hub skips "_*"
_RUNS_RECORD = f"_{RECORD_FILE}"  # of a rescued run's folder, which is no model
_MANIFEST = "files"  # the record's key for the SHA-256 of every file
_QUICK_BYTES = 64 * 2**20
_DIGESTS: dict[tuple[int, ...], str] = {}


def seal(output: Path) -> None:
    """List a finished output's files in its records. Nothing may be written to it afterwards."""
    for leftover in list(output.rglob(f"{SCRATCH_PREFIX}*")):
        shutil.rmtree(leftover)
    for record in sorted(output.rglob(RECORD_FILE), key=lambda path: -len(path.parts)):
        _seal(record)
    if (output / MODEL_ALONE).exists() and not (output / RECORD_FILE).exists():
        write_json(output / _RUNS_RECORD, {})
        _seal(output / _RUNS_RECORD)


def changed_entries(output: Path, quick: bool) -> list[str] | None:
    """What was added or changed since we wrote it. A quick look takes large files on trust. None if it isn't ours."""
    found = ((name, _listed_files(output / name)) for name in (RECORD_FILE, _RUNS_RECORD))
    record, files = next(((name, files) for name, files in found if files), ("", None))
    if files is None:
        return None

    def is_ours(path: Path, name: str) -> bool:
        if path.is_symlink():
            return path.resolve() == output.resolve() / MODEL_ALONE
        if path.is_dir():
            return any(PurePosixPath(name) in PurePosixPath(file).parents for file in files)
        if name not in files or not path.is_file():
            return False
        return name == record or (quick and path.stat().st_size > _QUICK_BYTES) or file_digest(path) == files[name]

    def search(folder: Path) -> Iterator[str]:
        for path in sorted(folder.iterdir()):
            name = path.relative_to(output).as_posix()
            if not is_ours(path, name):
                yield f"{name}/" if path.is_dir() else name
            elif path.is_dir() and not path.is_symlink():
                yield from search(path)

    return list(search(output))


def _seal(path: Path) -> None:
    folder, record = path.parent, read_json(path)
    files = {file.relative_to(folder).as_posix(): file_digest(file) for file in folder.rglob("*") if file.is_file()}
    files[path.name] = _record_digest(record)
    write_json(path, record | {_MANIFEST: dict(sorted(files.items()))})


def _listed_files(path: Path) -> dict[str, str] | None:
    """Each file's digest, if the record is as we wrote it."""
    with suppress(InputError):
        record = read_json(path) if path.is_file() else {}
        files = record.get(_MANIFEST)
        return files if isinstance(files, dict) and files.get(path.name) == _record_digest(record) else None
    return None


def _record_digest(record: dict[str, Any]) -> str:
    """The digest of a record without its manifest, which can't hold its own digest."""
    content = {key: value for key, value in record.items() if key != _MANIFEST}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """Its SHA-256. It is remembered, since a run checks its destination several times."""
    version = _version(path)
    if version not in _DIGESTS:
        with path.open("rb") as file:
            _DIGESTS[version] = hashlib.file_digest(file, "sha256").hexdigest()
    return _DIGESTS[version]


def link(source: Path, copy: Path) -> None:
    """A hard link, which takes no disk and no reading."""
    digest = file_digest(source)
    try:
        copy.hardlink_to(source)
    except OSError:  # a mounted bucket has no links
        shutil.copyfile(source, copy)
    _DIGESTS[_version(copy)] = digest


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
