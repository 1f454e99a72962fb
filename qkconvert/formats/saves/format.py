"""The `Format` of all such saves in a folder. Each is written again under its own name, as it was written."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import InputError
from ...lazy import Stored, leaves
from ...location import Location
from ...records import Record
from ..distributed import Keys, write_sharded
from ..format import CannotCarry, Format, ModelTest, OptimizerState, ParamGroup, TrainingState
from ..pickles.writer import write_pickle
from .save import FLAT_GROUPS, FLAT_STATE, FSDP_FULL, Save, is_distributed, is_named_model, is_one_ranks, save_files

_SHARDS = ("DTensor", "ShardedTensor")
_SAVE_WHOLE = (
    "Load it in your script, and save it again with torch.distributed.checkpoint.save, or from "
    "get_optimizer_state_dict with full_state_dict=True."
)


class Saves(Format):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.names = save_files(location)  # of a distributed checkpoint, its index
        self._read: dict[str, Save | InputError] = {}

    @property
    def files(self) -> list[str]:
        folders = {PurePosixPath(name).parent for name in self.names if is_distributed(name)}
        pieces = (file for file in self.location.sizes if file.endswith(".distcp"))
        return [*self.names, *(file for file in pieces if PurePosixPath(file).parent in folders)]

    def read(self, file: str) -> Save | InputError:
        """The save, or what is wrong with it."""
        if file not in self._read:
            try:
                self._read[file] = Save.read(self.location, file)
            except InputError as error:
                self._read[file] = error
        return self._read[file]

    @property
    def readable(self) -> list[Save]:
        return [save for save in map(self.read, self.names) if isinstance(save, Save)]

    def weights(self, keeps_masters: bool) -> dict[str, Stored]:
        """Those of the one save that holds a model."""
        found, failures = [], []
        for file in [FSDP_FULL] if FSDP_FULL in self.names else self.names:
            save = self.read(file)
            if is_one_ranks(self.location, file):
                continue
            if isinstance(save, Save):
                is_plain = save.models and is_named_model(save.models[0])
                found += [(save, keys) for keys in (save.models[:1] if is_plain else save.models)]
            elif is_distributed(file) or re.search("model|ckpt|checkpoint", file):
                failures.append(save)
        largest = max((save.numel_at(keys) for save, keys in found), default=0)
        found = [(save, keys) for save, keys in found if 2 * save.numel_at(keys) > largest]  # unlike a value head
        if len(found) > 1:
            listed = ", ".join(save.describe(keys) for save, keys in found[:4])
            remedy = "Keep just the save that you want in the folder, or add the model with save_pretrained."
            raise InputError(f"{self.location.name} holds several models: {listed}.", remedy)
        if failures and not found:
            raise failures[0]
        return {key: Stored.at(save.file, key, t) for save, keys in found for key, t in save.tensors_at(keys).items()}

    def state(self, is_the_model: ModelTest, optimizers: int | None) -> TrainingState:
        saves = {save.file: save for save in self.readable}
        self._optimizers = [(file, keys) for file, save in saves.items() for keys in save.optimizers][:optimizers]
        self._models = _find_models(saves.values(), is_the_model)
        self._saves = saves
        self._others = {file: self._without_models_and_optimizers(save).content for file, save in saves.items()}
        return TrainingState(
            optimizers=[self._read_optimizer(saves[file], keys) for file, keys in self._optimizers],
            models={(file, keys): save.tensors_at(keys) for file, save in saves.items() for keys in self._models[file]},
            others=dict(self._others),
            separate={file for file, save in saves.items() if not save.optimizers and not self._models[file]},
        )

    def write(self, state: TrainingState, folder: Path) -> None:
        saves = {file: self._around(content, self._saves[file]) for file, content in state.others.items()}
        for (file, keys), optimizer in zip(self._optimizers, state.optimizers, strict=False):
            saves[file] = saves[file].with_value(keys, state_dict_like(saves[file].at(keys), optimizer))
        for file, save in saves.items():
            for keys in self._models[file]:
                save = save.with_tensors(keys, state.models[file, keys])
            if save is self._saves[file]:
                self.location.copy(save.files, folder)
            elif save.layout:
                write_sharded(save.content, (folder / file).parent, save.layout)
            else:
                write_pickle(save.content, folder / file)

    def _whole_models_in(self, save: Save) -> list[Keys]:
        """Where it holds the model itself, or another model such as a teacher."""
        return [*self._models[save.file], *filter(save.is_reference, save.state_dicts)]

    def _without_models_and_optimizers(self, save: Save) -> Save:
        rest = save
        for keys in save.optimizers:
            rest = rest.with_value(keys, None)
        for keys in self._whole_models_in(save):
            rest = rest.with_tensors(keys, {})
        return rest

    def _around(self, others: Any, save: Save) -> Save:
        """The save's models and optimizers, put back into what has become of the rest."""
        if others is self._others[save.file]:
            return save
        changed = replace(save, content=others)
        for keys in self._whole_models_in(save):
            changed = changed.with_value(keys, changed.at(keys) | save.tensors_at(keys))
        for keys in save.optimizers:
            changed = changed.with_value(keys, save.at(keys))
        return changed

    def _read_optimizer(self, save: Save, keys: Keys) -> OptimizerState:
        saved, name = save.at(keys), save.describe(keys)
        records = leaves(saved, Record)
        if is_one_ranks(self.location, save.file) or any(record.kind.endswith(_SHARDS) for record in records):
            raise CannotCarry(f"{name} holds one rank's shards, such as DTensors", _SAVE_WHOLE)
        if save.layout and (subclasses := [record.kind for record in records if record.is_tensor]):
            remedy = "Load it in your script, and save the whole optimizer's state_dict with torch.save."
            raise CannotCarry(f"{name} is whole, but holds tensors of {subclasses[0]}, which we can't shard", remedy)
        try:
            return read_optimizer(saved)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CannotCarry(f"{name} is not the state of a torch optimizer") from error


