"""What a training checkpoint holds beside its model: who saved it, which parts, and which of those are damaged."""

import re
from collections.abc import Container
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import MAX_HISTORY_BYTES, read_json
from ..lazy import Lazy
from ..location import Location
from ..records import Record
from ..results.resumption import Lost, Part, SavedBy
from .pickles.reader import read_pickle
from .saves.format import Saves
from .saves.save import OTHER_MODEL, Save, is_distributed

TRAINER_STATE = "trainer_state.json"
SHARDED_OPTIMIZER = "optimizer_0"  # the folder in which accelerate saves FSDP's
_ARGUMENTS = "training_args.bin"
GATHER_RANKS = "Copy the files of every node into that folder, or use an earlier checkpoint."
_RESTORE = "Restore the file, or use an earlier checkpoint."

# By words in the name of a file, or of a key in a script's own dict.
_PARTS: dict[Part, str] = {
    "schedule": r"sched",
    "optimizer": r"optim|(?<![a-z])opt(?![a-z])",
    "loss_scale": r"scaler",
    "random_state": r"rng|random",
    "data_loader": r"sampler|loader|dl_state",
    "step": r"^(global_?)?steps?$|^iter(ation|_num)?$|^epoch$|^train(er|ing)?_state$",
}
# "checkpoint-900", "global_step900", "iter_0000900", "epoch=2-step=900.ckpt", "ep2-ba900-rank0.pt", or just "900".
STEP_IN_NAME = re.compile(
    r"(?<![a-z])(?:step|ba|batch|iter|iteration|checkpoint|ckpt)[-_=]?(\d+)|^(\d+)$", re.IGNORECASE
)
_EPOCH_IN_NAME = re.compile(r"(?<![a-z])ep(?:och)?[-_=]?(\d+)", re.IGNORECASE)
_TRAINERS_FILES = (
    *("optimizer", "scheduler", "scaler", "rng_state", "random_states"),
    *("training_args", "sampler", "dl_state_dict", "custom_checkpoint"),
)
_STEP_KEYS = ("global_step", "step", "iteration", "iter_num")
_NAMED_AS_STATE = re.compile(r"ckpt|checkpoint|state|fsdp|ema")
_OPTIMIZER_FILE = re.compile(r"optimizer(\.pt|\.bin|_0/.+)|.*_optim_states\.pt")
_ACCELERATES_RANDOM_STATE = re.compile(r"random_states_\d+\.pkl")
_TRAINERS_RANDOM_STATE = re.compile(r"rng_state(_\d+)?\.pth")
_RANKS_RANDOM_STATE = re.compile(r"(?P<name>rng_state|random_states)_(?P<rank>\d+)\.(?P<suffix>pth|pkl)")
_RANKS_STATE = re.compile(r"(?:zero_pp_rank_|/__)(\d+)_")  # of ZeRO, or "optimizer_0/__3_0.distcp"
_NOTES = re.compile(r"(?!tokeniz)[^/]*(state|meta|step|progress|rng|loader|sched)[^/]*\.(json|txt|ya?ml|npy)")
_UNREAD_WEIGHTS = re.compile(r"(.*[/_-])?ema([/_.-].*)?\.?safetensors")


