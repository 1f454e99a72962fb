"""A training run as a list of checkpoints, wherever its trainer put them, and whatever it called them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import MAX_HISTORY_BYTES, read_json
from ..formats.parts import (
    STEP_IN_NAME,
    TRAINER_STATE,
    is_trainers_checkpoint,
    parts_named_in,
    step_in_name,
    trainers_arguments,
)
from ..formats.pretrained import ADAPTER_FILES, ENTRY_FILES
from ..formats.zero.files import LATEST, is_tag_folder
from ..location import locate, locate_files
from ..results.resumption import PART_NAMES
from .checkpoint import Checkpoint, Name, Role, open_checkpoint
from .inventory import Inventory
from .lora import SETTINGS_FILE
from .tokenizer import VOCABULARIES

_SAVE_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar")
_OURS = ("_before-rescue", "_rescuing", "_model")
_DEEPEST = 2  # folders between the one that is given and the checkpoints
_POINTER_BYTES = 256


@dataclass(frozen=True)
class SavedStep:
    """One checkpoint, of which only the name has been read."""

    path: Path  # its folder, or the first of its files
    files: tuple[Path, ...] = ()  # if it has no folder of its own

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(locate_files(self.files) if self.files else locate(self.path))

    @cached_property
    def step(self) -> int:
        number = step_in_name(self.name)
        return (self.inventory.parts.step or 0) if number is None else number


class Run:
    """Each checkpoint is opened once. What it lacks of a config or a tokenizer is found where the run left it."""

    def __init__(
        self, path: Name, role: Role, config: Name | None, tokenizer: Name | None, trust_remote_code: bool
    ) -> None:
        self.path = Path(path).expanduser().resolve()
        if not self.path.exists():
            raise InputError(
                f"There is no folder or file {path}.", "Pass a run's output folder, or one of its checkpoints."
            )
        self._role, self._trusts_code, self._given = role, trust_remote_code, {"config": config, "tokenizer": tokenizer}
        self._opened: dict[SavedStep, Checkpoint] = {}
        self.borrowed: dict[SavedStep, dict[str, str]] = {}  # where "config" and "tokenizer" were found

        self.named: SavedStep | None = None  # if the user named one checkpoint. The others still tell of the run
        self.steps = _series_below(self.path) if self.path.is_dir() else []
        if not self.steps:
            self.steps = _series_in(self.path.parent, like=self.path)
            self.named = next((each for each in self.steps if self.path in (each.path, *each.files)), None)
        if not self.steps or (self.path.is_file() and not self.named):
            self.named = SavedStep(self.path, (self.path,) if self.path.is_file() else ())
            self.steps = [self.named]

    @property
    def folder(self) -> Path:
        """The one that the checkpoints lie in."""
        return self.steps[0].path.parent

    def at(self, step: int) -> SavedStep:
        if found := next((each for each in self.steps if each.step == step), None):
            return found
        listed = ", ".join(str(each.step) for each in self.steps[::-1][:20])
        raise InputError(f"{self.path} has no checkpoint of step {step}.", f"Give --step one of {listed}.")

    def open(self, saved: SavedStep) -> Checkpoint:
        if saved not in self._opened:
            self.borrowed[saved] = self._borrow_for(saved)
            lent: dict[str, Any] = self._given | self.borrowed[saved] | {"trust_remote_code": self._trusts_code}
            self._opened[saved] = open_checkpoint(saved.inventory, self._role, **lent)
        return self._opened[saved]

    def log(self) -> list[dict[str, Any]]:
        """The Trainer's, from the latest checkpoint in which it can be read."""
        for saved in reversed(self.steps):
            with suppress(InputError):
                history = read_json(saved.path / TRAINER_STATE, MAX_HISTORY_BYTES).get("log_history")
                return [entry for entry in history if isinstance(entry, dict)] if isinstance(history, list) else []
        return []

    def missing_part(self, saved: SavedStep) -> str | None:
        """A save that was cut off between two files shows only beside an earlier one."""
        if index := self.steps.index(saved):
            with suppress(InputError):  # it is being deleted, which is no fault of the later one
                earlier, own = (parts_named_in(each.inventory.location) for each in (self.steps[index - 1], saved))
                if missing := sorted(earlier - own):
                    return f"it has no {PART_NAMES[missing[0]]}, unlike the checkpoint before it"
        return None

    def pointers_to(self, saved: SavedStep) -> dict[str, str]:
        """The files beside the checkpoints that name one of them, such as `latest`, as they would name this one."""
        renamed = {each.name: saved.name for each in self.steps}
        renamed |= {str(each.step): str(saved.step) for each in self.steps}
        small = (path for path in self.folder.glob(f"*{LATEST}*") if _is_small_file(path))
        contents = {path.name: path.read_text("latin-1").strip() for path in small}
        return {file: renamed[content] for file, content in contents.items() if content in renamed}

    def _borrow_for(self, saved: SavedStep) -> dict[str, str]:
        if SETTINGS_FILE in saved.inventory.location.sizes:  # an adapter names its base
            return {}
        tests = {"config": _has_config, "tokenizer": _has_tokenizer}
        lacking = {part: holds for part, holds in tests.items() if not self._given[part] and not holds(saved.path)}
        return {part: place for part, holds in lacking.items() if (place := self._find(saved, holds))}

    def _find(self, saved: SavedStep, holds: Callable[[Path], bool]) -> str | None:
        """In the checkpoint, around it, in another one, or in the model that the run began from."""
        folders = [saved.path]
        if saved.files or step_in_name(saved.name) is not None:
            above = [each for each in saved.path.parents if each.is_relative_to(self.path)] or [self.folder]
            above += [above[-1].parent] if above[-1].name in ("checkpoint", "checkpoints") else []
            folders += [*above, *(each.path for each in reversed(self.steps))]
            others = [folder for folder in above[-1].glob("*/") if holds(folder) and folder not in folders]
            folders += others if len(others) == 1 else []  # such as "tokenizer" or "final"
        if found := next(filter(holds, folders), None):
            return str(found)
        return next((name for folder in folders for name in _models_named_in(folder)), None)


