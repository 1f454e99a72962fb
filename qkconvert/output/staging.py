"""Build an output in a locked sibling folder, so that it appears whole or not at all, and can be resumed."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from .. import __version__
from ..errors import InputError, MachineError, machine_failures
from ..files import flush
from .destination import LOCK_FILE, check_free, partial_folder, seal

_JOB, _REPLACED = "job", "replaced"


@dataclass(frozen=True)
class Stage:
    root: Path

    @classmethod
    def beside(cls, out: Path) -> "Stage":
        return cls(partial_folder(out))

    @property
    def files(self) -> Path:
        """Becomes the output."""
        return self.root / "files"

    @property
    def state(self) -> Path:
        """What a later run needs to carry on."""
        return self.root / "state"


@contextmanager
def staged(out: Path, job: list[Any], overwrite: bool) -> Iterator[Stage]:
    """Yield a stage that holds this job's earlier progress, if any. Its files become `out` if the block ends well."""
    stage = Stage.beside(out)
    with machine_failures(stage.root, resumable=True), _locked(stage, out):
        if (stage.root / _REPLACED).exists() and not out.exists():  # a run died between the two renames
            (stage.root / _REPLACED).rename(out)
        check_free(out, overwrite)  # again: another run may have finished since
        _adopt(stage, hashlib.sha256(json.dumps([__version__, job], sort_keys=True).encode()).hexdigest())
        try:
            yield stage
        except InputError as error:
            if not isinstance(error, MachineError):
                _remove(stage)  # the same input would only fail again
            raise
        seal(stage.files)
        check_free(out, overwrite)  # and again: the user may have saved something there meanwhile
        _publish(stage, out)


@contextmanager
def _locked(stage: Stage, out: Path) -> Iterator[None]:
    stage.root.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(stage.root / LOCK_FILE, timeout=0, preserve_lock_file=True)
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
