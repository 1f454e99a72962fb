"""The training state that lies beside a checkpoint's weights: what there is, what can be carried, and writing it."""

import re
import shutil
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ..checkpoint.folder import Checkpoint
from ..checkpoint.training_state import CannotCarry
from ..engine.conversion import Converted
from ..families.architecture import Architecture
from ..files import read_json, write_json
from ..results.resumption import Resumption, SavedBy
from .carry import Carry, Hints
from .formats import Format
from .formats.torch_optim import FsdpSharded, TorchSave
from .formats.zero import Zero
from .param_mapping import ParamMapping
from .script import script_lines
from .weights import read_state_dict, resume_files, write_resume_files

TRAINER_STATE = "trainer_state.json"
_MAX_HISTORY_BYTES = 2**30  # that file may log every step of a run
_OPTIMIZERS = ("optimizer.pt", "optimizer.bin", "optimizer_0")
_COPIED = {  # these say nothing of the parameters, so they are not even opened
    "schedule": r"scheduler\.(pt|bin)",
    "loss scale": r"scaler\.pt",
    "random state": r"rng_state(_\d+)?\.pth|random_states_\d+\.pkl",
    "data loader": r"(sampler|dl_state_dict)(_\d+)?\.bin",
    "registered objects": r"custom_checkpoint_\d+\.pkl",
}
_DEEPSPEED = r".*_(optim|model)_states\.pt"
_LEFT = r"([^/]*optim[^/]*|scheduler_\d+|(pytorch_)?model_\d+)\.(pt|pth|bin|safetensors)|optimizer_\d+/\.metadata"
_DECAYED = (
    "The optimizer decays the model's norms, so it will decay the new gains too, which flattens attention. To "
    "spare them, load the checkpoint in your script and call qkconvert.patch(..., optimizer=optimizer) instead."
)
_CUSTOM = (
    "The objects registered with accelerate are copied as they are. If one holds weights, as an EMA does, reset it."
)


