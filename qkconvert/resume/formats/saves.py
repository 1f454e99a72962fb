"""torch.save files and distributed checkpoints. The optimizers and the model change, and all else in them stays."""

import shutil
from collections.abc import Callable
from pathlib import Path

from ...checkpoint.folder import Checkpoint
from ...checkpoint.lazy import Lazy, leaves
from ...checkpoint.location import Location, locate
from ...checkpoint.records import Record
from ...checkpoint.saves import ONE_RANK, Save
from ...checkpoint.sharded import Keys
from ...checkpoint.training_state import CannotCarry, OptimizerState, TrainingState
from ..sharded import write_sharded
from ..storage import write_pickle
from ..weights import holds_model, in_place_of
from .torch_optim import read_optimizer, state_dict_like

_SHARDS = ("DTensor", "ShardedTensor")
_SAVE_WHOLE = (
    "Load it in your script, and save it again with torch.distributed.checkpoint.save, or from "
    "get_optimizer_state_dict with full_state_dict=True."
)


class Saves:
    """All the saves of one checkpoint. Each is written again under its own name, in its own format."""

    def __init__(
        self,
        saves: list[Save],
        source: Checkpoint,
        state_dict_in: Callable[[Path], dict[str, Lazy]],
        optimizers: int | None = None,
    ) -> None:
        """`optimizers` is how many of the first are this model's, if not all. The others pass through."""
        self._saves = {save.file: save for save in saves}
        self._source, self._state_dict_in = source, state_dict_in
        self._optimizers = [(save.file, keys) for save in saves for keys in save.optimizers][:optimizers]
        self._models = {save.file: self._models_in(save) for save in saves}

    @property
    def holds_model(self) -> bool:
        return any(self._models.values())

    def read(self) -> TrainingState:
        return TrainingState([_read(self._saves[file], keys) for file, keys in self._optimizers])

    def write(self, state: TrainingState, folder: Path) -> None:
        saves = dict(self._saves)
        for (file, keys), optimizer in zip(self._optimizers, state.optimizers, strict=True):
            saves[file] = saves[file].with_value(keys, state_dict_like(saves[file].at(keys), optimizer))
        for file, save in saves.items():
            if save is self._saves[file] and not self._models[file]:
                _copy(save, self._source.location, folder)
            else:
                _write(self._with_model(save, folder), folder)

    def copy(self, written: Path, folder: Path) -> None:
        """From a folder that `write` filled, to one whose model has other values."""
        location = locate(written)
        for file in self._saves:
            save = Save.read(location, file)
            if self._models[file]:
                _write(self._with_model(save, folder), folder)
            else:
                _copy(save, location, folder)

    def _models_in(self, save: Save) -> list[Keys]:
        """Where it holds the model itself, rather than a value head or the like."""
        found = []
        for keys in save.models:
            is_the_model = holds_model(save.tensors_at(keys), self._source)
            if is_the_model is False:
                cause = f"{save.describe(keys)} holds other weights than {self._source.weights.files[0]}"
                raise CannotCarry(cause, "Move the one that you don't want out of the folder.")
            if is_the_model:
                found.append(keys)
        return found

    def _with_model(self, save: Save, folder: Path) -> Save:
        for keys in self._models[save.file]:
            tensors = in_place_of(save.tensors_at(keys), self._state_dict_in(folder), self._source.architecture)
            save = save.with_tensors(keys, tensors)
        return save


def _read(save: Save, keys: Keys) -> OptimizerState:
    saved = save.at(keys)
    if ONE_RANK.search(save.file) or any(record.kind.endswith(_SHARDS) for record in leaves(saved, Record)):
        raise CannotCarry(f"{save.describe(keys)} holds one rank's shards, such as DTensors", _SAVE_WHOLE)
    try:
        return read_optimizer(saved)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CannotCarry(f"{save.describe(keys)} is not the state of a torch optimizer") from error


def _write(save: Save, folder: Path) -> None:
    if save.layout:
        write_sharded(save.content, (folder / save.file).parent, save.layout)
    else:
        write_pickle(save.content, folder / save.file)


def _copy(save: Save, location: Location, folder: Path) -> None:
    for file in save.files:
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(location.fetch(file), folder / file)
