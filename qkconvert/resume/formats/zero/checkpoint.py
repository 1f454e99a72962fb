"""The `Format` of one DeepSpeed save. What says nothing of the parameters passes through."""

import shutil
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from ....checkpoint.lazy import Lazy, leaves
from ....checkpoint.location import Location
from ....checkpoint.pickles import read_pickle
from ....checkpoint.training_state import CannotCarry, OptimizerState, ParamGroup, TrainingState
from ....checkpoint.zero.files import LATEST, RECOVERY_SCRIPTS
from ....checkpoint.zero.reader import ZeroCheckpoint
from ....families.names import is_qk_projection
from ....results.resumption import Part
from ...storage import write_pickle
from .partitions import Repartition
from .quantized import dequantized

_SCRATCH_FILE = "computed.tmp"
_TRAINERS_SCHEDULE = "scheduler.pt"
_BY_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs"}  # the lists in a schedule's state
_MOST_TURNS = 3  # a script may join a few lists into a group, each in the model's order
_DEEPSPEEDS_TENSORS = ("module", "optimizer", "frozen_param_fragments")


class Zero:
    """The output has the source's files, for the same ranks."""

    def __init__(self, location: Location, state_dict_in: Callable[[Path], dict[str, Lazy]]) -> None:
        """`state_dict_in` reads the converted model's state_dict from a folder that holds its weights."""
        self._location, self._state_dict_in = location, state_dict_in

    def read(self) -> TrainingState:
        self._source = ZeroCheckpoint(self._location)
        state = self._source.training_state(dequantized)
        self._refuse_copies_of_the_weights()
        if self._source.is_stage_0:
            return state
        self._refuse_own_order()
        return replace(state, optimizers=[self._with_dropped_group(state.optimizers[0])])

    @property
    def step(self) -> int:
        return self._source.models[0]["global_steps"]

    def parts(self) -> set[Part]:
        """What the files hold beside the optimizer and the weights."""
        model = self._source.models[0]
        parts: set[Part] = {"step"}
        if model.get("lr_scheduler") is not None:
            parts.add("schedule")
        if any(tensor.dtype == torch.float16 for tensor in self._source.module.values()):
            parts.add("loss_scale")
        return parts

    @property
    def disk_bytes(self) -> int:
        """The save once more, and room for what is computed to wait in until every rank has had its part."""
        source = self._source
        stored = sum(self._location.sizes[file] for file in (*source.files.model, *source.files.optimizer))
        weights = source.weights()
        changing = sum(tensor.numel for name, tensor in weights.items() if is_qk_projection(name))
        share = changing / max(sum(tensor.numel for tensor in set(weights.values())), 1)
        frozen = leaves([model.get("frozen_param_fragments") for model in source.models])
        return stored + round(2 * share * stored) + sum(tensor.nbytes for tensor in frozen)

    def write(self, state: TrainingState, folder: Path) -> None:
        source, weights = self._source, self._state_dict_in(folder)
        tag = source.files.tag or self._location.folder.name
        (folder / tag).mkdir(parents=True, exist_ok=True)
        if source.is_stage_0:
            write_pickle(self._unpartitioned(state, weights), folder / tag / Path(source.files.model[0]).name)
        else:
            repartition = Repartition(source, state, weights)
            for file, content in repartition.files(folder / _SCRATCH_FILE):
                write_pickle(content, folder / tag / Path(file).name)
            if len(repartition.groups) > len(source.groups):
                self._write_schedule(folder, len(repartition.groups))
        for script in RECOVERY_SCRIPTS:
            if script in self._location.sizes:
                shutil.copy(self._location.fetch(script), folder / script)
        (folder / LATEST).write_text(tag, encoding="utf-8")

    def _unpartitioned(self, state: TrainingState, weights: dict[str, Lazy]) -> dict[str, Any]:
        """The one file of stage 0."""
        [optimizer], [model] = state.optimizers, self._source.models
        saved = optimizer.state_dict(with_names=False)
        if state.masters:
            masters = [list(map(state.masters.__getitem__, group.names or [])) for group in optimizer.groups]
            saved = model["optimizer"] | {"optimizer_state_dict": saved, "fp32_groups": masters}
        return model | {"module": OrderedDict(weights), "optimizer": saved}

    def _refuse_copies_of_the_weights(self) -> None:
        """A script's client_state passes through, so an average of the weights in it would keep the old q and k."""
        weights = self._source.weights()
        shapes = {tuple(t.shape) for name, t in weights.items() if is_qk_projection(name) and len(t.shape) == 2}
        for key, value in self._source.models[0].items():
            if key not in _DEEPSPEEDS_TENSORS and any(tuple(tensor.shape) in shapes for tensor in leaves(value)):
                cause = f"DeepSpeed's client_state has a copy of the weights under {key!r}, with the source's q and k"
                raise CannotCarry(cause, "Load the checkpoint in your script, and save it again with that in ema.pt.")

    def _refuse_own_order(self) -> None:
        """ZeRO loads by position and checks only the total size, so gains in the wrong place would raise no error."""
        place = {name: index for index, name in enumerate(self._source.module)}
        for group in self._source.groups:
            names = [name for name in group.shapes if name in place]
            turns = sum(place[name] > place[following] for name, following in pairwise(names))
            has_vectors = any(len(shape) == 1 for shape in group.shapes.values())
            if has_vectors and turns > _MOST_TURNS and names != sorted(names):
                raise CannotCarry("its parameters are in an order of the script's own, which doesn't place the gains")

    def _with_dropped_group(self, optimizer: OptimizerState) -> OptimizerState:
        """Where only matrices train, DeepSpeed drops the Trainer's empty second group, which the gains may fill."""
        config, groups = self._source.models[0].get("ds_config", {}), self._source.groups
        has_trainers_groups = _TRAINERS_SCHEDULE in self._location.sizes and "optimizer" not in config
        if not has_trainers_groups or len(groups) > 1 or any(len(shape) < 2 for shape in groups[0].shapes.values()):
            return optimizer
        [decayed] = optimizer.groups
        return replace(optimizer, groups=[decayed, ParamGroup(decayed.settings | {"weight_decay": 0.0}, [], [])])

    def _write_schedule(self, folder: Path, groups: int) -> None:
        """The Trainer's schedule, with the first group's entries for the one that has come back."""
        schedule = read_pickle(self._location.fetch(_TRAINERS_SCHEDULE))
        for key in _BY_GROUP & schedule.keys():
            schedule[key] = [schedule[key][0] for _ in range(groups)]
        write_pickle(schedule, folder / _TRAINERS_SCHEDULE)
