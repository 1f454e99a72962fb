"""Find the latest checkpoint of a run that is whole and finite, and the config and tokenizer that go with it."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..checkpoint.config import resolve, without_target
from ..checkpoint.folder import Checkpoint, Name, open_checkpoint
from ..checkpoint.lazy import leaves
from ..checkpoint.location import Deleted, locate, watching
from ..checkpoint.pickles import read_pickle
from ..checkpoint.records import Record
from ..errors import InputError
from ..families.translation import converted_fields
from ..files import read_json
from ..results.resumption import PART_NAMES, Part
from .contents import Contents
from .run import ACCEPT_FLAG, SavedRun

# Such as the Trainer's checkpoint-900, accelerate's checkpoint_9 or torchtitan's step-900.
_NUMBERED = re.compile(r"(?P<word>checkpoint|ckpt|step|iter|iteration|epoch)?[-_]?(?P<number>\d+)")
_SUBFOLDERS = ("", "checkpoints", "checkpoint")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_NOTHING_TO_RESUME = "it holds no training state that fits the whole model, as after save_only_model or with LoRA"


class _Incomplete(Exception):
    """A checkpoint's weights are there, but not all of its training state."""


class Choice(NamedTuple):
    folder: Path
    step: int
    source: Checkpoint
    run: SavedRun
    borrowed: dict[str, str]  # where "config" and "tokenizer" were found, if not in the folder
    passed_over: dict[str, str]  # each later checkpoint's name, and what is wrong with it


@dataclass(frozen=True)
class RunFolder:
    """A run's output folder, or one checkpoint."""

    path: Path
    config: Name | None
    tokenizer: Name | None
    trust_remote_code: bool
    param_names: Name | None

    def choose(self, step: int | None, allow_state_loss: bool) -> Choice:
        """The latest with all of its state or, if none has that, the latest whose weights are sound."""
        try:
            return self._choose(step, allow_state_loss)
        except Deleted:
            if not self.path.exists():
                raise
        return self._choose(step, allow_state_loss)  # the trainer deletes one only once it has saved another

    def _choose(self, step: int | None, allow_state_loss: bool) -> Choice:
        folders = self._checkpoints(step)
        flaws: dict[str, str] = {}
        incomplete: list[Choice] = []
        errors: list[InputError] = []
        for folder, earlier in zip(folders, [*folders[1:], None], strict=True):
            try:
                with watching(folder):
                    choice = self._open(folder, dict(flaws))
                    if gap := _gap(choice, earlier):
                        raise _Incomplete(gap)
                    _check_finite(choice)
                return choice
            except _Incomplete as lack:
                flaws[folder.name] = str(lack)
                incomplete.append(choice)
            except Deleted:
                raise
            except InputError as error:
                flaws[folder.name] = error.cause.rstrip(".")
                errors.append(error)
        for choice in incomplete:
            if not allow_state_loss:
                choice.run.refuse_losses()
                cause = f"{choice.folder} can't be resumed from: {flaws[choice.folder.name]}."
                raise InputError(cause, f"Pass {ACCEPT_FLAG} to take what it has.")
            try:
                with watching(choice.folder):
                    _check_finite(choice)
                return choice
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def _checkpoints(self, step: int | None) -> list[Path]:
        """Latest first."""
        folders = _numbered_in(self.path) or _numbered_one_level_down(self.path) or [self.path]
        if step is None:
            return folders
        steps = [_step_of(folder) for folder in folders]
        if step not in steps:
            listed = ", ".join(map(str, steps[:20]))
            raise InputError(f"{self.path} has no checkpoint of step {step}.", f"Give --step one of {listed}.")
        return [folders[steps.index(step)]]

    def _open(self, folder: Path, passed_over: dict[str, str]) -> Choice:
        borrowed = {}
        config, tokenizer = self.config, self.tokenizer
        if not (folder / "adapter_config.json").exists():  # which names its base
            if config is None and not _has_config(folder) and (config := _find(folder, _has_config)):
                borrowed["config"] = config
            if tokenizer is None and not _has_tokenizer(folder) and (tokenizer := _find(folder, _has_tokenizer)):
                borrowed["tokenizer"] = tokenizer
        source = open_checkpoint(
            folder, "either", config=config, tokenizer=tokenizer, trust_remote_code=self.trust_remote_code
        )
        source.tensors  # noqa: B018 - their headers are checked
        with without_target(source.name):
            target = resolve(converted_fields(source.architecture, source.raw_config, "qwen3", False))
        run = SavedRun(source, target, str(folder), names_file=self.param_names)
        return Choice(folder, _step_of(folder) or run.step or 0, source, run, borrowed, passed_over)


