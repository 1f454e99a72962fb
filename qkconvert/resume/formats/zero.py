"""DeepSpeed's checkpoints. ZeRO's flat partitions shift when gains are added, so they are all cut again."""

import itertools
import shutil
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...checkpoint.lazy import Lazy, leaves, map_leaves
from ...checkpoint.location import Location
from ...checkpoint.pickles import read_pickle
from ...checkpoint.records import Global, Record
from ...checkpoint.training_state import CannotCarry, Key, OptimizerState, ParamGroup, ParamState, TrainingState
from ...checkpoint.zero.files import LATEST, RECOVERY_SCRIPTS
from ...checkpoint.zero.partitions import Joined, Layout, Overlapping, Striped
from ...checkpoint.zero.reader import Group, ZeroCheckpoint, is_elementwise
from ...families.names import is_qk_projection
from ...results.resumption import Part
from ..storage import write_pickle

_Files = Iterator[tuple[str, dict[str, Any]]]  # the source's path of each, and its new content
_SCRATCH_FILE = "computed.tmp"
_TRAINERS_SCHEDULE = "scheduler.pt"
_BY_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs"}  # the lists in a schedule's state
_DEEPSPEEDS_TENSORS = ("module", "optimizer", "frozen_param_fragments")
_FRAGMENT = Global("deepspeed.utils.tensor_fragment", "fragment_address")


class Zero:
    """The output has the source's files, for the same ranks. What says nothing of the parameters passes through."""

    def __init__(self, location: Location, state_dict_in: Callable[[Path], dict[str, Lazy]]) -> None:
        """`state_dict_in` reads the converted model's state_dict from a folder that holds its weights."""
        self._location, self._state_dict_in = location, state_dict_in

    def read(self) -> TrainingState:
        self._source = ZeroCheckpoint(self._location)
        state = self._source.training_state()
        self._refuse_copies_of_the_weights()
        if self._source.is_stage_0:
            return state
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
        tag = self._source.files.tag or self._location.folder.name
        (folder / tag).mkdir(parents=True, exist_ok=True)
        weights = self._state_dict_in(folder)
        files = self._unpartitioned if self._source.is_stage_0 else self._partitioned
        for file, content in files(state, weights, folder):
            write_pickle(content, folder / tag / Path(file).name)
        for script in RECOVERY_SCRIPTS:
            if script in self._location.sizes:
                shutil.copy(self._location.fetch(script), folder / script)
        (folder / LATEST).write_text(tag, encoding="utf-8")

    def _unpartitioned(self, state: TrainingState, weights: dict[str, Lazy], folder: Path) -> _Files:
        [optimizer], [model], [file] = state.optimizers, self._source.models, self._source.files.model
        saved = optimizer.state_dict(with_names=False)
        if state.masters:
            masters = [list(map(state.masters.__getitem__, group.names or [])) for group in optimizer.groups]
            saved = model["optimizer"] | {"optimizer_state_dict": saved, "fp32_groups": masters}
        yield file, model | {"module": OrderedDict(weights), "optimizer": saved}

    def _partitioned(self, state: TrainingState, weights: dict[str, Lazy], folder: Path) -> _Files:
        source, [optimizer] = self._source, state.optimizers
        groups = self._cut(optimizer, state.masters)
        tensors = optimizer.states, state.masters, self._frozen(weights, state.masters)
        with _computed_once(tensors, folder / _SCRATCH_FILE) as (states, masters, frozen):
            for rank, file in enumerate(source.files.optimizer):
                yield file, self._optim_states(rank, groups, states, masters)
            for rank, file in enumerate(source.files.model):
                yield file, self._model_states(rank, groups, weights, frozen)
        if len(groups) > len(source.groups):
            self._write_schedule(folder, len(groups))

    def _refuse_copies_of_the_weights(self) -> None:
        """A script's client_state passes through, so an average of the weights in it would keep the old q and k."""
        weights = self._source.weights()
        shapes = {tuple(t.shape) for name, t in weights.items() if is_qk_projection(name) and len(t.shape) == 2}
        for key, value in self._source.models[0].items():
            if key not in _DEEPSPEEDS_TENSORS and any(tuple(tensor.shape) in shapes for tensor in leaves(value)):
                cause = f"DeepSpeed's client_state has a copy of the weights under {key!r}, with the source's q and k"
                raise CannotCarry(cause, "Load the checkpoint in your script, and save it again without that key.")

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

    def _cut(self, optimizer: OptimizerState, masters: dict[str, Lazy]) -> list[Group]:
        groups, numbers = [], itertools.count()
        for index, group in enumerate(optimizer.groups):
            shapes = {str(name): torch.Size(masters[str(name)].shape) for name in group.keys}
            if shapes or index < len(self._source.groups):
                flats = {next(numbers): flat for flat in self._source.partitioning.cut(shapes)}
                groups.append(Group(group.settings, shapes, flats))
        return groups

    def _frozen(self, weights: dict[str, Lazy], masters: dict[str, Lazy]) -> dict[str, Lazy]:
        """The parameters that no group holds, if the source saved its own. A tied one counts under its first name."""
        model = self._source.models[0]
        if model.get("frozen_param_shapes") is None:
            return {}
        left_out = {*masters, *model["buffer_names"], *model["shared_params"]}
        return {name: tensor for name, tensor in weights.items() if name not in left_out}

    def _optim_states(
        self, rank: int, groups: list[Group], states: dict[Key, ParamState], masters: dict[str, Lazy]
    ) -> dict[str, Any]:
        shard = self._source.shards[rank]
        flat_states, flat_masters, param_groups = {}, [], []
        for place, group in enumerate(groups):
            like = self._source.groups[min(place, len(self._source.groups) - 1)]
            param_groups.append(group.settings | {"params": list(group.flats)})
            for index, flat in group.flats.items():
                if old := shard.state_of(next(iter(like.flats), 0)):
                    layout = Overlapping(flat) if self._source.is_overlapping(like) else flat
                    flat_states[index] = _partition_state(layout, rank, {n: states[n] for n in flat.shapes}, old)
                master = flat.partition(rank, masters, shard.masters[0].dtype)
                is_trimmed = "zero_stage" in shard.zero  # BF16_Optimizer keeps the padding
                flat_masters.append(master.flat(0, flat.length - flat.padding(rank)) if is_trimmed else master)
        optimizer = shard.optimizer | {"state": flat_states, "param_groups": param_groups}
        zero = shard.zero | {shard.optimizer_key: optimizer, shard.masters_key: flat_masters}
        if not shard.is_stage_3:
            zero |= {key: value for key, value in _layout(groups, rank).items() if key in zero}
        return shard.content | {"optimizer_state_dict": zero}

    def _model_states(
        self, rank: int, groups: list[Group], weights: dict[str, Lazy], frozen: dict[str, Lazy]
    ) -> dict[str, Any]:
        source = self._source
        model = dict(source.models[rank])
        model["param_shapes"] = [OrderedDict(flat.shapes) for group in groups for flat in group.flats.values()]
        model["module"] = OrderedDict(weights | frozen)
        fragments = OrderedDict(frozen)
        if source.is_stage_3:
            for name in weights:
                if name not in model["buffer_names"]:
                    model["module"][name] = torch.empty(0, dtype=weights[name].dtype)
            for name, tensor in frozen.items():
                fragments[name] = Striped.of({name: tensor.shape}, source.ranks).partition(rank, frozen, tensor.dtype)
        if model.get("frozen_param_shapes") is not None:
            model["frozen_param_shapes"] = OrderedDict({name: torch.Size(frozen[name].shape) for name in frozen})
            model["frozen_param_fragments"] = fragments
        return model


