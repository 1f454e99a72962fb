"""Build an output in a locked sibling folder, so that it appears whole or not at all, and can be resumed."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
from pydantic import ValidationError

from ..errors import InputError, MachineError, machine_failures
from ..files import flush, read_json, replacing, write_json
from ..progress import warn
from ..results.record import refuse_newer
from .destination import LOCK_FILE, STAGE_ENTRIES, check_free, partial_folder
from .job_record import FORMAT_VERSION, JobRecord
from .manifest import seal

TRAINER_FILE = "trainer.pt"
_JOB, _JOB_DIGEST, _REPLACED = "job.json", "job", "replaced"


@dataclass(frozen=True)
class Stage:
    root: Path
    job: JobRecord

    @classmethod
    def beside(cls, out: Path, job: JobRecord) -> "Stage":
        return cls(partial_folder(out), job)

    @property
    def files(self) -> Path:
        """The folder that becomes the output."""
        return self.root / "files"

    @property
    def state(self) -> Path:
        """The folder of what a later run needs to carry on."""
        return self.root / "state"

    @property
    def holds_training(self) -> bool:
        return (self.state / TRAINER_FILE).exists()

    @property
    def is_inherited(self) -> bool:
        """Whether it holds a healing run of format 1, whose job is unknown until healing has checked its tensors."""
        return (self.root / _JOB_DIGEST).exists() and self.holds_training

    def differences(self) -> list[str]:
        """What keeps this job from carrying on the run that stopped here."""
        if self.is_inherited:
            return [] if self.job.heals else ["the command (was `heal` or `convert --heal`, now `convert`)"]
        if (self.root / _JOB_DIGEST).exists():
            return ["qkconvert's version"]
        if not (self.root / _JOB).exists() and not self.holds_training:
            return []
        try:
            saved = read_json(self.root / _JOB)
        except InputError:
            return [_JOB]
        refuse_newer(saved.get("format_version"), str(self.root / _JOB), FORMAT_VERSION)
        try:
            return self.job.differences_from(JobRecord.stored(saved))
        except ValidationError:
            return [_JOB]

    def refuse_to_lose_training(self, overwrite: bool) -> None:
        if self.holds_training and not overwrite and (differences := self.differences()):
            raise InputError(
                f"{self.root} holds the saved training of a stopped healing run, and this command differs from it "
                f"in {' and '.join(differences)}.",
                "Run the earlier command to carry on, change --out, or pass --overwrite to delete it and start again.",
            )

    def claim(self) -> None:
        """Record the job as this stage's."""
        with replacing(self.state / _JOB) as scratch:
            write_json(scratch, self.job.model_dump(mode="json"))
        (self.state / _JOB).replace(self.root / _JOB)
        (self.root / _JOB_DIGEST).unlink(missing_ok=True)


@contextmanager
def staged(out: Path, job: JobRecord, overwrite: bool) -> Iterator[Stage]:
    """Yield a stage that holds this job's earlier progress, if any. Its files become `out` if the block ends well."""
    stage = Stage.beside(out, job)
    with machine_failures(stage.root, resumable=True), _locked(stage, out):
        if (stage.root / _REPLACED).exists() and not out.exists():  # a run died between the two renames
            (stage.root / _REPLACED).rename(out)
        check_free(out, overwrite)  # again: another run may have finished since
        stage.refuse_to_lose_training(overwrite)
        _adopt(stage)
        try:
            yield stage
        except InputError as error:
            if not isinstance(error, MachineError) and not stage.holds_training:
                _remove(stage)  # the same input would only fail again
            raise
        _publish(stage, out, overwrite)


@contextmanager
def _locked(stage: Stage, out: Path) -> Iterator[None]:
    stage.root.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(stage.root / LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another run is writing {out}.", "Wait for it to end, or change --out.") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):  # some versions of filelock delete the file, which marks a stage that is left as ours
            (stage.root / LOCK_FILE).touch()


def _adopt(stage: Stage) -> None:
    """Keep the stage's state if it is this job's, and start afresh otherwise."""
    differences = stage.differences()
    if differences:
        warn(f"Starting again: {' and '.join(differences)} changed since the run in {stage.root} stopped.")
    has_begun = stage.is_inherited or ((stage.root / _JOB).exists() and stage.state.exists())
    if differences or not has_begun:
        _clear(stage)
        stage.state.mkdir()
        stage.claim()
    for folder in (stage.files, stage.root / _REPLACED):  # the files are all written again, from the state
        shutil.rmtree(folder, ignore_errors=True)
    stage.files.mkdir()


def _publish(stage: Stage, out: Path, overwrite: bool) -> None:
    seal(stage.files)
    for path in stage.files.rglob("*"):
        if path.is_file():
            flush(path)
    check_free(out, overwrite)  # once more: a user may have put something there meanwhile
    if out.exists():
        out.rename(stage.root / _REPLACED)
    try:
        stage.files.rename(out)
    finally:
        if not out.exists() and (stage.root / _REPLACED).exists():
            (stage.root / _REPLACED).rename(out)
    _remove(stage)


def _clear(stage: Stage) -> None:
    # These go first, so that a half-cleared stage is neither guarded nor resumed.
    (stage.state / TRAINER_FILE).unlink(missing_ok=True)
    for marker in (_JOB, _JOB_DIGEST):
        (stage.root / marker).unlink(missing_ok=True)
    for path in stage.root.iterdir():
        if path.is_dir() and path.name in STAGE_ENTRIES:
            shutil.rmtree(path)


def _remove(stage: Stage) -> None:
    _clear(stage)  # the lock file goes last, because it marks the folder as ours
    (stage.root / LOCK_FILE).unlink(missing_ok=True)
    with suppress(OSError):  # someone has put a file there
        stage.root.rmdir()