class SavedRun:
    """What transformers' Trainer, accelerate's `save_state` or a script's own `torch.save` left in a folder."""

    def __init__(self, source: Checkpoint, target: Architecture, out: str) -> None:
        self._source, self._target, self._out, self._folder = source, target, out, source.location.folder
        self._entries = {file.partition("/")[0] for file in source.location.sizes}
        self._optimizer_file = next((name for name in _OPTIMIZERS if name in self._entries), None)
        self._mapping = ParamMapping(source.architecture, target)
        self._format: Format | None = None
        self._carry: Carry | None = None
        self.warnings: list[str] = []
        self.exists = bool(self._optimizer_file or self._files(_DEEPSPEED) or self._files(_COPIED["random state"]))
        if self.exists and source.location.repo:  # several times the model, which few who name a repository want
            self.exists = False
            self.warnings.append("The training state on the hub is left there. To carry it, convert a downloaded copy.")
        elif self.exists or (TRAINER_STATE in self._entries and not source.location.repo and self._is_unfinished):
            self.exists = True
            self._look_at_optimizer()

    @property
    def disk_bytes(self) -> int:
        """What `write_state` and `write_weights` add to the output."""
        small = sum(self._source.location.sizes[file] for file in self._copied())
        copies = len(resume_files(self._entries, self._saved_by)) if self.exists else 0
        return small + sum(self._tensor_bytes()) + copies * self._source.weights.nbytes

    @property
    def memory_bytes(self) -> int:
        return 3 * max(self._tensor_bytes(), default=0)  # as it is read, changed and written

    def write_state(self, folder: Path, converted: Converted) -> None:
        self._write_counters(folder)
        if self._format and self._carry:
            self._format.write(self._carry.apply(converted), folder)

    def copy_state(self, written: Path, folder: Path) -> None:
        """From a folder that `write_state` filled."""
        self._write_counters(folder)
        if self._carry and (name := self._optimizer_file):
            (shutil.copytree if (written / name).is_dir() else shutil.copyfile)(written / name, folder / name)

    def write_weights(self, folder: Path) -> None:
        """The copies that FSDP and accelerate resume from. Call this once the ordinary files are written."""
        if self.exists:
            write_resume_files(folder, resume_files(self._entries, self._saved_by), self._source, self._target)

    def summary(self) -> Resumption | None:
        if not self.exists:
            return None
        carried = ["step and place in the data"] * (self._saved_by == "trainer")
        carried += ["optimizer's moments"] * bool(self._carry and self._carry.outcome.carried)
        carried += [part for part, pattern in _COPIED.items() if self._files(pattern)]
        return Resumption(
            saved_by=self._saved_by,
            step=self._step,
            carried=[part for part in carried if self._carry or part != "schedule"],
            script=script_lines(self._source.architecture, self._target, self._out, self._saved_by, self._can_resume),
        )

    def _look_at_optimizer(self) -> None:
        try:
            self._format = self._find_format()
            self._carry = Carry(self._format.read(), self._mapping, Hints(self._folder))
            for restart in self._carry.outcome.restarts:
                self.warnings.append(
                    f"The optimizer's moments will start afresh: {restart.cause}. The rest is carried. {restart.remedy}"
                )
            if self._carry.outcome.decays_gains:
                self.warnings.append(_DECAYED)
        except CannotCarry as error:
            then = "the run can't be resumed"
            if self._can_resume and self._saved_by == "trainer":
                then = "a resumed Trainer will start it and the learning rate's schedule from the beginning"
            self.warnings.append(f"The optimizer is not carried, so {then}: {error.cause}. {error.remedy}")
        if left := [file for file in self._files(_LEFT) if file.partition("/")[0] != self._optimizer_file]:
            self.warnings.append(f"These are not carried: {', '.join(left[:8])}. Copy any that are another model's.")
        if self._files(_COPIED["registered objects"]):
            self.warnings.append(_CUSTOM)

    def _find_format(self) -> Format:
        if self._optimizer_file:
            path = self._folder / self._optimizer_file
            return TorchSave(path) if path.suffix else FsdpSharded(path)
        if self._files(_DEEPSPEED):
            return Zero(self._source.location, partial(read_state_dict, source=self._source, target=self._target))
        raise CannotCarry(f"the checkpoint has none of {', '.join(_OPTIMIZERS)}", "If another has, convert that one.")

    def _write_counters(self, folder: Path) -> None:
        for file in self._copied():
            shutil.copyfile(self._folder / file, folder / file)
        if self.exists and self._saved_by == "trainer":
            # Or load_best_model_at_end would put the source's q and k under the new norms.
            forgotten = {key: None for key in self._trainer_state if key.startswith("best_")}
            write_json(folder / TRAINER_STATE, self._trainer_state | forgotten)

    def _files(self, pattern: str) -> list[str]:
        return [file for file in self._source.location.sizes if re.fullmatch(pattern, file)]

    def _copied(self) -> list[str]:
        return self._files("|".join(_COPIED.values())) if self.exists else []

    def _tensor_bytes(self) -> list[int]:
        return self._carry.tensor_bytes() if self._carry else []

    @cached_property
    def _trainer_state(self) -> dict[str, Any]:
        return read_json(self._folder / TRAINER_STATE, _MAX_HISTORY_BYTES) if TRAINER_STATE in self._entries else {}

    @property
    def _step(self) -> int | None:
        step = self._trainer_state.get("global_step")
        return step if isinstance(step, int) else None

    @property
    def _is_unfinished(self) -> bool:
        """A finished model is often saved with its log."""
        last = self._trainer_state.get("max_steps")
        return isinstance(last, int) and 0 < (self._step or 0) < last

    @property
    def _saved_by(self) -> SavedBy:
        if TRAINER_STATE in self._entries:
            return "trainer"
        return "accelerate" if self._files(r"random_states_\d+\.pkl") else "script"

    @property
    def _can_resume(self) -> bool:
        return bool(self._carry) or (self._saved_by == "trainer" and not self._files(_DEEPSPEED))
