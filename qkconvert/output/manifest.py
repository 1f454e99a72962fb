"""Tell the files that we wrote in an output from those that its owner has added or changed."""

import functools
import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import InputError
from ..files import SCRATCH_PREFIX, read_json, write_json
from ..results.record import RECORD_FILE

MODEL_ALONE = "_model"  # beside a run's state. The Trainer's push_to_hub skips "_*"
_MANIFEST = "files"  # the record's key for the SHA-256 of every file
_QUICK_BYTES = 64 * 2**20
_DIGESTS: dict[tuple[int, ...], str] = {}
# All that a release without a manifest wrote, but for the shards and the adapter.
_EARLY_NAMES = re.compile(
    r"""
      README\.md | qkconvert\.json
    | config\.json | generation_config\.json | model\.safetensors\.index\.json | modeling_qknorm\.py
    | tokenizer_config\.json | tokenizer\.json | tokenizer\.model(\.v\d+)?        # Mistral's tokenizer.model.v3
    | vocab\.json | merges\.txt | special_tokens_map\.json | added_tokens\.json
    | [^/]+\.tiktoken | tokenization[^/]*\.py
    | chat_template\.(jinja|json) | additional_chat_templates(/[^/]+\.jinja)?
    | (?i: (licen[cs]e|use_policy|notice) (\.txt|\.md)? )                         # LICENSE.txt
    """,
    re.VERBOSE,
)
_EARLY_ADAPTER = ("adapter", "adapter/adapter_config.json", "adapter/adapter_model.safetensors")
_EARLY_SLACK_S = 2  # such a release wrote only config.json after the record


def seal(output: Path) -> None:
    """List a finished output's files in its records. Nothing may be written to it afterwards."""
    for leftover in list(output.rglob(f"{SCRATCH_PREFIX}*")):
        shutil.rmtree(leftover)
    for record in (*output.glob(f"*/{RECORD_FILE}"), *output.glob(RECORD_FILE)):
        if not record.parent.is_symlink():
            _seal(record.parent)


def changed_entries(output: Path, quick: bool) -> list[str] | None:
    """What was added or changed since we wrote it. None if nothing in it is ours.

    A rescued run's folder has no record of its own, since push_to_hub would send it, so each part speaks for itself.
    """
    if record := _own_record(output):
        return _foreign_entries(output, record, quick)
    parts = {path: _own_record(path) for path in sorted(output.glob("*")) if not path.is_symlink()}
    if not parts.get(output / MODEL_ALONE):
        return None
    changed = [path.name for path in output.glob("*") if path.is_symlink() and not parts.get(path.resolve())]
    for path, record in parts.items():
        changed += [f"{path.name}/{name}" for name in _foreign_entries(path, record, quick)] if record else [path.name]
    return changed


def _seal(folder: Path) -> None:
    record = read_json(folder / RECORD_FILE)
    files = {path.relative_to(folder).as_posix(): file_digest(path) for path in folder.rglob("*") if path.is_file()}
    files[RECORD_FILE] = _record_digest(record)
    write_json(folder / RECORD_FILE, record | {_MANIFEST: dict(sorted(files.items()))})


def _own_record(folder: Path) -> dict[str, Any] | None:
    """The folder's record, if it is as we wrote it."""
    try:
        record = read_json(folder / RECORD_FILE) if (folder / RECORD_FILE).is_file() else {}
    except InputError:
        return None
    if _MANIFEST not in record:
        return record if "qkconvert_version" in record and isinstance(record.get("layers"), list) else None
    files = record[_MANIFEST]
    return record if isinstance(files, dict) and files.get(RECORD_FILE) == _record_digest(record) else None


def _foreign_entries(folder: Path, record: dict[str, Any], quick: bool) -> list[str]:
    """What we didn't write, or has changed since. A quick look takes the contents of large files on trust."""
    is_ours = functools.partial(_is_listed, quick=quick) if _MANIFEST in record else _is_early

    def search(parent: Path) -> Iterator[str]:
        for path in sorted(parent.iterdir()):
            name = path.relative_to(folder).as_posix()
            if path.is_symlink() or not is_ours(folder, name, record):
                yield f"{name}/" if path.is_dir() else name
            elif path.is_dir():
                yield from search(path)

    return list(search(folder))


def _is_listed(folder: Path, name: str, record: dict[str, Any], quick: bool) -> bool:
    path, files = folder / name, record[_MANIFEST]
    if path.is_dir():
        return any(PurePosixPath(name) in PurePosixPath(file).parents for file in files)
    if name not in files or not path.is_file():
        return False
    return name == RECORD_FILE or (quick and path.stat().st_size > _QUICK_BYTES) or file_digest(path) == files[name]


def _is_early(folder: Path, name: str, record: dict[str, Any]) -> bool:
    """Whether a release without a manifest wrote the file. Its name and its time are all there is to go by."""
    shard = re.fullmatch(r"model-\d{5}-of-(\d{5})\.safetensors", name)
    is_shard = shard is not None and int(shard[1]) - len(record["layers"]) in (1, 2)
    if not (is_shard or _EARLY_NAMES.fullmatch(name) or (record.get("healing") and name in _EARLY_ADAPTER)):
        return False
    path = folder / name
    return path.is_dir() or path.stat().st_mtime <= (folder / RECORD_FILE).stat().st_mtime + _EARLY_SLACK_S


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
