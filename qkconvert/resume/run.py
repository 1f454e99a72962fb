"""Carry a checkpoint's training state over to the converted model: what can be, what would be lost, and writing it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path, PurePath
from typing import NamedTuple

from ..checkpoint.checkpoint import Checkpoint, Name
from ..checkpoint.inventory import FileRole, Inventory
from ..checkpoint.weights import stored_weights
from ..engine.conversion import Converted
from ..errors import InputError
from ..families.architecture import Architecture
from ..files import write_json
from ..formats.format import CannotCarry, Format, OptimizerState, TrainingState
from ..formats.parts import TRAINER_STATE, SavedParts, has_optimizer_files
from ..formats.pretrained import entry_file, remove_shards, write_for_accelerate, write_shards
from ..lazy import total_bytes
from ..location import locate
from ..results.resumption import PART_NAMES, Lost, Part, Resumption
from .carry import NameHints, StateConversion
from .names_file import recorded_names
from .param_mapping import ParamMapping
from .rates import with_rates_scaled
from .script import Script, has_reference_model
from .weight_copies import WeightCopies
from .weights import holds_model, in_place_of, read_state_dict, saved_prefix, with_saved_prefix

ACCEPT_FLAG = "--allow-state-loss"
# Without any other part, a trainer could resume from the rest wrongly and say nothing. Then none of it is written.
_DISPENSABLE: set[Part] = {"random_state", "loss_scale", "data_loader", "weight_copies"}
_UNKNOWN_COPY = "holds matrices of the shape of q or k that are not a copy of the model that we know"
_DECAYED = (
    "The optimizer decays the model's norms, so it will decay the new gains too, which flattens attention. To "
    "spare them, load the checkpoint in your script and call qkconvert.patch(..., optimizer=optimizer) instead."
)


class _Plan(NamedTuple):
    states: dict[Format, TrainingState]  # the first has the model's optimizers
    carry: StateConversion
    copies: dict[str, WeightCopies]  # of the weights, among each file's other contents
    left_out: list[str]  # files that may hold the old q and k


class SavedRun:
    """The plan for the state beside a checkpoint's weights. Making it reads no large tensor."""

    def __init__(
        self, source: Checkpoint, target: Architecture, heals: bool = False, names_file: Name | None = None
    ) -> None:
        self._names_file = None if names_file is None else Path(names_file).expanduser()
        self._source, self._target = source, target
        self._mapping = ParamMapping(source.architecture, target)
        self._plan: _Plan | None = None
        self.lost: list[Lost] = []
        is_left = source.location.repo or source.adapter  # it is many times the model, or belongs to LoRA's weights
        self._saved = None if is_left else source.inventory.parts
        self.exists = bool(self._saved and self._saved.is_of_a_run)
        if self._saved and self._saved.has_state:
            self._plan = self._make_plan(self._saved, heals)

    @property
    def resumes(self) -> bool:
        """Whether the output will be a checkpoint, and not the model alone."""
        return self._plan is not None

    @property
    def step(self) -> int | None:
        stated = [each.step for each in (self._saved, *self._formats) if each]
        return next((step for step in stated if step is not None), None)

    @property
    def optimizers(self) -> list[OptimizerState]:
        """The source's, as far as they are carried."""
        return [each for state in self._plan.states.values() for each in state.optimizers] if self._plan else []

    @property
    def warnings(self) -> list[str]:
        warnings = [f"This loses the {lost.what}: {lost.cause}. {lost.remedy}" for lost in self.lost]
        if self._source.location.repo and has_optimizer_files(self._source.location):
            warnings.append("The training state on the hub is left there. To carry it, convert a downloaded copy.")
        if self._plan and self._plan.carry.outcome.decays_gains:
            warnings.append(_DECAYED)
        return warnings

    @property
    def best_checkpoint(self) -> str | None:
        """The name of the one that the Trainer counts as its best, and won't after resuming."""
        best = self._saved.trainer_state.get("best_model_checkpoint") if self._saved and self._plan else None
        return PurePath(best).name if isinstance(best, str) else None

    def refuse_losses(self) -> None:
        if not self.lost:
            return
        causes = " ".join(f"This would lose the {lost.what}: {lost.cause}. {lost.remedy}" for lost in self.lost)
        rest = "to carry the rest" if self.resumes else "to convert the model alone"
        raise InputError(causes, f"Or pass {ACCEPT_FLAG} {rest}.")

    @property
    def disk_bytes(self) -> int:
        """What `write_state` adds to the output."""
        if not self._plan or not self._saved:
            return 0
        kept = sum(self._source.location.sizes[file] for file in self._source.inventory.files(FileRole.OTHER))
        pickled = total_bytes(self._source.weights) if _needs_pickle(self._saved, self._plan.states.values()) else 0
        return kept + pickled + sum(each.disk_bytes for each in self._formats)

    @property
    def memory_bytes(self) -> int:
        sizes = self._plan.carry.tensor_bytes() if self._plan else []
        return 3 * max(sizes, default=0)  # as it is read, changed and written

    def summary(self, out: str) -> Resumption | None:
        if not self._saved or not self.exists:
            return None
        parts = self._parts(self._saved)
        return Resumption(
            saved_by=self._saved.saved_by,
            step=self.step,
            carried=[PART_NAMES[part] for part in parts],
            script=self.script.for_folder(out),
            parts=parts,
            optimizers=self._plan.carry.outcome.optimizers if self._plan else [],
            lost=self.lost,
            has_reference=self.script.has_reference,
        )

    @property
    def script(self) -> Script:
        saved = self._saved
        return Script(
            self._source.architecture,
            self._target,
            saved_by=saved.saved_by if saved else "trainer" if self._source.adapter else "script",
            resumes=self.resumes,
            guessed_gains=self._plan.carry.outcome.guessed_gains if self._plan else None,
            is_sharded_by_accelerate=bool(saved and saved.is_sharded_by_accelerate),
            has_reference=bool(saved and self.resumes and has_reference_model(saved)),
        )

    def write_state(self, folder: Path, converted: Converted, rate_factor: float = 1) -> None:
        """Call this once `folder` holds the converted weights."""
        if not self._plan:
            return
        (first, _), *others = self._plan.states.items()
        states = dict(others) | {first: self._plan.carry.apply(converted)}  # last, as it may write the schedule again
        for each, state in states.items():
            copies = {file: self._plan.copies[file] for file in state.others if self._plan.copies[file].count}
            state = replace(state, others=state.others | {file: own.apply(converted) for file, own in copies.items()})
            states[each] = state if rate_factor == 1 else with_rates_scaled(state, rate_factor)
        _write(states, self._source, self._target, folder)

    def restore_prefix(self, model: Path, checkpoint: Path) -> None:
        """Where a module holds the model, the Trainer loads the weights under that module's names, and skips others."""
        is_trainers = self._saved and self._saved.saved_by == "trainer" and entry_file(self._source.location)
        if is_trainers and saved_prefix(self._source):
            remove_shards(checkpoint)  # first, since they are links to those that are read
            tensors = stored_weights(Inventory(locate(model)), self._target.name_of).tensors
            write_shards(checkpoint, with_saved_prefix(tensors, self._source))

    def _make_plan(self, saved: SavedParts, heals: bool) -> _Plan | None:
        self.lost += saved.damage
        if any(lost.part not in _DISPENSABLE for lost in self.lost):
            return None
        try:
            plan = self._plan_optimizers(saved)
            outcome = plan.carry.outcome
            if heals and (outcome.masters or outcome.holds_weights or any(each.keeps_masters for each in plan.states)):
                cause = "healing changes every weight, and the first step would bring back the optimizer's copy"
                raise CannotCarry(cause, "Leave out --heal and --recipe.")
        except CannotCarry as error:
            self.lost.append(Lost(part="optimizer", cause=error.cause, remedy=error.remedy))
            return None
        for restart in plan.carry.outcome.restarts:
            lost = Lost(part="optimizer", cause=restart.cause, remedy=restart.remedy, parameters=restart.names)
            self.lost.append(lost)
        for file in plan.left_out:
            remedy = "If they are something else, copy that file to the output yourself."
            self.lost.append(Lost(part="weight_copies", cause=f"{file} {_UNKNOWN_COPY}", remedy=remedy))
        return plan

    def _plan_optimizers(self, saved: SavedParts) -> _Plan:
        try:
            return self._plan_with(saved, optimizers=None)
        except CannotCarry:
            if not saved.has_other_models:
                raise
        return self._plan_with(saved, optimizers=1)  # the later ones are then the other models'

    def _plan_with(self, saved: SavedParts, optimizers: int | None) -> _Plan:
        states: dict[Format, TrainingState] = {}
        copies, left_out = dict[str, WeightCopies](), []
        for each in self._source.inventory.formats:
            try:
                state = each.state(partial(holds_model, source=self._source), 0 if states else optimizers)
            except InputError as error:
                raise CannotCarry(error.cause.rstrip("."), error.remedy) from error
            copies |= {file: WeightCopies(content, self._mapping) for file, content in state.others.items()}
            left_out += [file for file in state.others if copies[file].has_others]
            if needed := [file for file in state.others if file in left_out and file not in state.separate]:
                raise CannotCarry(f"{needed[0]} {_UNKNOWN_COPY}", "Save the checkpoint again without them.")
            states[each] = replace(state, others={file: c for file, c in state.others.items() if file not in left_out})
        hints = NameHints(saved.location.folder, self._names_file, recorded_names(saved.trainer_state))
        return _Plan(states, StateConversion(next(iter(states.values())), self._mapping, hints), copies, left_out)

    def _parts(self, saved: SavedParts) -> list[Part]:
        if not (plan := self._plan):
            return []
        outcome = plan.carry.outcome
        parts = saved.parts(plan.left_out).union(*(each.parts() for each in self._formats))
        if outcome.carried or (self.optimizers and not outcome.restarts):
            parts.add("optimizer")
        if outcome.masters:
            parts.add("master_weights")
        has_copies = any(own.count for file, own in plan.copies.items() if file not in plan.left_out)
        is_weights_alone = not parts and any(state.models for state in plan.states.values())
        if has_copies or is_weights_alone:
            parts.add("weight_copies")
        parts -= {lost.part for lost in saved.damage if lost.part == "random_state"}  # some ranks' is none
        return [part for part in PART_NAMES if part in parts]

    @property
    def _formats(self) -> list[Format]:
        return list(self._plan.states) if self._plan else []


