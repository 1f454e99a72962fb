"""The `Format` of one DeepSpeed save. What says nothing of the parameters passes through."""

import shutil
from collections import OrderedDict
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from ...errors import InputError
from ...families.names import is_qk_projection
from ...lazy import Lazy, Stored, leaves
from ...results.resumption import Part
from ..format import CannotCarry, Format, ModelTest, OptimizerState, ParamGroup, TrainingState
from ..pickles.reader import read_pickle
from ..pickles.writer import write_pickle
from .files import FROM_EVERY_NODE, LATEST, RECOVERY_SCRIPTS, zero_files_in
from .quantized import dequantized
from .reader import ZeroCheckpoint
from .writer import Repartition

_SCRATCH_FILE = "computed.tmp"
_TRAINERS_SCHEDULE = "scheduler.pt"
_BY_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs"}  # the lists in a schedule's state
_MOST_TURNS = 3  # a script may join a few lists into a group, each in the model's order
_DEEPSPEEDS_OWN = ("module", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments")


class Zero(Format):
    """The output has the source's files, for the same ranks."""

    keeps_masters = True

    @property
    def files(self) -> list[str]:
        """Those of every save in the folder, though only the one that DeepSpeed would resume from is read."""
        return [] if self.location.repo else zero_files_in(self.location)

    @cached_property
    def _source(self) -> ZeroCheckpoint:
        return ZeroCheckpoint(self.location)

    def weights(self, keeps_masters: bool) -> dict[str, Stored]:
        """Masters are read unrounded, and saved in the dtype that the run trains in, so that they load as before."""
        source, weights = self._source, {}
        if source.is_stage_3 and not source.shards:
            cause = f"{self.location.name} lacks DeepSpeed's optim_states files, which hold the weights in stage 3."
            raise InputError(cause, FROM_EVERY_NODE)
        for key, tensor in source.weights.items():
            dtype = source.module.get(key, tensor).dtype
            unrounded = Lazy(tensor.shape, dtype, tensor.load, blocks=tensor.rows, is_unrounded=True)
            chosen = unrounded if keeps_masters and dtype != tensor.dtype else tensor.to(dtype)
            weights[key] = Stored.at(source.files.model[0], key, chosen)
        return weights

    def state(self, is_the_model: ModelTest, optimizers: int | None) -> TrainingState:
        source = self._source
        state = source.training_state(dequantized)
        if not source.is_stage_0:
            self._refuse_own_order()
            state = replace(state, optimizers=[self._with_dropped_group(state.optimizers[0])])
        others = {}
        for file, model in zip(source.files.model, source.models, strict=True):
            others[file] = {key: value for key, value in model.items() if key not in _DEEPSPEEDS_OWN}
        return replace(state, models={"module": source.module}, others=others)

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
        stored = sum(self.location.sizes[file] for file in (*source.files.model, *source.files.optimizer))
        weights = source.weights
        changing = sum(tensor.numel for name, tensor in weights.items() if is_qk_projection(name))
        share = changing / max(sum(tensor.numel for tensor in set(weights.values())), 1)
        frozen = leaves([model.get("frozen_param_fragments") for model in source.models])
        return stored + round(2 * share * stored) + sum(tensor.nbytes for tensor in frozen)

    def write(self, state: TrainingState, folder: Path) -> None:
        source = self._source
        (folder / source.files.tag).mkdir(parents=True, exist_ok=True)
        if source.is_stage_0:
            write_pickle(self._unpartitioned(state), folder / source.files.model[0])
        else:
            repartition = Repartition(source, state)
            for file, content in repartition.files(folder / _SCRATCH_FILE):
                write_pickle(content, folder / file)
            if len(repartition.groups) > len(source.groups):
                _extend_schedule(folder / _TRAINERS_SCHEDULE, len(repartition.groups))
        for script in RECOVERY_SCRIPTS:
            if script in self.location.sizes:
                shutil.copy(self.location.fetch(script), folder / script)
        (folder / LATEST).write_text(source.files.tag or ".", encoding="utf-8")  # so the folder loads with no tag

    def _unpartitioned(self, state: TrainingState) -> dict[str, Any]:
        """The one file of stage 0."""
        [optimizer], [model], [others] = state.optimizers, self._source.models, state.others.values()
        saved = optimizer.state_dict(with_names=False)
        if state.masters:
            masters = [list(map(state.masters.__getitem__, group.names or [])) for group in optimizer.groups]
            saved = model["optimizer"] | {"optimizer_state_dict": saved, "fp32_groups": masters}
        return model | others | {"module": OrderedDict(state.models["module"]), "optimizer": saved}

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
        has_trainers_groups = _TRAINERS_SCHEDULE in self.location.sizes and "optimizer" not in config
        if not has_trainers_groups or len(groups) > 1 or any(len(shape) < 2 for shape in groups[0].shapes.values()):
            return optimizer
        [decayed] = optimizer.groups
        return replace(optimizer, groups=[decayed, ParamGroup(decayed.settings | {"weight_decay": 0.0}, [], [])])


def _extend_schedule(path: Path, groups: int) -> None:
    """Give the Trainer's schedule the first group's entries for the one that has come back."""
    schedule = read_pickle(path)
    for key in _BY_GROUP & schedule.keys():
        schedule[key] = [schedule[key][0] for _ in range(groups)]
    write_pickle(schedule, path)