def _partition_state(layout: Layout, rank: int, by_name: dict[str, Any], old: Any) -> Any:
    """One rank's state for a flat tensor. Its parameters share one step count, so that is kept from the `old` state."""
    if isinstance(old, dict):
        state = {}
        for key, value in old.items():
            state[key] = _partition_state(layout, rank, {name: own[key] for name, own in by_name.items()}, value)
        return state
    if is_elementwise(old):
        return layout.partition(rank, by_name, old.dtype)
    return old.load() if isinstance(old, Lazy) else old  # a copy, or sub-groups would all raise the same count


def _layout(groups: list[Group], rank: int) -> dict[str, Any]:
    """What stages 1 and 2 note about their partitions. ds_to_universal.py goes by the slices."""
    layout: dict[str, list[Any]] = {}
    for group in groups:
        [flat] = group.flats.values()
        assert isinstance(flat, Joined)
        slices = OrderedDict()
        for name in group.shapes:
            piece = flat.piece(name, rank)
            if piece.length:
                slices[name] = Record(_FRAGMENT, state={"numel": piece.length, "start": piece.in_partition})
        layout.setdefault("param_slice_mappings", []).append(slices)
        layout.setdefault("group_paddings", []).append(flat.padding(rank))
        layout.setdefault("param_alignment_paddings", []).append(flat.gaps())
        layout.setdefault("partition_count", []).append(flat.ranks)
    return layout


@contextmanager
def _computed_once(tree: Any, scratch: Path) -> Iterator[Any]:
    """The tree, with the tensors that must be computed whole kept in a file, or each rank would compute them again."""
    computed = [tensor for tensor in leaves(tree) if not tensor.stream]
    write_pickle(computed, scratch)
    stored = dict(zip(map(id, computed), read_pickle(scratch), strict=True))
    try:
        yield map_leaves(tree, Lazy, lambda tensor: stored.get(id(tensor), tensor))
    finally:
        scratch.unlink()