def copy_state(student: Checkpoint, folder: Path) -> None:
    """From a converted checkpoint, to a folder that holds the same model after healing."""
    is_the_model = partial(holds_model, source=student)
    states = {each: each.state(is_the_model, optimizers=0) for each in student.inventory.formats}
    _write(states, student, student.architecture, folder)


def _write(states: dict[Format, TrainingState], source: Checkpoint, target: Architecture, folder: Path) -> None:
    """Each format's files, with the model that `folder` holds, and then all that is only copied."""
    model = cache(partial(read_state_dict, folder, source, target))
    for each, state in states.items():
        models = {place: in_place_of(saved, model(), source.architecture) for place, saved in state.models.items()}
        each.write(replace(state, models=models), folder)
    saved = source.inventory.parts
    if _needs_pickle(saved, states.values()):
        write_for_accelerate(folder, with_saved_prefix(model(), source))
    source.location.copy(saved.unread, folder)
    if saved.trainer_state:
        # Or load_best_model_at_end would put the source's q and k under the new norms.
        forgotten = {key: None for key in saved.trainer_state if key.startswith("best_")}
        write_json(folder / TRAINER_STATE, saved.trainer_state | forgotten)


def _needs_pickle(saved: SavedParts, states: Iterable[TrainingState]) -> bool:
    return saved.saved_by == "accelerate" and not any(state.models for state in states)
