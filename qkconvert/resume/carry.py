"""The converted model's training state, made from the source's. Nothing here knows of files."""

import itertools
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from ..checkpoint.lazy import Lazy, map_leaves
from ..checkpoint.training_state import CannotCarry, Key, OptimizerState, ParamGroup, ParamState, TrainingState
from ..engine.conversion import Converted
from .groups import Names, decays_gains, possible_names, regroup
from .moments import Moments, is_adam
from .param_mapping import ParamMapping, wrapper_prefix

_PATCH = "To keep it, load the checkpoint in your script, call qkconvert.patch(..., optimizer=optimizer), and save."
_WARM_UP = "Warm the learning rate up again for a few hundred steps."


@dataclass(frozen=True)
class Hints:
    """What can help to name the parameters of an optimizer that only numbers them."""

    folder: Path | None = None  # the checkpoint's, which may hold training_args.bin
    names_file: Path | None = None  # the user's own list


@dataclass(frozen=True)
class Restart:
    """Parameters whose optimizer state starts afresh."""

    names: list[str]  # in the source
    cause: str  # completes "They start afresh: "
    remedy: str


@dataclass
class Outcome:
    """What will become of the state. The groups' settings, and so the learning rates, always pass through."""

    optimizers: list[str] = field(default_factory=list)  # the kinds that were recognized, such as "Adam"
    carried: list[str] = field(default_factory=list)  # the source's parameters whose state is kept or mapped
    restarts: list[Restart] = field(default_factory=list)
    masters: bool = False  # fp32 master weights are carried
    decays_gains: bool = False  # the new gains join a group that has weight decay


class Carry:
    """A plan for one run's state. Making it reads no large tensor, and raises `CannotCarry` if all would be lost."""

    def __init__(self, state: TrainingState, mapping: ParamMapping, hints: Hints | None = None) -> None:
        self._state, self._mapping = state, mapping
        self.outcome = Outcome(masters=bool(state.masters))
        self._plans = [self._plan(optimizer) for optimizer in state.optimizers]

    def tensor_bytes(self) -> list[int]:
        """The size of each of the source's tensors that is carried."""
        sizes: list[int] = []
        carried = [self._state.masters, *(plan.states for plan in self._plans)]
        map_leaves(carried, Lazy, lambda lazy: sizes.append(lazy.nbytes))
        return sizes

    def apply(self, converted: Converted) -> TrainingState:
        """Return the converted model's state, whose tensors are worked out as they are loaded.

        Every group has `names`, in the order in which the same script will build it. Keys are numbers or names, as
        they came, and names keep any prefix that a wrapper gave them.
        """
        moments = Moments(self._mapping, self._mapping.target_architecture, converted)
        return TrainingState([plan.apply(moments) for plan in self._plans], self._masters(converted))

    def _plan(self, optimizer: OptimizerState) -> "_Plan":
        mapping, states = self._mapping, optimizer.states
        keys = [group.keys for group in optimizer.groups]
        settings = [group.settings for group in optimizer.groups]
        given = [
            (group.names or []) if optimizer.is_numbered else list(map(str, group.keys)) for group in optimizer.groups
        ]
        prefix = wrapper_prefix(itertools.chain(*given))
        namings = [[[name.removeprefix(prefix) for name in names] for names in given]]
        if list(map(len, given)) != list(map(len, keys)):
            shapes = {key: state["exp_avg"].shape for key, state in states.items() if is_adam(state)}
            namings = possible_names([list(map(shapes.get, group)) for group in keys], mapping.source)
        if not namings or not set(itertools.chain(*namings[0])) <= mapping.source.keys():
            raise CannotCarry("its groups can't be matched to the model's parameters", _PATCH)
        pairs = zip(itertools.chain(*namings[0]), itertools.chain(*keys), strict=True)
        named = {name: states[key] for name, key in pairs if states.get(key)}
        restart = None
        if not all(map(is_adam, named.values())):
            kinds = ", ".join(sorted({str(key) for state in named.values() for key in state}))
            restart = Restart(list(named), f"it is not Adam or AdamW in floating point (it holds {kinds})", _WARM_UP)
        elif any(state["exp_avg"].shape != mapping.source[name] for name, state in named.items()):
            raise CannotCarry("its shapes are not the model's")
        elif named and len(namings) > 1:
            restart = Restart(list(named), "some parameters were frozen, and it doesn't tell which", _PATCH)
        if restart and not optimizer.is_numbered:  # FSDP refuses a state that has no moments
            raise CannotCarry(restart.cause, restart.remedy)
        if restart:
            self.outcome.restarts.append(restart)
            named = {}
        if named:
            self.outcome.optimizers.append("Adam")
        groups = regroup(namings[0], settings, mapping)
        self.outcome.carried += named
        self.outcome.decays_gains |= decays_gains(groups, settings)
        return _Plan(optimizer, groups, named, prefix)

    def _masters(self, converted: Converted) -> dict[str, Lazy]:
        """The source's master weights where nothing changed, and else the converted model's own weights."""
        prefix = wrapper_prefix(self._state.masters)
        old = {name.removeprefix(prefix): lazy for name, lazy in self._state.masters.items()}
        masters = {}
        for name, shape in self._mapping.target.items():
            like = old.get(self._mapping.source_of(name))
            if like and converted.is_changed(name):
                masters[prefix + name] = Lazy(shape, like.dtype, partial(_read, converted, name, like.dtype))
            elif like and name in self._mapping.new:  # a bias that the new class has, and that stays zero
                masters[prefix + name] = Lazy(shape, like.dtype, partial(torch.zeros, shape, dtype=like.dtype))
            elif like:
                masters[prefix + name] = like
        return masters


def _read(converted: Converted, name: str, dtype: torch.dtype) -> torch.Tensor:
    return converted.unrounded(name).to(dtype)


@dataclass(frozen=True)
class _Plan:
    source: OptimizerState
    groups: Names  # of the converted model
    states: dict[str, ParamState]  # of the source, by name
    prefix: str

    def apply(self, moments: Moments) -> OptimizerState:
        by_name = moments.translate(self.states)
        numbers = itertools.count()
        groups, states = [], dict[Key, ParamState]()
        for group, names in zip(self.source.groups, self.groups, strict=True):
            saved_names = [self.prefix + name for name in names]
            keys: list[Key] = [next(numbers) if self.source.is_numbered else name for name in saved_names]
            groups.append(ParamGroup(group.settings, keys, saved_names))
            states |= {key: by_name[name] for key, name in zip(keys, names, strict=True) if name in by_name}
        return replace(self.source, groups=groups, states=states)
