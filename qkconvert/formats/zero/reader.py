"""One DeepSpeed save as whole, named tensors, which stay on disk until they are loaded."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import InputError, first_line
from ...lazy import Lazy, leaves
from ...location import Location
from ...records import Record
from ..format import CannotCarry, Key, OptimizerState, ParamGroup, ParamState, TrainingState
from ..pickles.reader import read_pickle
from .files import FROM_EVERY_NODE, check_ranks, find_zero_files, unsupported
from .partitions import Flat, Layout, Overlapping, Partitioning, Shapes, Striped
from .settings import find_partitioning, joined

_Unpack = Callable[[ParamState], ParamState]
_PARALLELISM = {"tp_degree": "tensor parallelism", "pp_degree": "pipeline parallelism"}
_SAMPLE = 4096  # elements that tell one weight from another


class Shard:
    """One rank's optim_states file."""

    def __init__(self, file: str, content: dict[str, Any]) -> None:
        self.file, self.content = file, content
        self.zero: dict[str, Any] = content["optimizer_state_dict"]
        self.is_stage_3 = "fp32_flat_groups" in self.zero
        self.stage = self.zero.get("zero_stage")
        self.masters_key = "fp32_flat_groups" if self.is_stage_3 else "single_partition_of_fp32_groups"
        self.optimizer_key = "optimizer_state_dict" if self.is_stage_3 else "base_optimizer_state"
        self.masters: list[Lazy] = self.zero[self.masters_key]
        self.optimizer: dict[str, Any] = self.zero[self.optimizer_key]  # whose parameters are the flat tensors

    def state_of(self, index: int) -> ParamState:
        return self.optimizer["state"].get(index, {})


class Group(NamedTuple):
    """One of the optimizer's groups."""

    settings: dict[str, Any]
    shapes: Shapes  # in the optimizer's order
    flats: dict[int, Flat]  # by their numbers in the optimizer
    is_overlapping: bool = False  # its state has that layout, and not the flat tensor's own


