"""torch.save files and distributed checkpoints. The optimizers and the weights change, and all else stays."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...checkpoint.folder import Checkpoint
from ...checkpoint.lazy import Lazy, leaves
from ...checkpoint.location import Location, locate
from ...checkpoint.records import Record
from ...checkpoint.saves import FSDP_FULL, ONE_RANK, Save
from ...checkpoint.sharded import Keys
from ...checkpoint.training_state import CannotCarry, OptimizerState, TrainingState
from ...engine.conversion import Converted
from ..param_mapping import ParamMapping
from ..sharded import write_sharded
from ..storage import write_pickle
from ..weight_copies import WeightCopies
from ..weights import holds_model, in_place_of
from .torch_optim import read_optimizer, state_dict_like

UNKNOWN_COPY = "holds matrices of the shape of q or k that are not a copy of the model that we know"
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
        mapping: ParamMapping,
        state_dict_in: Callable[[Path], dict[str, Lazy]],
        optimizers: int | None = None,
    ) -> None:
        """`optimizers` is how many of the first are this model's, if not all. The others pass through."""
        self._saves = {save.file: save for save in saves}
        self._source, self._state_dict_in = source, state_dict_in
        self._optimizers = [(save.file, keys) for save in saves for keys in save.optimizers][:optimizers]
        self._models = _find_models(saves, source)
        self._copies = {save.file: WeightCopies(self._rest_of(save).content, mapping) for save in saves}
        self.left_out = [save for save in saves if self._copies[save.file].has_others]  # they may hold the old q and k
        for save in self.left_out:
            if save.optimizers or self._models[save.file]:
                raise CannotCarry(f"{save.name} {UNKNOWN_COPY}", "Save the checkpoint again without them.")
            del self._saves[save.file]

    @property
    def holds_model(self) -> bool:
        return any(self._models.values())

    @property
    def holds_copies(self) -> bool:
        return any(self._copies[file].count for file in self._saves)

    def read(self) -> TrainingState:
        return TrainingState([_read(self._saves[file], keys) for file, keys in self._optimizers])

    def write(self, optimizers: list[OptimizerState], converted: Converted, folder: Path) -> None:
        """`optimizers` take the places of those that were read."""
        saves = {file: self._with_copies(save, converted) for file, save in self._saves.items()}
        for (file, keys), optimizer in zip(self._optimizers, optimizers, strict=True):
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

    def _whole_models_in(self, save: Save) -> list[Keys]:
        """Where it holds the model itself, or another model such as a teacher."""
        return [*self._models[save.file], *filter(save.is_reference, save.state_dicts)]

    def _rest_of(self, save: Save) -> Save:
        rest = save
        for keys in save.optimizers:
            rest = rest.with_value(keys, None)
        for keys in self._whole_models_in(save):
            rest = rest.with_tensors(keys, {})
        return rest

    def _with_copies(self, save: Save, converted: Converted) -> Save:
        if not self._copies[save.file].count:
            return save
        changed = replace(save, content=self._copies[save.file].apply(converted))
        for keys in self._whole_models_in(save):
            changed = changed.with_value(keys, changed.at(keys) | save.tensors_at(keys))
        for keys in save.optimizers:
            changed = changed.with_value(keys, save.at(keys))
        return changed

    def _with_model(self, save: Save, folder: Path) -> Save:
        for keys in self._models[save.file]:
            tensors = in_place_of(save.tensors_at(keys), self._state_dict_in(folder), self._source.architecture)
            save = save.with_tensors(keys, tensors)
        return save


def _find_models(saves: list[Save], source: Checkpoint) -> dict[str, list[Keys]]:
    """Where each file holds the very weights that are converted."""
    found: dict[str, list[Keys]] = {save.file: [] for save in saves}
    stale = []
    for save in saves:
        for keys in save.models:
            is_the_model = holds_model(save.tensors_at(keys), source)
            if is_the_model:
                found[save.file].append(keys)
            elif is_the_model is False and (save.optimizers or save.layout or save.file == FSDP_FULL):
                stale.append(save.describe(keys))
    if stale and not any(found.values()):
        cause = f"{stale[0]} holds other weights than {source.weights.files[0]}"
        raise CannotCarry(cause, "They are from different steps. Move the one that you don't want out of the folder.")
    return found


def _read(save: Save, keys: Keys) -> OptimizerState:
    saved = save.at(keys)
    if ONE_RANK.search(save.file) or any(record.kind.endswith(_SHARDS) for record in leaves(saved, Record)):
        raise CannotCarry(f"{save.describe(keys)} holds one rank's shards, such as DTensors", _SAVE_WHOLE)
    if save.layout and (records := [record for record in leaves(saved, Record) if record.is_tensor]):
        cause = f"{save.describe(keys)} is whole, but holds tensors of {records[0].kind}, which we can't shard"
        raise CannotCarry(cause, "Load it in your script, and save the whole optimizer's state_dict with torch.save.")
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