def _numbered_in(run: Path) -> list[Path]:
    """Latest first. Where a script saves by epoch as well as by step, the steps come first."""
    found = []
    for name in _SUBFOLDERS:
        for folder in (run / name).glob("*/"):
            if match := _NUMBERED.fullmatch(folder.name):
                found.append((match["word"] != "epoch", int(match["number"]), folder))
    return [folder for *_, folder in sorted(found, reverse=True)]


def _numbered_one_level_down(folder: Path) -> list[Path]:
    """ms-swift gives each start a dated folder of its own."""
    runs = {} if _has_config(folder) else {path: _numbered_in(path) for path in sorted(folder.glob("*/"))}
    runs = {path: found for path, found in runs.items() if found}
    if len(runs) > 1:
        raise InputError(f"{folder} holds several runs.", f"Pass one of them: {', '.join(map(str, runs))}.")
    return next(iter(runs.values()), [])


def _step_of(folder: Path) -> int:
    if match := _NUMBERED.fullmatch(folder.name):
        return int(match["number"])
    return Contents(locate(folder)).step or 0


def _gap(choice: Choice, earlier: Path | None) -> str | None:
    """What its training state lacks. A save that was cut off between two files shows only beside an earlier one."""
    if choice.run.lost:
        return choice.run.lost[0].cause
    if not choice.run.state.optimizers:
        return _NOTHING_TO_RESUME
    expected: set[Part] = set()
    if earlier:
        with suppress(InputError, OSError):  # it is being deleted, which is no fault of the later one
            expected = Contents(locate(earlier)).parts() - {"other"}
    if missing := sorted(expected - Contents(choice.source.location).parts()):
        return f"it has no {PART_NAMES[missing[0]]}, unlike the checkpoint before it"
    return None


def _check_finite(choice: Choice) -> None:
    remedy = "Give --step an earlier checkpoint."
    tensors = choice.source.fetched().tensors
    for name, entry in tensors.entries.items():
        if entry.dtype.itemsize > 1:
            blocks = tensors.row_blocks(name) if entry.shape else [tensors.read(name)]
            if not all(block.isfinite().all() for block in blocks):
                raise InputError(f"{name} in {choice.folder.name} holds NaN or infinity.", remedy)
    for tensor in leaves([optimizer.states for optimizer in choice.run.state.optimizers]):
        if tensor.dtype.itemsize > 1 and not all(piece.isfinite().all() for piece in tensor.pieces()):
            raise InputError(f"The optimizer's state in {choice.folder.name} holds NaN or infinity.", remedy)


def _has_config(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARIES)


def _find(checkpoint: Path, holds: Callable[[Path], bool]) -> str | None:
    """Where the run left what its checkpoint lacks: in its own folder, or in the model that it began from."""
    folders = [checkpoint]
    if _NUMBERED.fullmatch(checkpoint.name):
        run = checkpoint.parent.parent if checkpoint.parent.name in _SUBFOLDERS else checkpoint.parent
        folders += [run, *_numbered_in(run)]
        others = [folder for folder in run.glob("*/") if holds(folder) and folder not in folders]
        folders += others if len(others) == 1 else []  # such as "tokenizer" or "final"
    if found := next(filter(holds, folders), None):
        return str(found)
    return next((name for folder in folders for name in _models_named_in(folder)), None)


def _models_named_in(folder: Path) -> Iterator[str]:
    names = []
    try:
        if _has_config(folder):
            names.append(read_json(folder / "config.json").get("_name_or_path"))
        if (folder / "training_args.bin").is_file():
            arguments = read_pickle(folder / "training_args.bin")
            names.append(arguments.fields.get("model_name_or_path") if isinstance(arguments, Record) else None)
    except InputError:  # it was being saved
        pass
    yield from (name for name in names if name and isinstance(name, str))