class ZeroCheckpoint:
    """Opening it raises `InputError` unless its files are whole, agree, and are cut exactly as we would cut them."""

    def __init__(self, location: Location) -> None:
        self.location, self.files = location, find_zero_files(location)
        try:
            self._open()
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            feature = f"unfamiliar contents ({first_line(error)})"
            raise self._unsupported(feature) from error

    @property
    def module(self) -> dict[str, Lazy]:
        """The model's state_dict, in the dtypes that it trains in. In stage 3 the parameters are empty."""
        return self.models[0]["module"]

    @cached_property
    def weights(self) -> dict[str, Lazy]:
        """The best copy of each tensor, which is the master for those that train."""
        weights = {name: tensor for name, tensor in self.module.items() if tensor.numel}
        weights |= _unpartitioned_masters(self.models[0]) if self.is_stage_0 else self._frozen | self._masters
        for alias, name in self._aliases().items():
            if name in weights:
                weights[alias] = weights[name]
        return weights

    def training_state(self, unpack: _Unpack) -> TrainingState:
        """`unpack` gives a partition's state with one value for each weight, if it is stored in another way."""
        if self.is_stage_0:
            return _unpartitioned_state(self.models[0])
        if not self.shards:
            raise CannotCarry("DeepSpeed's optim_states files are not there", "If a copy has them, convert that one.")
        groups, states = [], dict[Key, ParamState]()
        for group in self.groups:
            groups.append(ParamGroup(group.settings, list(group.shapes), list(group.shapes)))
            states |= self._states(group, unpack)
        return TrainingState([OptimizerState(groups, states)], self._masters)

    def _open(self) -> None:
        if not self.files.model:
            cause = f"{self.location.name} has {self.files.optimizer[0]}, but no model_states file beside it."
            raise InputError(cause, FROM_EVERY_NODE)
        self.models: list[dict[str, Any]] = [self._read(file) for file in self.files.model]
        self.ranks: int = self.models[0]["dp_world_size"]
        self.is_stage_3 = "zero_pp_rank" in self.files.model[0].rpartition("/")[2]
        self.is_stage_0 = self.models[0].get("optimizer") is not None
        self._refuse_parallelism()
        self.shards = [Shard(file, self._read(file)) for file in self.files.optimizer]
        self._check_shards()
        self._frozen = self._gather_frozen()
        self.groups: list[Group] = []
        if self.shards:
            self._cut_groups()

    def _read(self, file: str) -> dict[str, Any]:
        return read_pickle(self.location.fetch(file))

    def _refuse_parallelism(self) -> None:
        """The names of the files tell too, unless only one rank's were copied."""
        model = self.models[0]
        for key, feature in _PARALLELISM.items():
            if model.get("checkpoint_parallel_dimensions", {}).get(key, 1) > 1:
                raise self._unsupported(feature)
        if model["module"] is None:
            raise self._unsupported("pipeline parallelism")
        if model["mp_world_size"] > 1:
            raise self._unsupported("tensor parallelism")
        if model.get("num_experts"):
            raise self._unsupported("expert parallelism")

    def _check_shards(self) -> None:
        check_ranks(self.location, self.files.model, self.ranks if self.is_stage_3 else 1)
        for file, model in zip(self.files.model, self.models, strict=True):
            if model["param_shapes"] != self.models[0]["param_shapes"]:
                raise self._mixed(self.files.model[0], file, "stages of ZeRO, or runs")
            if model["global_steps"] != self.models[0]["global_steps"]:
                raise self._mixed(self.files.model[0], file)
        if self.models[0].get("frozen_param_fragments"):  # or stage 3's may well be the same
            self.location.refuse_copies(self.files.model)
        if not self.shards:
            return
        self.location.refuse_copies(self.files.optimizer)
        first = self.shards[0]
        for shard in self.shards:
            if shard.is_stage_3 != self.is_stage_3 or shard.stage != first.stage:
                other = self.files.model[0] if shard.is_stage_3 != self.is_stage_3 else first.file
                raise self._mixed(other, shard.file, "stages of ZeRO")
        if not isinstance(first.optimizer, dict):
            raise self._unsupported("elastic_checkpoint")
        check_ranks(self.location, self.files.optimizer, self.ranks)
        progress = _progress(first)
        for shard in self.shards[1:]:
            if _progress(shard) != progress:
                raise self._mixed(first.file, shard.file)

    def _cut_groups(self) -> None:
        """Cuts the source's groups as the output's will be cut, which must give just what the files hold."""
        first, saved_shapes = self.shards[0], self.models[0]["param_shapes"]
        self.partitioning: Partitioning = find_partitioning(self.location, self.models[0], first.zero)
        for group in first.optimizer["param_groups"]:
            saved = [saved_shapes[index] for index in group["params"]]
            shapes = self.partitioning.in_optimizer_order(joined(saved))
            flats = self.partitioning.cut(shapes)
            if [list(flat.shapes) for flat in flats] != list(map(list, saved)):
                raise self._unsupported("sub-groups that its sub_group_size doesn't give")
            settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            numbered = dict(zip(group["params"], flats, strict=True))
            self.groups.append(Group(settings, shapes, numbered, self._is_overlapping(settings, numbered)))
        for rank, shard in enumerate(self.shards):
            for index, flat in self._flats().items():
                if shard.masters[index].numel not in (flat.length, flat.length - flat.padding(rank)):
                    raise self._unsupported(f"partitions of other sizes than ZeRO's ({shard.file})")

    def _aliases(self) -> dict[str, str]:
        """The first name of each tied weight, by its other names. Stage 0 tells only by saving them as one tensor."""
        if not self.is_stage_0:
            return self.models[0].get("shared_params") or {}
        first_names: dict[int, str] = {}
        return {name: first_names.setdefault(id(tensor), name) for name, tensor in self.module.items()}

    def _flats(self) -> dict[int, Flat]:
        return {index: flat for group in self.groups for index, flat in group.flats.items()}

    @cached_property
    def _masters(self) -> dict[str, Lazy]:
        masters: dict[str, Lazy] = {}
        for index, flat in self._flats().items():
            partitions = [shard.masters[index] for shard in self.shards]
            masters |= {name: flat.gather(name, partitions) for name in flat.shapes}
        return masters

    def _gather_frozen(self) -> dict[str, Lazy]:
        """Stage 3 keeps each rank's part of a frozen parameter in that rank's model_states file."""
        if not self.is_stage_3:
            return {}
        frozen = {}
        for name, shape in (self.models[0].get("frozen_param_shapes") or {}).items():
            flat = Striped.of({name: shape}, self.ranks)
            partitions = [model["frozen_param_fragments"][name] for model in self.models]
            if any(partition.numel != flat.length for partition in partitions):
                raise self._unsupported(f"a frozen parameter of another size than ZeRO's ({name})")
            frozen[name] = flat.gather(name, partitions)
        return frozen

    def _is_overlapping(self, settings: dict[str, Any], flats: dict[int, Flat]) -> bool:
        """Muon's state is, in stages 1 and 2, unless it is offloaded."""
        if self.is_stage_3 or not settings.get("use_muon"):
            return False
        [(index, flat)] = flats.items()
        return _fits(Overlapping(flat), [shard.state_of(index) for shard in self.shards])

    def _states(self, group: Group, unpack: _Unpack) -> dict[Key, ParamState]:
        states: dict[Key, ParamState] = {}
        for index, flat in group.flats.items():
            layout = Overlapping(flat) if group.is_overlapping else flat
            by_rank = [unpack(shard.state_of(index)) for shard in self.shards]
            if not _fits(layout, by_rank):
                keys = ", ".join(map(str, by_rank[0]))
                raise CannotCarry(f"its state ({keys}) has no value for each weight, so ZeRO's can't be cut again")
            if by_rank[0]:
                states |= {name: _own_part(layout, name, by_rank) for name in flat.shapes}
        return states

    def _unsupported(self, feature: str) -> InputError:
        return unsupported(self.location, feature)

    def _mixed(self, one: str, other: str, of: str = "steps") -> InputError:
        cause = f"In {self.location.name}, {one} and {other} are from different {of}."
        return InputError(cause, "Copy the files of one save from every node, or convert an earlier checkpoint.")