def _find_models(saves: Collection[Save], is_the_model: ModelTest) -> dict[str, list[Keys]]:
    """Where each file holds the very weights that are converted."""
    found: dict[str, list[Keys]] = {save.file: [] for save in saves}
    stale = []
    for save in saves:
        for keys in save.models:
            verdict = is_the_model(save.tensors_at(keys))
            if verdict:
                found[save.file].append(keys)
            elif verdict is False and (save.optimizers or save.layout or save.file == FSDP_FULL):
                stale.append(save.describe(keys))
    if stale and not any(found.values()):
        remedy = "They are from different steps. Move the one that you don't want out of the folder."
        raise CannotCarry(f"{stale[0]} holds other weights than the model's own files", remedy)
    return found


def read_optimizer(saved: dict[str, Any]) -> OptimizerState:
    if "param_groups" not in saved:
        return _read_flat(saved)
    optimizer = OptimizerState.of(saved)
    if not optimizer.is_numbered:
        return optimizer
    # A distributed checkpoint turns every key into a string.
    return replace(optimizer, states={int(key): state for key, state in optimizer.states.items()})


def state_dict_like(saved: dict[str, Any], optimizer: OptimizerState) -> dict[str, Any]:
    """The optimizer's state_dict, in the form of the `saved` one."""
    if "param_groups" not in saved:
        return _flat(optimizer)
    return optimizer.state_dict(with_names=any("param_names" in group for group in saved["param_groups"]))


def _read_flat(saved: dict[str, Any]) -> OptimizerState:
    """From keys such as "state.NAME.exp_avg" and "param_groups.NAME.lr". Equal settings make one group."""
    settings: dict[str, dict[str, Any]] = {}
    for key, value in saved.items():
        if key.startswith(FLAT_GROUPS):
            name, _, setting = key.removeprefix(FLAT_GROUPS).rpartition(".")
            settings.setdefault(name, {})[setting] = value
    states: dict[Any, dict[str, Any]] = {}
    extras = {}
    for key, value in saved.items():
        if key.startswith(FLAT_STATE):
            name, _, kind = key.removeprefix(FLAT_STATE).rpartition(".")
            if name not in settings:
                raise KeyError(key)
            states.setdefault(name, {})[kind] = value
        elif not key.startswith(FLAT_GROUPS):
            extras[key] = value
    groups: list[ParamGroup] = []
    for name, own in settings.items():
        group = next((group for group in groups if group.settings == own), None)
        if group is None:
            groups.append(group := ParamGroup(own, []))
        group.keys.append(name)
    return OptimizerState(groups, states, extras)


def _flat(optimizer: OptimizerState) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, state in optimizer.states.items():
        flat |= {f"{FLAT_STATE}{name}.{kind}": value for kind, value in state.items()}
    for group in optimizer.groups:
        for name in group.keys:
            flat |= {f"{FLAT_GROUPS}{name}.{setting}": value for setting, value in group.settings.items()}
    return flat | optimizer.extras