def _series_below(folder: Path, depth: int = _DEEPEST) -> list[SavedStep]:
    """Lightning, ms-swift and OpenRLHF keep their checkpoints a folder or two down."""
    if series := _series_in(folder):
        return series
    if not depth or _has_weights_of_its_own(folder):
        return []
    found = {path: series for path in _entries(folder) if path.is_dir() and (series := _series_below(path, depth - 1))}
    if len(found) > 1:
        raise InputError(f"{folder} holds several runs.", f"Pass one of them: {', '.join(map(str, found))}.")
    return next(iter(found.values()), [])


def _series_in(folder: Path, like: Path | None = None) -> list[SavedStep]:
    """The checkpoints whose names differ only in their numbers, oldest first. `like` is one of them."""
    numbered = [path for path in _entries(folder) if step_in_name(path.name) is not None]
    by_pattern = defaultdict(list)
    for path in filter(Path.is_dir, numbered):
        by_pattern[_pattern(path)].append(SavedStep(path))
    if like and like.is_dir():
        series = by_pattern[_pattern(like)]
    elif by_pattern and not like:
        series = max(by_pattern.values(), key=_preference)
        if len(series) == 1 and is_tag_folder(series[0].path) and _holds_more_than_tags(folder):
            return []
    else:
        series = _series_of_files(folder, list(filter(Path.is_file, numbered)), is_asked_for=bool(like))
    return sorted(series, key=lambda saved: saved.step)


def _series_of_files(folder: Path, numbered: list[Path], is_asked_for: bool) -> list[SavedStep]:
    """The files of one step are one checkpoint. A single step may instead be part of the folder's own."""
    by_step = defaultdict(list)
    for path in numbered:
        by_step[step_in_name(path.name)].append(path)
    series = [
        SavedStep(files[0], tuple(files))
        for files in by_step.values()
        if any(f.suffix in _SAVE_SUFFIXES for f in files)
    ]
    is_all_there_is = len(numbered) == len(_entries(folder))
    return series if is_asked_for or is_all_there_is or (len(series) > 1 and not is_trainers_checkpoint(folder)) else []


def _preference(series: list[SavedStep]) -> tuple[bool, bool, int]:
    """Where a script keeps several kinds: by step before by epoch, and with an optimizer before exports."""
    sample = series[0].path
    return bool(STEP_IN_NAME.search(sample.name)), any(sample.glob("*optim*")), len(series)


def _holds_more_than_tags(folder: Path) -> bool:
    """Then DeepSpeed's save in it is only a part of the folder's own checkpoint."""
    return step_in_name(folder.name) is not None or is_trainers_checkpoint(folder) or _has_config(folder)


def _has_weights_of_its_own(folder: Path) -> bool:
    return is_trainers_checkpoint(folder) or any((folder / file).is_file() for file in (*ENTRY_FILES, *ADAPTER_FILES))


def _entries(folder: Path) -> list[Path]:
    """Without hidden ones, our own, and links to a neighbour, such as "last.ckpt"."""
    paths = (path for path in sorted(folder.glob("*")) if not path.name.startswith(".") and path.name not in _OURS)
    return [path for path in paths if not (path.is_symlink() and path.resolve().parent == folder)]


def _pattern(path: Path) -> str:
    return re.sub(r"[\d.]+", "#", path.name)


def _is_small_file(path: Path) -> bool:
    return path.is_file() and path.stat().st_size < _POINTER_BYTES


def _has_config(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


def _models_named_in(folder: Path) -> Iterator[str]:
    names = []
    with suppress(InputError):  # it has none, or was being saved
        names.append(read_json(folder / "config.json").get("_name_or_path"))
    if arguments := trainers_arguments(folder):
        names.append(arguments.fields.get("model_name_or_path"))
    yield from (name for name in names if name and isinstance(name, str))