class SavedParts:
    """Making it reads each save's structure, and none of its large tensors."""

    def __init__(self, saves: Saves, has_own_optimizer: bool) -> None:
        """`has_own_optimizer` says that another format, such as DeepSpeed's, has the optimizer."""
        self.location, self._has_own_optimizer = saves.location, has_own_optimizer
        self.saved_by = self._saver()
        self.saves = saves.readable
        self.unread: list[str] = []  # state that is known by its name alone
        self.damage: list[Lost] = []
        self.trainer_state: dict[str, Any] = {}
        for file in saves.names:
            if isinstance(error := saves.read(file), InputError):
                self._note_unreadable(file, error)
        self._list_other_files()
        self.has_state = self._has_state()
        if self.saved_by == "trainer":
            self._read_trainer_state()
        if self.has_state:
            self._look_for_gaps()

    @property
    def is_of_a_run(self) -> bool:
        """Also true of a checkpoint with only weights. A finished model is often saved with its log, and is not."""
        last = self.trainer_state.get("max_steps")
        return self.has_state or (isinstance(last, int) and 0 < (self.step or 0) < last)

    @property
    def step(self) -> int | None:
        if self.saved_by == "trainer":
            return _as_step(self.trainer_state.get("global_step"))
        if self.saved_by == "accelerate":  # its "step" counts accumulated batches
            return None
        for entries in self._own_dicts():
            for key in _STEP_KEYS:
                if (step := _as_step(entries.get(key))) is not None:
                    return step
        return None

    @cached_property
    def arguments(self) -> Record | None:
        return trainers_arguments(self.location.folder)

    @property
    def has_other_models(self) -> bool:
        return any(map(OTHER_MODEL.fullmatch, self.location.sizes))

    @property
    def is_sharded_by_accelerate(self) -> bool:
        """Whether the optimizer is in a distributed checkpoint of FSDP's."""
        return f"{SHARDED_OPTIMIZER}/.metadata" in self.location.sizes

    def parts(self, left_out: Container[str] = ()) -> set[Part]:
        """All that is whole, but for the optimizers, the weights and the files that are `left_out`."""
        parts: set[Part] = {"step", "data_loader"} if self.saved_by == "trainer" else set()
        for file in self.unread:
            parts.add("other_models" if OTHER_MODEL.fullmatch(file) else part_named(file))
        for save in self.saves:
            if save.file in left_out:
                continue
            if any(map(save.is_reference, save.state_dicts)):
                parts.add("other_models")
            if not save.optimizers and not save.state_dicts and not is_distributed(save.file):
                parts.add(part_named(save.file))
            else:
                parts.update(map(part_named, _other_keys(save)))
        return parts - {"optimizer"}

    def _own_dicts(self) -> list[dict[Any, Any]]:
        """The dicts in which a script may note its step, from the outside in."""
        dicts = [save.content for save in self.saves if isinstance(save.content, dict)]
        for outer in dicts:  # which grows
            for key, value in outer.items():
                if isinstance(value, dict) and part_named(str(key)) in ("step", "other") and len(dicts) < 100:
                    dicts.append(value)
        return dicts

    def _saver(self) -> SavedBy:
        files = self.location.sizes
        if TRAINER_STATE in files or _ARGUMENTS in files:
            return "trainer"
        if any(map(_TRAINERS_RANDOM_STATE.fullmatch, files)) and self.location.folder.name.startswith("checkpoint-"):
            return "trainer"
        return "accelerate" if any(map(_ACCELERATES_RANDOM_STATE.fullmatch, files)) else "script"

    def _note_unreadable(self, file: str, error: InputError) -> None:
        part = part_named(file)
        is_plain_pickle = file.endswith(".pkl") and not self._starts_as_zip(file) and self.saved_by == "script"
        if not is_plain_pickle and (part != "other" or is_distributed(file) or _NAMED_AS_STATE.search(file)):
            self.damage.append(Lost(part=part, cause=self._short(error.cause), remedy=error.remedy))
        else:
            self.unread.append(file)

    def _starts_as_zip(self, file: str) -> bool:
        with self.location.fetch(file).open("rb") as stream:
            return stream.read(2) == b"PK"

    def _short(self, cause: str) -> str:
        return cause.replace(f"{self.location.folder}/", "").rstrip(".")

    def _list_other_files(self) -> None:
        for file in self.location.sizes:
            is_other_model = OTHER_MODEL.fullmatch(file) and file.endswith(".safetensors")
            is_own_note = file != TRAINER_STATE and _NOTES.fullmatch(file)
            if is_other_model or is_own_note:
                self.unread.append(file)
        for file in self.unread:
            self.location.fetch(file)  # so that a change from now on is noticed

    def _has_state(self) -> bool:
        if self._has_own_optimizer or self.saved_by == "accelerate":
            return True
        if any(save.optimizers or is_distributed(save.file) for save in self.saves):
            return True
        names = [save.file for save in self.saves] + self._optimizer_folders()
        parts = {*map(part_named, names), *(lost.part for lost in self.damage)}
        if self.saved_by == "trainer":
            return bool(parts & {"optimizer", "schedule", "random_state"})
        return "optimizer" in parts or any(lost.part == "other" for lost in self.damage)

    def _optimizer_folders(self) -> list[str]:
        return sorted({file.partition("/")[0] for file in self.location.sizes if re.match(r"optimizer_\d+/", file)})

    def _read_trainer_state(self) -> None:
        cause = f"{TRAINER_STATE} is missing"
        if TRAINER_STATE in self.location.sizes:
            try:
                self.trainer_state = read_json(self.location.fetch(TRAINER_STATE), MAX_HISTORY_BYTES)
                cause = f"{TRAINER_STATE} has no global_step"
            except InputError as error:
                cause = f"{TRAINER_STATE} is truncated or damaged ({self._short(error.cause)})"
        if self.step is None and self.has_state:
            self.damage.append(Lost(part="step", cause=cause, remedy=_RESTORE))

    def _look_for_gaps(self) -> None:
        """What a trainer would look for. Without one of the optimizer and the schedule, the Trainer skips both."""
        files, damaged = self.location.sizes, {lost.part for lost in self.damage}
        for save in self.saves:
            if part_named(save.file) == "optimizer" and not save.optimizers:
                self._lack("optimizer", f"{save.name} is not the state of a torch optimizer")
            elif save.file == "scheduler.pt" and not (isinstance(save.content, dict) and save.content):
                self._lack("schedule", f"{save.name} is not the state of a scheduler")
        for folder in self._optimizer_folders():
            if f"{folder}/.metadata" not in files:
                self._lack("optimizer", f"{folder} lacks its hidden .metadata")
        for file in filter(_UNREAD_WEIGHTS.fullmatch, files):
            remedy = "Start that average afresh from the converted model."
            self.damage.append(Lost(part="weight_copies", cause=f"{file} holds the source's q and k", remedy=remedy))
        self._look_for_missing_ranks()
        if self.saved_by == "script" or self._has_own_optimizer:  # DeepSpeed may keep the schedule itself
            return
        if not any(save.optimizers for save in self.saves) and not self._lacks("optimizer"):
            self._lack("optimizer", "the checkpoint has no optimizer.pt, optimizer.bin or optimizer_0")
        if self.saved_by == "trainer" and "scheduler.pt" not in files and "schedule" not in damaged:
            self._lack("schedule", "scheduler.pt is missing")

    def _look_for_missing_ranks(self) -> None:
        """Each process saves a random state of its own, and goes on without a word if it finds none."""
        found = {
            int(match["rank"]): match for match in map(_RANKS_RANDOM_STATE.fullmatch, self.location.sizes) if match
        }
        if not found:
            return
        example = found[min(found)]
        fewest = 2 if example["name"] == "rng_state" else 1  # the Trainer numbers them only if there are several
        others = (int(match[1]) + 1 for match in map(_RANKS_STATE.search, self.location.sizes) if match)
        ranks = max(fewest, max(found) + 1, self._stated_ranks(), *others)
        if missing := sorted(set(range(ranks)) - found.keys()):
            cause = f"{example['name']}_{missing[0]}.{example['suffix']} is missing, of {ranks} processes' files"
            self.damage.append(Lost(part="random_state", cause=cause, remedy=GATHER_RANKS))

    def _stated_ranks(self) -> int:
        launch = self.arguments.fields.get("distributed_state") if self.arguments else None
        return launch.fields.get("num_processes", 1) if isinstance(launch, Record) else 1

    def _lack(self, part: Part, cause: str) -> None:
        self.damage.append(Lost(part=part, cause=cause, remedy=_RESTORE))

    def _lacks(self, part: Part) -> bool:
        return any(lost.part == part for lost in self.damage)


