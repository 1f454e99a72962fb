"""Carry a checkpoint's training state over to the converted model: what can be, what would be lost, and writing it."""

import re
import shutil
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple

from ..checkpoint.folder import Checkpoint, Name
from ..checkpoint.saves import OTHER_MODEL
from ..checkpoint.training_state import CannotCarry, TrainingState
from ..engine.conversion import Converted
from ..errors import InputError
from ..families.architecture import Architecture
from ..files import write_json
from ..results.resumption import PART_NAMES, Lost, Part, Resumption
from .carry import Carry, Hints
from .contents import TRAINER_STATE, Contents
from .formats import Format
from .formats.saves import UNKNOWN_COPY, Saves
from .formats.zero.checkpoint import Zero
from .names_file import recorded_names
from .param_mapping import ParamMapping
from .script import Script
from .weights import read_state_dict, write_for_accelerate

ACCEPT_FLAG = "--allow-state-loss"
# Without any other part, a trainer could resume from the rest wrongly and say nothing. Then none of it is written.
_DISPENSABLE: set[Part] = {"random_state", "loss_scale", "data_loader", "weight_copies"}
_STATE_ON_THE_HUB = re.compile(r"optimizer(\.pt|\.bin|_0/.*)|.*_optim_states\.pt")
_DECAYED = (
    "The optimizer decays the model's norms, so it will decay the new gains too, which flattens attention. To "
    "spare them, load the checkpoint in your script and call qkconvert.patch(..., optimizer=optimizer) instead."
)


class _Plan(NamedTuple):
    saves: Saves
    format: Format | None  # of the optimizers, unless they lie in the saves
    state: TrainingState
    carry: Carry


