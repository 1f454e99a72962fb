"""Build an output in a locked sibling folder, so that it appears whole or not at all, and can be resumed."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from ..errors import InputError, MachineError, first_line, machine_failures
from ..report.record import RECORD_FILE

_LOCK, _JOB, _REPLACED = "qkconvert.lock", "job", "replaced"


@dataclass(frozen=True)
class Stage:
    root: Path

    @classmethod
    def beside(cls, out: Path) -> "Stage":
        return cls(out.with_name(out.name + ".partial"))

    @property
    def files(self) -> Path:
        """Becomes the output."""
        return self.root / "files"

    @property
    def state(self) -> Path:
        """What a later run needs to carry on."""
        return self.root / "state"


def check_out(out: str | os.PathLike[str], *inputs: str | Path | None, overwrite: bool) -> Path:
    """The resolved output path, if writing there can harm nothing."""
    try:
        path = Path(out).expanduser().resolve()
        _check_apart(path, [Path(source).expanduser().resolve() for source in inputs if source])
        _check_free(path, overwrite)
        parent = next(parent for parent in path.parents if parent.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise InputError(f"Can't write to {parent}.", "Give --out a path in a writable folder.")
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"Can't use --out {out}: {first_line(error)}.", "Give it another path.") from error
    return path


def _check_apart(out: Path, inputs: list[Path]) -> None:
    for source in inputs:
        for written in (out, out.parent / f"{out.name}.partial"):
            if _holds(written, source) or _holds(source, written):
                cause = f"--out {out} is, holds or lies inside the input {source}."
                raise InputError(cause, "Choose a folder elsewhere; inputs are never written to.")


def _holds(outer: Path, inner: Path) -> bool:
    """By identity rather than by name, which also sees through bind mounts and letter case."""
    return outer.exists() and any(path.exists() and path.samefile(outer) for path in (inner, *inner.parents))


def _check_free(out: Path, overwrite: bool) -> None:
    partial = Stage.beside(out).root
    if partial.exists() and not _is_empty_folder(partial) and not (partial / _LOCK).exists():
        raise InputError(f"{partial} is in the way, and qkconvert didn't write it.", "Move it, or change --out.")
    if os.path.ismount(out):
        raise InputError(f"{out} is a mount point, which can't be replaced.", "Give --out a folder inside it.")
    if not out.exists() or _is_empty_folder(out):
        return
    if not (out / RECORD_FILE).is_file():
        raise InputError(f"{out} exists, and qkconvert didn't write it.", "Remove it yourself, or change --out.")
    if not overwrite:
        raise InputError(f"{out} already holds a converted model.", "Pass --overwrite to replace it, or change --out.")


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


@contextmanager
def staged(out: Path, job: dict[str, Any], overwrite: bool) -> Iterator[Stage]:
    """Yield a stage that holds this job's earlier progress, if any. Its files become `out` if the block ends well."""
    stage = Stage.beside(out)
    with machine_failures(stage.root, resumable=True), _locked(stage, out):
        if (stage.root / _REPLACED).exists() and not out.exists():  # a run died between the two renames
            (stage.root / _REPLACED).rename(out)
        _check_free(out, overwrite)  # again: another run may have finished since
        _adopt(stage, hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest())
        try:
            yield stage
        except InputError as error:
            if not isinstance(error, MachineError):
                _remove(stage)  # the same input would only fail again
            raise
        _publish(stage, out)


@contextmanager
def _locked(stage: Stage, out: Path) -> Iterator[None]:
    stage.root.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(stage.root / _LOCK, timeout=0, preserve_lock_file=True)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another run is writing {out}.", "Wait for it to end, or change --out.") from None
    try:
        yield
    finally:
        lock.release()


def _adopt(stage: Stage, job: str) -> None:
    marker = stage.root / _JOB
    if not (marker.exists() and marker.read_text() == job and stage.files.exists()):
        _clear(stage)
        stage.files.mkdir()
        stage.state.mkdir()
        marker.write_text(job)


def _publish(stage: Stage, out: Path) -> None:
    for path in stage.files.rglob("*"):
        if path.is_file():
            flush(path)
    if out.exists():
        out.rename(stage.root / _REPLACED)
    try:
        stage.files.rename(out)
    finally:
        if not out.exists() and (stage.root / _REPLACED).exists():
            (stage.root / _REPLACED).rename(out)
    _remove(stage)


def _clear(stage: Stage) -> None:
    (stage.root / _JOB).unlink(missing_ok=True)  # first, so that a half-cleared stage is never resumed
    for path in stage.root.iterdir():
        if path.is_dir():
            shutil.rmtree(path)


def _remove(stage: Stage) -> None:
    _clear(stage)  # the lock file goes last, because it marks the folder as ours
    shutil.rmtree(stage.root, ignore_errors=True)


def flush(path: Path) -> None:
    """Make a file outlast a power cut, before anything is recorded that relies on it."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path whose file takes the place of `path` once it is whole."""
    scratch = path.with_name(path.name + ".tmp")
    yield scratch
    flush(scratch)
    scratch.replace(path)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """For the hidden states of a job that writes no model. TMPDIR chooses the disk."""
    with machine_failures(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="qkconvert-") as folder:
        yield Path(folder)
