"""The folder in which a rescued run goes on: its first checkpoint, and the model that its script names."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..checkpoint.location import locate
from ..errors import InputError, machine_failures
from ..files import SCRATCH_PREFIX
from ..output.destination import check_out
from .contents import Contents


@dataclass(frozen=True)
class NewRun:
    path: Path  # as it was given, so that the printed lines read as the user wrote them
    step: int

    @property
    def checkpoint(self) -> Path:
        return self.path / f"checkpoint-{self.step}"

    @property
    def model(self) -> Path:
        """save_total_limit will delete the checkpoint, and the script must still find its model on a later start."""
        return self.path / "model"

    @property
    def is_unfinished(self) -> bool:
        """Whether a rescue was stopped between its last two steps."""
        return self.checkpoint.exists() and not self.model.exists()

    def check(self, old_run: Path, overwrite: bool) -> None:
        if old_run.is_relative_to(self.path.resolve()):
            cause = f"--out {self.path} is or holds {old_run}."
            raise InputError(cause, "Give it a new folder, so that the old run's checkpoints stay as they are.")
        ours = (self.checkpoint.name, f"{self.checkpoint.name}.partial")
        if others := sorted(path.name for path in self.path.glob("checkpoint-*") if path.name not in ours):
            cause = f"{self.path} already holds {others[-1]}, which a Trainer could resume from or delete."
            raise InputError(cause, "Give --out a new folder.")
        check_out(self.model, old_run, overwrite=overwrite)

    def write_model(self) -> None:
        """The checkpoint without its training state. The weights are hard links, which take no more disk."""
        location = locate(self.checkpoint)
        state = Contents(location).files()
        scratch = self.path / f"{SCRATCH_PREFIX}model"
        with machine_failures(self.path):
            shutil.rmtree(scratch, ignore_errors=True)
            for file in location.sizes.keys() - state:
                (scratch / file).parent.mkdir(parents=True, exist_ok=True)
                copy = _link if file.endswith(".safetensors") else shutil.copyfile
                copy(self.checkpoint / file, scratch / file)
            shutil.rmtree(self.model, ignore_errors=True)
            scratch.rename(self.model)


def _link(source: Path, link: Path) -> None:
    try:
        os.link(source, link)
    except OSError:  # a mounted bucket has no links
        shutil.copyfile(source, link)