class SavedRun:
    """The plan for the state beside a checkpoint's weights. Making it reads no large tensor."""

    def __init__(
        self, source: Checkpoint, target: Architecture, out: str, heals: bool = False, names_file: Name | None = None
    ) -> None:
        self._names_file = None if names_file is None else Path(names_file).expanduser()
        self._source, self._target, self._out = source, target, out
        self._mapping = ParamMapping(source.architecture, target)
        self._state_dict_in = partial(read_state_dict, source=source, target=target)
        self._plan: _Plan | None = None
        self.lost: list[Lost] = []
        is_left = source.location.repo or source.adapter  # it is many times the model, or belongs to LoRA's weights
        self._contents = None if is_left else Contents(source.location)
        self.exists = bool(self._contents and self._contents.is_of_a_run)
        if self._contents and self._contents.has_state:
            self._plan = self._make_plan(self._contents, heals)

    @property
    def resumes(self) -> bool:
        """Whether the output will be a checkpoint, and not the model alone."""
        return self._plan is not None

    @property
    def step(self) -> int | None:
        stated = self._contents.step if self._contents else None
        if stated is None and self._plan and self._plan.format:
            return self._plan.format.step
        return stated

    @property
    def state(self) -> TrainingState:
        """The source's, as far as it is carried."""
        return self._plan.state if self._plan else TrainingState([])

    @property
    def warnings(self) -> list[str]:
        warnings = [f"This loses the {lost.what}: {lost.cause}. {lost.remedy}" for lost in self.lost]
        if self._source.location.repo and any(map(_STATE_ON_THE_HUB.fullmatch, self._source.location.sizes)):
            warnings.append("The training state on the hub is left there. To carry it, convert a downloaded copy.")
        if not self._plan:
            return warnings
        if self._plan.carry.outcome.decays_gains:
            warnings.append(_DECAYED)
        if best := self._best_checkpoint():
            warnings.append(
                f"The run's best checkpoint, {best}, has no norms, so the resumed Trainer won't count it as its best. "
                "Resume with the new output_dir that is printed at the end, where save_total_limit can't delete it."
            )
        return warnings

    def refuse_losses(self) -> None:
        if not self.lost:
            return
        causes = " ".join(f"This would lose the {lost.what}: {lost.cause}. {lost.remedy}" for lost in self.lost)
        rest = "to carry the rest" if self.resumes else "to convert the model alone"
        raise InputError(causes, f"Or pass {ACCEPT_FLAG} {rest}.")

    @property
    def disk_bytes(self) -> int:
        """What `write_state` adds to the output."""
        if not self._contents or not self._plan:
            return 0
        files = self._contents.rewritten_files()
        stored = sum(self._source.location.sizes[file] for file in files)
        if self._plan.format:
            return stored + self._plan.format.disk_bytes
        return stored + (self._source.weights.nbytes if self._needs_pickle else 0)

    @property
    def memory_bytes(self) -> int:
        sizes = self._plan.carry.tensor_bytes() if self._plan else []
        return 3 * max(sizes, default=0)  # as it is read, changed and written

    def summary(self) -> Resumption | None:
        if not self._contents or not self.exists:
            return None
        parts = self._parts(self._contents)
        return Resumption(
            saved_by=self._contents.saved_by,
            step=self.step,
            carried=[PART_NAMES[part] for part in parts],
            script=self.script.for_folder(self._out),
            parts=parts,
            optimizers=self._plan.carry.outcome.optimizers if self._plan else [],
            lost=self.lost,
        )

    @property
    def script(self) -> Script:
        saved_by = self._contents.saved_by if self._contents else "script"
        gains = self._plan.carry.outcome.guessed_gains if self._plan else None
        is_sharded = "optimizer_0/.metadata" in self._source.location.sizes
        return Script(self._source.architecture, self._target, saved_by, self.resumes, gains, is_sharded)

    def write_state(self, folder: Path, converted: Converted) -> None:
        """Call this once `folder` holds the converted weights."""
        if not self._plan:
            return
        state = self._plan.carry.apply(converted)
        if self._plan.format:
            self._plan.saves.write([], converted, folder)  # first, since the format may write the schedule again
            self._plan.format.write(state, folder)
        else:
            self._plan.saves.write(state.optimizers, converted, folder)
        self._write_the_rest(folder)

    def copy_state(self, written: Path, folder: Path) -> None:
        """From a folder that `write_state` filled, to one that holds the same model after healing."""
        if self._plan:
            self._plan.saves.copy(written, folder)
            self._write_the_rest(folder)

    def _make_plan(self, contents: Contents, heals: bool) -> _Plan | None:
        self.lost += contents.damage
        if any(lost.part not in _DISPENSABLE for lost in self.lost):
            return None
        try:
            plan = self._plan_optimizers(contents)
            outcome = plan.carry.outcome
            if heals and (outcome.masters or outcome.holds_weights or plan.format):
                cause = "healing changes every weight, and the first step would bring back the optimizer's copy"
                raise CannotCarry(cause, "Leave out --heal and --recipe.")
        except CannotCarry as error:
            self.lost.append(Lost(part="optimizer", cause=error.cause, remedy=error.remedy))
            return None
        for restart in plan.carry.outcome.restarts:
            lost = Lost(part="optimizer", cause=restart.cause, remedy=restart.remedy, parameters=restart.names)
            self.lost.append(lost)
        for save in plan.saves.left_out:
            remedy = "If they are something else, copy that file to the output yourself."
            self.lost.append(Lost(part="weight_copies", cause=f"{save.name} {UNKNOWN_COPY}", remedy=remedy))
        return plan

    def _plan_optimizers(self, contents: Contents) -> _Plan:
        if contents.deepspeed_files:
            return self._plan_with(contents, optimizers=0)
        try:
            return self._plan_with(contents, optimizers=None)
        except CannotCarry:
            if not any(map(OTHER_MODEL.fullmatch, contents.location.sizes)):
                raise
        return self._plan_with(contents, optimizers=1)  # the later ones are then the other models'

    def _plan_with(self, contents: Contents, optimizers: int | None) -> _Plan:
        saves = Saves(contents.saves, self._source, self._mapping, self._state_dict_in, optimizers)
        own_format = Zero(contents.location, self._state_dict_in) if contents.deepspeed_files else None
        try:
            state = (own_format or saves).read()
        except InputError as error:
            raise CannotCarry(error.cause.rstrip("."), error.remedy) from error
        hints = Hints(contents.location.folder, self._names_file, recorded_names(contents.trainer_state))
        return _Plan(saves, own_format, state, Carry(state, self._mapping, hints))

    def _parts(self, contents: Contents) -> list[Part]:
        if not self._plan:
            return []
        saves, outcome = self._plan.saves, self._plan.carry.outcome
        parts = contents.parts(left_out=[save.file for save in saves.left_out])
        if outcome.carried or (self._plan.state.optimizers and not outcome.restarts):
            parts.add("optimizer")
        if self._plan.format:
            parts |= self._plan.format.parts()
        if outcome.masters:
            parts.add("master_weights")
        if saves.holds_copies or (saves.holds_model and not parts):  # the latter: a checkpoint of the weights alone
            parts.add("weight_copies")
        parts -= {lost.part for lost in contents.damage if lost.part == "random_state"}  # some ranks' is none
        return [part for part in PART_NAMES if part in parts]

    @property
    def _needs_pickle(self) -> bool:
        if not self._plan or not self._contents or self._contents.saved_by != "accelerate":
            return False
        return not self._plan.format and not self._plan.saves.holds_model

    def _best_checkpoint(self) -> str | None:
        """Its name, unless the output is the first checkpoint of another run."""
        if not self._contents or PurePath(self._out).name == f"checkpoint-{self._contents.step}":
            return None
        best = self._contents.trainer_state.get("best_model_checkpoint")
        return PurePath(best).name if isinstance(best, str) else None

    def _write_the_rest(self, folder: Path) -> None:
        assert self._contents
        if self._needs_pickle:
            write_for_accelerate(folder, self._state_dict_in(folder))
        for file in self._contents.opaque:
            shutil.copyfile(self._source.location.fetch(file), folder / file)
        if state := self._contents.trainer_state:
            # Or load_best_model_at_end would put the source's q and k under the new norms.
            forgotten = {key: None for key in state if key.startswith("best_")}
            write_json(folder / TRAINER_STATE, state | forgotten)