def is_elementwise(value: Any) -> bool:
    """Whether an entry of a partition's state has a value for each weight, unlike a count or a setting."""
    return isinstance(value, Lazy) and len(value.shape) > 0


def _fits(layout: Layout, by_rank: list[ParamState]) -> bool:
    """Whether every rank has the same entries, with tensors of the layout's length."""
    for rank, state in enumerate(by_rank):
        shapes = {tuple(tensor.shape) for tensor in leaves(state)}
        if state.keys() != by_rank[0].keys() or leaves(state, Record) or shapes - {(), (layout.length_on(rank),)}:
            return False
    return True


def _own_part(layout: Layout, name: str, by_rank: list[Any]) -> Any:
    """One parameter's state: its own part of the moments, and the step count that it shares with the others."""
    first = by_rank[0]
    if isinstance(first, dict):
        return {key: _own_part(layout, name, [state[key] for state in by_rank]) for key in first}
    return layout.gather(name, by_rank) if is_elementwise(first) else first


def _progress(shard: Shard) -> list[float]:
    """The step counts and learning rates, on which all ranks of one save agree."""
    tables = [*shard.optimizer["param_groups"], *shard.optimizer["state"].values()]
    values = [table[key] for table in tables for key in ("step", "lr") if key in table]
    return [float(value.load() if isinstance(value, Lazy) else value) for value in values]


def _unpartitioned_state(model: dict[str, Any]) -> TrainingState:
    """Stage 0 keeps an ordinary optimizer in its model_states file. In 16 bits it has masters, without names."""
    saved = model["optimizer"]
    if "param_groups" in saved:
        return TrainingState([OptimizerState.of(saved)])
    if not (masters := _unpartitioned_masters(model)):
        cause = "DeepSpeed's stage 0 saved it in a form that names no parameter, as it does with FusedAdam"
        raise CannotCarry(cause)
    optimizer, names = OptimizerState.of(saved["optimizer_state_dict"]), iter(masters)
    groups = [replace(group, names=[next(names) for _ in group.keys]) for group in optimizer.groups]
    return TrainingState([replace(optimizer, groups=groups)], masters)


def _unpartitioned_masters(model: dict[str, Any]) -> dict[str, Lazy]:
    """The masters in the optimizer's order, each named after the weight that it rounds to. Empty if one has none."""
    unnamed = {name: (weight, _sample(weight)) for name, weight in model["module"].items()}
    masters = {}
    for group in model["optimizer"].get("fp32_groups", []):
        for master in group:
            sample = _sample(master)
            for name, (weight, rounded) in unnamed.items():
                if weight.shape == master.shape and torch.equal(sample.to(weight.dtype), rounded):
                    masters[name] = master
                    del unnamed[name]
                    break
            else:
                return {}
    return masters


def _sample(tensor: Lazy) -> Tensor:
    return tensor.flat(0, min(tensor.numel, _SAMPLE)).load()
