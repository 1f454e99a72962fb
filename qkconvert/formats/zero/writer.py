"""The files of stages 1 to 3, whose flat partitions shift when gains are added."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from ...lazy import Lazy, leaves, map_leaves
from ...records import Global, Record
from ..format import Key, ParamState, TrainingState
from ..pickles.reader import read_pickle
from ..pickles.writer import write_pickle
from .partitions import Joined, Layout, Overlapping, Striped
from .quantized import dequantized, quantized
from .reader import Group, ZeroCheckpoint, is_elementwise

_Item = TypeVar("_Item")
_FRAGMENT = Global("deepspeed.utils.tensor_fragment", "fragment_address")


class Repartition:
    """The converted model's groups, cut for the source's ranks as DeepSpeed will cut them when it resumes."""

    def __init__(self, source: ZeroCheckpoint, state: TrainingState) -> None:
        [self._optimizer] = state.optimizers
        self._source, self._masters, self._weights = source, state.masters, dict(state.models["module"])
        self._others = state.others
        self.groups: list[Group] = []
        numbers = itertools.count()
        for place, group in enumerate(self._optimizer.groups):
            shapes = {name: torch.Size(state.masters[name].shape) for name in map(str, group.keys)}
            if shapes or place < len(source.groups):
                flats = {next(numbers): flat for flat in source.partitioning.cut(shapes)}
                self.groups.append(Group(group.settings, shapes, flats))

    def files(self, scratch: Path) -> Iterator[tuple[str, dict[str, Any]]]:
        """The name and content of each. `scratch` is a file to work in, which must last until the last is written."""
        tensors = self._optimizer.states, self._masters, self._frozen()
        with _computed_once(tensors, scratch) as (states, masters, frozen):
            for rank, file in enumerate(self._source.files.optimizer):
                yield file, self._optim_states(rank, states, masters)
            for rank, file in enumerate(self._source.files.model):
                yield file, self._model_states(rank, frozen)

    def _frozen(self) -> dict[str, Lazy]:
        """The parameters that no group holds, if the source saved its own. A tied one counts under its first name."""
        model = self._source.models[0]
        if model.get("frozen_param_shapes") is None:
            return {}
        left_out = {*self._masters, *model["buffer_names"], *model.get("shared_params", {})}
        return {name: tensor for name, tensor in self._weights.items() if name not in left_out}

    def _optim_states(self, rank: int, states: dict[Key, ParamState], masters: dict[str, Lazy]) -> dict[str, Any]:
        shard = self._source.shards[rank]
        is_trimmed = "zero_stage" in shard.zero  # BF16_Optimizer keeps the padding of its masters
        flat_states: dict[int, ParamState] = {}
        flat_masters, param_groups = [], []
        for place, group in enumerate(self.groups):
            param_groups.append(group.settings | {"params": list(group.flats)})
            flat_states |= self._group_state(rank, group, _at_or_last(self._source.groups, place), states)
            for flat in group.flats.values():
                master = flat.partition(rank, masters, shard.masters[0].dtype)
                flat_masters.append(master.flat(0, flat.length - flat.padding(rank)) if is_trimmed else master)
        optimizer = shard.optimizer | {"state": flat_states, "param_groups": param_groups}
        zero = shard.zero | {shard.optimizer_key: optimizer, shard.masters_key: flat_masters}
        if not shard.is_stage_3:
            zero |= {key: value for key, value in _notes(self.groups, rank).items() if key in zero}
        return shard.content | {"optimizer_state_dict": zero}

    def _group_state(
        self, rank: int, group: Group, like: Group, states: dict[Key, ParamState]
    ) -> dict[int, ParamState]:
        """One rank's state for each flat tensor of a group, in the form in which the source's group `like` had it."""
        flat_states = {}
        for place, (index, flat) in enumerate(group.flats.items()):
            old = self._source.shards[rank].state_of(_at_or_last(list(like.flats) or [0], place))
            if old:
                layout = Overlapping(flat) if like.is_overlapping else flat
                by_name = {name: states[name] for name in flat.shapes}
                flat_states[index] = quantized(_partition_state(layout, rank, by_name, dequantized(old)), old)
        return flat_states

    def _model_states(self, rank: int, frozen: dict[str, Lazy]) -> dict[str, Any]:
        source, weights = self._source, self._weights
        model = source.models[rank] | self._others[source.files.model[rank]]
        model["param_shapes"] = [OrderedDict(flat.shapes) for group in self.groups for flat in group.flats.values()]
        model["module"] = OrderedDict(weights | frozen)
        fragments = OrderedDict(frozen)
        if source.is_stage_3:
            empty = {tensor.dtype: torch.empty(0, dtype=tensor.dtype) for tensor in weights.values()}
            for name in weights:
                if name not in model["buffer_names"]:
                    model["module"][name] = empty[weights[name].dtype]
            for name, tensor in frozen.items():
                fragments[name] = Striped.of({name: tensor.shape}, source.ranks).partition(rank, frozen, tensor.dtype)
        if model.get("frozen_param_shapes") is not None:
            model["frozen_param_shapes"] = OrderedDict({name: torch.Size(frozen[name].shape) for name in frozen})
            model["frozen_param_fragments"] = fragments
        return model


def _at_or_last(items: Sequence[_Item], place: int) -> _Item:
    return items[min(place, len(items) - 1)]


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


def _notes(groups: list[Group], rank: int) -> dict[str, Any]:
    """What stages 1 and 2 note about their partitions. ds_to_universal.py goes by the slices."""
    notes: dict[str, list[Any]] = {}
    for group in groups:
        [flat] = group.flats.values()
        assert isinstance(flat, Joined)
        slices = OrderedDict()
        for name in group.shapes:
            piece = flat.piece(name, rank)
            if piece.length:
                slices[name] = Record(_FRAGMENT, state={"numel": piece.length, "start": piece.in_partition})
        notes.setdefault("param_slice_mappings", []).append(slices)
        notes.setdefault("group_paddings", []).append(flat.padding(rank))
        notes.setdefault("param_alignment_paddings", []).append(flat.gaps())
        notes.setdefault("partition_count", []).append(flat.ranks)
    return notes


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
