"""Replace a run's checkpoint with its conversion, so that a kill at any moment leaves one that is whole.

All of the work lies in output_dir/_rescuing, where a restart finds it. Run as a module, this does the converting.
"""

import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from ..checkpoint.checkpoint import open_checkpoint
from ..checkpoint.inventory import Inventory
from ..devices import choose_device, plain_torch
from ..errors import InputError
from ..files import MAX_HISTORY_BYTES, read_json, replacing, write_json
from ..formats.parts import TRAINER_STATE
from ..location import locate
from ..logits import RESCUE_CEILING
from ..progress import say, warn
from ..results.record import RECORD_FILE, Report, read_record
from ..verbs.convert import Converting
from ..verbs.job import run_job
from .checkpoints import set_aside
from .rescue import OPTIONS, rescue_figures

BATCHES_FILE = "recent-batches.jsonl"
WORK = "_rescuing"  # push_to_hub skips "_*"
# What tells a process that it is one of a launch.
_LAUNCH_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ACCELERATE_", "FSDP_", "TORCHELASTIC_")


@dataclass(frozen=True)
class Replacement:
    run: Path
    step: int

    @property
    def checkpoint(self) -> Path:
        return self.run / f"checkpoint-{self.step}"

    @property
    def inputs(self) -> Path:
        """The config, the tokenizer and the run's batches. Once it exists, the rescue is due."""
        return self.run / WORK / f"inputs-{self.step}"

    @property
    def converted(self) -> Path:
        return self.run / WORK / self.checkpoint.name

    @property
    def stand_in(self) -> Path:
        """A second name that the Trainer takes for this step. No rename swaps two folders on every file system."""
        return self.run / f"checkpoint-0{self.step}"

    @contextmanager
    def begun(self) -> Iterator[Path]:
        """Yield the folder for the inputs."""
        shutil.rmtree(self.run / WORK, ignore_errors=True)
        unfinished = self.run / WORK / "unfinished"
        unfinished.mkdir(parents=True)
        yield unfinished
        unfinished.rename(self.inputs)

    @classmethod
    def carry_on(cls, run: Path, resumed_from: Path | None, device: torch.device) -> None:
        """Finish the rescue that a kill stopped, if the run resumes from its step. Any other is given up."""
        for inputs in (run / WORK).glob("inputs-*"):
            stopped = cls(run.resolve(), int(inputs.name.removeprefix("inputs-")))
            if resumed_from and resumed_from.resolve() in (stopped.checkpoint, stopped.stand_in):
                say(f"Finishing the rescue of {stopped.checkpoint}, which was stopped.")
                try:
                    stopped.finish(device, keeps_stand_in=resumed_from.name == stopped.stand_in.name)
                except InputError as error:
                    warn(f"That rescue failed, so the run goes on unchanged. {error}")
        shutil.rmtree(run / WORK, ignore_errors=True)

    def finish(self, device: torch.device, keeps_stand_in: bool = False) -> Report:
        """Do whatever is left. A report with failures leaves the checkpoint as it was."""
        try:
            report = self._replace(device, keeps_stand_in)
        except InputError:
            shutil.rmtree(self.run / WORK)
            raise
        shutil.rmtree(self.run / WORK)
        return report

    def _replace(self, device: torch.device, keeps_stand_in: bool) -> Report:
        if (self.checkpoint / RECORD_FILE).exists():  # a Trainer saves none, so this is the replacement
            return read_record(self.checkpoint / RECORD_FILE)
        if not self.stand_in.exists():
            if not self.converted.exists():
                self._convert_in_child(device)
            report = read_record(self.converted / RECORD_FILE)
            if report.failures():
                return report
            self._add_to_history(report)
            Inventory(locate(self.checkpoint)).copy_others(self.converted)
            self.converted.rename(self.stand_in)
        report = read_record(self.stand_in / RECORD_FILE)
        if self.checkpoint.exists():
            set_aside(self.checkpoint)
        if not keeps_stand_in:
            self.stand_in.rename(self.checkpoint)
        return report

    def _convert_in_child(self, device: torch.device) -> None:
        """In this process, ZeRO 3 would shard each model that is built."""
        command = [sys.executable, "-m", __name__, str(self.run), str(self.step), str(device)]
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCH_VARIABLES)}
        if device.type != "cpu":
            torch.accelerator.empty_cache()
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE) as child:
            code = child.wait()
        if code:
            raise InputError(f"Converting {self.checkpoint} ended with exit code {code}.", "Its message is above.")

    def convert(self, device: torch.device) -> None:
        data = self.inputs / BATCHES_FILE
        options = OPTIONS.model_copy(update={"data": str(data) if data.exists() else None})
        with plain_torch(device):
            source = open_checkpoint(self.checkpoint, "either", config=self.inputs, tokenizer=self.inputs)
            job = Converting(source, options, device, str(self.converted), allows_state_loss=False, param_names=None)
            run_job(job, self.converted, overwrite=False, dry_run=False)

    def _add_to_history(self, report: Report) -> None:
        path = self.converted / TRAINER_STATE
        state = read_json(path, MAX_HISTORY_BYTES)
        if not any(RESCUE_CEILING in entry and entry["step"] == self.step for entry in state["log_history"]):
            state["log_history"].append(rescue_figures(report) | {"epoch": state["epoch"], "step": self.step})
            with replacing(path) as scratch:
                write_json(scratch, state)


def _end_with_the_parent() -> None:
    """Its end closes our input. An orphan would hold the lock that the restart needs."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    try:
        Replacement(Path(sys.argv[1]), int(sys.argv[2])).convert(choose_device(sys.argv[3]))
    except InputError as error:
        sys.exit(f"Error: {error}")
