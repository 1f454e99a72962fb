"""The lines of a training script that must change for the converted model."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..families.architecture import Architecture
from ..formats.parts import SHARDED_OPTIMIZER, SavedParts
from ..results.resumption import SavedBy
from .groups import GuessedGains

_TRAINERS_WATCH = "trainer.add_callback(qkconvert.LogitWatch())"
_KEEP_THE_MODEL = "# Load the model that the run began from, as before, so that the reference model stays the same."
_CONVERTING_WATCH = "trainer.add_callback(qkconvert.LogitWatch(rescue=True))  # needed: it gives that model the norms"
_LOOPS_WATCH = "watch = qkconvert.LogitWatch().start(model, optimizer)  # then watch.step(step, batch) in the loop"
_WATCH_IS_NEEDED = "  # without it, accelerate may skip FSDP's sharded optimizer state"
_FIRST_START = "# A later start must load the newest checkpoint of the continued run, not this one again."


@dataclass(frozen=True)
class Script:
    source: Architecture
    target: Architecture
    saved_by: SavedBy
    resumes: bool
    guessed_gains: GuessedGains | None = None
    is_sharded_by_accelerate: bool = False  # the optimizer is in a distributed checkpoint of FSDP's
    has_reference: bool = False  # its trainer compares with a frozen model, which it loads from the model's own path
    learning_rate: float | None = None  # if that was changed

    @property
    def needs_own_code(self) -> bool:
        return not type(self.target.skeleton).__module__.startswith("transformers.")

    def for_folder(self, out: str) -> list[str]:
        """After `convert`. The run goes on in a folder beside the output, which no Trainer then deletes."""
        run = _quoted(f"{_expanded(out)}-continued")
        resume = f'any(Path({run}).glob("checkpoint-*")) or {_quoted(out)}'  # True once the run has saved
        return self._lines(out, out, run, resume, imports=["from pathlib import Path"])

    def for_run(self, run: str, model: str, checkpoint: str) -> list[str]:
        """After `rescue`, whose output is a run's folder with one checkpoint in it."""
        return self._lines(model, checkpoint, _quoted(run), "True")

    def _lines(self, model: str, checkpoint: str, run: str, resume: str, imports: Sequence[str] = ()) -> list[str]:
        lines = ([_KEEP_THE_MODEL] if self.has_reference else self._loading(model)) + self._freezing()
        if self.saved_by == "trainer":
            lines.append(f"training_args.output_dir = {run}  # before the Trainer is built; spares the old checkpoints")
            lines += [f"training_args.learning_rate = {self.learning_rate:g}"] if self.learning_rate else []
            if not self.resumes:
                return [*lines, _TRAINERS_WATCH, "trainer.train()"]
            watch = _TRAINERS_WATCH + (_WATCH_IS_NEEDED if self.is_sharded_by_accelerate else "")
            watch = _CONVERTING_WATCH if self.has_reference else watch
            return [*lines, *imports, watch, f"trainer.train(resume_from_checkpoint={resume})"]
        if self.learning_rate:
            lines.append(f"# Set the learning rate to {self.learning_rate:g} in your script too.")
        if self.resumes and self.saved_by == "accelerate":
            lines.append(f"accelerator.load_state({_quoted(checkpoint)})")
            lines += _loading_sharded_optimizer(checkpoint) if self.is_sharded_by_accelerate else []
            lines.append(_FIRST_START)
        elif self.resumes:
            lines += [f"# Load the training state from {_quoted(checkpoint)}, as from any checkpoint.", _FIRST_START]
        return [*lines, _LOOPS_WATCH]

    def _freezing(self) -> list[str]:
        """What makes the script agree with the saved groups, however it picks the parameters that it trains."""
        if not (gains := self.guessed_gains):
            return []
        is_gain = '"q_norm" in name or "k_norm" in name' if gains.are_all else f"name in {json.dumps(gains.names)}"
        is_trained = f"name in {json.dumps(gains.trained)}" if 0 < len(gains.trained) < len(gains.names) else None
        return [
            "for name, parameter in model.named_parameters():  # after your own freezing, before the optimizer",
            f"    if {is_gain}:",
            f"        parameter.requires_grad_({is_trained or bool(gains.trained)})",
        ]

    def _loading(self, model: str) -> list[str]:
        trust = ", trust_remote_code=True" if self.needs_own_code else ""
        lines = [f"model = {self.target.task.auto_class}.from_pretrained({_quoted(model)}{trust})"]
        old_layer, new_layer = _layer_class(self.source), _layer_class(self.target)
        if self.source.class_name != self.target.class_name:
            lines.append(f"# Not {self.source.class_name}, which would drop the norms.")
        if old_layer != new_layer:
            lines.append(f"# Under FSDP, wrap {new_layer} in place of {old_layer}.")
        return lines


def has_reference_model(saved: SavedParts) -> bool:
    """Whether a run compares with a frozen model, as DPO, KTO and GRPO do. Its log or its arguments show that."""
    arguments = saved.arguments.fields if saved.arguments else {}
    logged = {key for entry in saved.trainer_state.get("log_history") or [] for key in entry}
    is_stated = any(key.startswith(("ref_model", "precompute_ref")) for key in arguments) and arguments.get("beta")
    return bool(is_stated or logged & {"rewards/chosen", "kl"})


def _loading_sharded_optimizer(checkpoint: str) -> list[str]:
    return [
        "from torch.distributed.checkpoint import load, state_dict  # accelerate may have skipped FSDP's optimizer",
        'saved = {"optimizer": state_dict.get_optimizer_state_dict(model, optimizer.optimizer)}',
        f"load(saved, checkpoint_id={_quoted(f'{checkpoint}/{SHARDED_OPTIMIZER}')})",
        'state_dict.set_optimizer_state_dict(model, optimizer.optimizer, saved["optimizer"])',
    ]


def _layer_class(architecture: Architecture) -> str:
    return type(architecture.layers_of(architecture.skeleton)[0]).__name__


def _expanded(path: str) -> str:
    """Python expands no "~", and "." has no name to add to."""
    expanded = Path(path).expanduser()
    return os.fspath(expanded.resolve() if expanded.name in ("", "..") else expanded)


def _quoted(path: str) -> str:
    return json.dumps(_expanded(path), ensure_ascii=False)