def part_named(name: str) -> Part:
    """What the name of a file or a key says that it holds."""
    stem = name.lower().partition(".")[0]
    return next((part for part, words in _PARTS.items() if re.search(words, stem)), "other")


def step_in_name(name: str) -> int | None:
    found = STEP_IN_NAME.search(name) or _EPOCH_IN_NAME.search(name)
    return int(found[found.lastindex or 0]) if found else None


def trainers_arguments(folder: Path) -> Record | None:
    """If they are there and readable."""
    with suppress(InputError):
        arguments = read_pickle(folder / _ARGUMENTS)
        return arguments if isinstance(arguments, Record) else None
    return None


def parts_named_in(location: Location) -> set[Part]:
    """What a checkpoint holds, as far as that shows with no file opened."""
    return {part_named(file) for file in location.sizes if "/" not in file} - {"other"}


def is_trainers_file(file: str) -> bool:
    """Whether the Trainer or accelerate gives this name to a part of its state, such as "rng_state_3.pth"."""
    return file.startswith(_TRAINERS_FILES)


def has_optimizer_files(location: Location) -> bool:
    return any(map(_OPTIMIZER_FILE.fullmatch, location.sizes))


def is_trainers_checkpoint(folder: Path) -> bool:
    """Whether the Trainer or accelerate saved into this very folder."""
    return any((folder / file).is_file() for file in (TRAINER_STATE, "random_states_0.pkl"))


def _other_keys(save: Save) -> list[str]:
    """The keys of all that a save holds beside its optimizers and state_dicts."""
    known = [*save.optimizers, *save.state_dicts]
    outer = {keys[:depth] for keys in known for depth in range(len(keys))} | {()}
    found = []
    for keys in outer - set(save.optimizers):
        node = save.at(keys)
        if isinstance(node, dict):
            tensors = save.tensors_at(keys)
            found += [str(key) for key in node if key not in tensors and (*keys, key) not in {*known, *outer}]
    return found


def _as_step(value: Any) -> int | None:
    if isinstance(value, Lazy) and value.numel == 1:
        value = int(value.load().nan_to_num())
    return value if type(value) is int else None
