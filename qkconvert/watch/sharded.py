"""Rescue a run that FSDP or DeepSpeed has sharded: save it, convert that checkpoint, and put the result in its place.

Both fix their parameters when they wrap the model, so the run then stops, and its next start resumes from there.
"""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from ..errors import InputError
from ..families.architecture import Architecture
from ..files import scratch_folder
from ..results.record import RECORD_FILE, Report, read_record
from ..text.data import batch_rows
from ..verbs.patchable import Preprocessors, refuse_adapted, refuse_unsupported
from ..verbs.replicas import all_processes
from .batches import RecentBatches
from .checkpoints import BEFORE_RESCUE
from .parts import unwrapped
from .rescue import OPTIONS, rescue_figures
from .trainer import history_entry

# What tells a process that it is one of a launch.
_LAUNCH_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ACCELERATE_", "FSDP_", "TORCHELASTIC_")
_CHECK_FAILED = 3  # the command's exit code


class CheckpointRescue:
    """Building one checks that it can be done."""

    def __init__(self, model: nn.Module, args: Any, preprocessors: Preprocessors | None) -> None:
        refuse_adapted(model)
        self._model = unwrapped(model)
        self._args = args
        refuse_unsupported(self._model, may_have_norms=True)
        if args.save_only_model:
            raise InputError("A sharded run is rescued through a whole checkpoint.", "Turn save_only_model off.")
        if preprocessors is None:
            remedy = "Give the Trainer one as processing_class."
            raise InputError("A sharded run is rescued through a checkpoint, which needs a tokenizer.", remedy)
        self._preprocessors = preprocessors

    def run(self, batches: RecentBatches, state: Any) -> Report:
        """Every process must call this together, once it has saved. A report with failures leaves the checkpoint."""
        report: Any = None
        with all_processes() as processes:
            with processes.together():
                pass  # every process has now written its part
            with processes.together():
                if processes.is_first:
                    report = self._replace_checkpoint(batches, state)
            return processes.from_first(report)

    def _replace_checkpoint(self, batches: RecentBatches, state: Any) -> Report:
        checkpoint = Path(self._args.output_dir, f"checkpoint-{state.global_step}")
        kept = checkpoint.parent / BEFORE_RESCUE
        kept.mkdir(exist_ok=True)
        with TemporaryDirectory(prefix="rescuing-", dir=kept) as work:
            rescued = Path(work, checkpoint.name)
            self._convert(checkpoint, rescued, batches)
            report = read_record(rescued / RECORD_FILE)
            if not report.failures():
                _add_to_history(rescued, history_entry(state, rescue_figures(report)))
                shutil.rmtree(kept / checkpoint.name, ignore_errors=True)  # from an earlier try at this step
                checkpoint.rename(kept / checkpoint.name)
                rescued.rename(checkpoint)
        return report

    def _convert(self, checkpoint: Path, out: Path, batches: RecentBatches) -> None:
        """In a process of its own, since in this one ZeRO 3 would shard each model that is built."""
        with scratch_folder() as scratch:
            command = [sys.executable, "-m", "qkconvert", str(checkpoint), "--out", str(out), "--max-logit", "auto"]
            command += ["--device", str(self._args.device), *self._inputs(batches, scratch)]
            environment = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCH_VARIABLES)}
            if self._args.device.type != "cpu":
                torch.accelerator.empty_cache()
            code = subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=False).returncode
        if code not in (0, _CHECK_FAILED):
            raise InputError(f"Converting {checkpoint} ended with exit code {code}.", "Its message is above.")

    def _inputs(self, batches: RecentBatches, scratch: Path) -> list[str]:
        """Write what a sharded checkpoint lacks, and return the flags that name it."""
        config = config_to_save(self._model)
        config.save_pretrained(scratch)
        (self._preprocessors.processor or self._preprocessors.tokenizer).save_pretrained(scratch)
        flags = ["--config", str(scratch), "--tokenizer", str(scratch)]
        if enough := batches.if_enough(Architecture(config), OPTIONS, self._preprocessors):
            rows = [json.dumps({"input_ids": row.ids.tolist()}) for row in batch_rows(enough)]
            data = scratch / "recent-batches.jsonl"
            data.write_text("\n".join(rows), encoding="utf-8")
            flags += ["--data", str(data)]
        return flags


def config_to_save(model: nn.Module) -> Any:
    """The model's config, naming its own class and not the subclass that FSDP has put in its place."""
    config = copy.deepcopy(unwrapped(model).config)
    config.architectures = [type(unwrapped(model)).__name__.removeprefix("FSDP")]
    return config


def _add_to_history(checkpoint: Path, entry: dict[str, float]) -> None:
    path = checkpoint / TRAINER_STATE_NAME
    state = TrainerState.load_from_json(path)
    state.log_history.append(entry)
    state.save_to_json(path)
