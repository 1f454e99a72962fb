"""The converted model's training state, made from the source's. Nothing here knows how it is saved."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..engine.conversion import Converted
from ..errors import DamagedState, InputError
from ..families.names import peers
from ..formats.format import CannotCarry, Key, OptimizerState, ParamGroup, ParamState, TrainingState
from ..lazy import Lazy, leaves, map_leaves
from .changes import Changes
from .groups import GuessedGains, Names, decays_gains, guessed_gains, regroup
from .names_file import WRITE_NAMES, in_groups, read_names
from .naming import NameSearch, Naming, Slot
from .param_mapping import ParamMapping
from .rules import Role, Unpacked
from .saved_names import SavedNames
from .states import States
from .weight_copies import WeightCopies

_WATCH = "Watch the loss in the first steps."


@dataclass(frozen=True)
class NameHints:
    """What can help to name the parameters of an optimizer that only numbers them."""

    folder: Path | None = None  # the checkpoint's, which may hold training_args.bin
    names_file: Path | None = None  # the user's own list
    recorded: Sequence[str] = ()  # by LogitWatch. They are stale if the run went on without it after a rescue


@dataclass(frozen=True)
class Restart:
    """Parameters whose optimizer state starts afresh."""

    names: list[str]  # in the source; only their number is certain where the cause is a doubt about names
    cause: str  # completes "They start afresh: "
    remedy: str


@dataclass
class StateOutcome:
    """What will become of the state. The groups' settings, and so the learning rates, always pass through."""

    optimizers: list[str] = field(default_factory=list)  # the rules that were used, such as "Adam"
    carried: list[str] = field(default_factory=list)  # the source's parameters whose state is kept or mapped
    restarts: list[Restart] = field(default_factory=list)
    masters: bool = False  # fp32 master weights are carried
    holds_weights: bool = False  # the optimizer may hold a copy of the weights, as schedule-free's z is
    decays_gains: bool = False  # the new gains join a group that has weight decay
    guessed_gains: GuessedGains | None = None  # the script must be made to agree


class StateConversion:
    """A plan for one run's state. Making it reads no tensor, and raises `CannotCarry` if all would be lost."""

    def __init__(self, state: TrainingState, mapping: ParamMapping, hints: NameHints | None = None) -> None:
        self._state, self._mapping = state, mapping
        self._groups = [(optimizer, group) for optimizer in state.optimizers for group in optimizer.groups]
        self._settings = [group.settings for _, group in self._groups]
        self._is_numbered = all(optimizer.is_numbered for optimizer in state.optimizers)
        self._saved_names = SavedNames(mapping)
        self.outcome = StateOutcome(masters=bool(state.masters))

        self._copies = WeightCopies([optimizer.extras for optimizer in state.optimizers], mapping)
        self._refuse_unplaced_copies()
        naming = self._name(hints or NameHints())
        self._old_groups = naming.groups
        self._new_groups = regroup(naming.groups, self._settings, mapping)
        self._held = self._by_name(naming.groups)
        self._restart_doubtful(naming)
        self._restart_unmappable()
        self._describe()

    def tensor_bytes(self) -> list[int]:
        """The size of each of the source's tensors that is carried."""
        carried = [self._state.masters, *(held.saved for held in self._held.values())]
        return [lazy.nbytes for lazy in leaves(carried)]

    def apply(self, converted: Converted) -> TrainingState:
        """Return the converted model's state, whose tensors are worked out as they are loaded.

        Every group has `names`, in the order in which the same script will build it. Keys are numbers or names, as
        they came, and names keep what a wrapper added to them. Loading a tensor that is not finite is refused.
        """
        changes = Changes(self._mapping, converted)
        states = States(self._held, changes, can_reset_counts=self._is_numbered)
        all_extras = self._copies.apply(converted)
        optimizers, first_place = [], 0
        for optimizer, extras in zip(self._state.optimizers, all_extras, strict=True):
            optimizers.append(replace(self._new_optimizer(optimizer, first_place, states), extras=extras))
            first_place += len(optimizer.groups)
        return replace(self._state, optimizers=optimizers, masters=self._masters(changes))

    # Naming.

    def _name(self, hints: NameHints) -> Naming:
        given = []
        for optimizer, group in self._groups:
            given.append((group.names or []) if optimizer.is_numbered else list(map(str, group.keys)))
        sizes = [len(group.keys) for _, group in self._groups]
        if list(map(len, given)) == sizes:
            return Naming(self._saved_names.resolve(given))
        if hints.names_file:
            return self._name_by_file(hints.names_file, sizes)
        if len(hints.recorded) == sum(sizes):
            with suppress(CannotCarry):
                return self._name_by_list(in_groups(hints.recorded, sizes))
        naming = NameSearch(self._slots(), self._settings, self._mapping, hints.folder).run()
        if naming is None:
            raise CannotCarry("its groups can't be matched to the model's parameters", WRITE_NAMES)
        return naming

    def _name_by_file(self, path: Path, sizes: list[int]) -> Naming:
        try:
            return self._name_by_list(read_names(path, sizes))
        except CannotCarry as error:
            raise InputError(f"{path} doesn't describe the optimizer: {error.cause}.", WRITE_NAMES) from error

    def _name_by_list(self, given: Names) -> Naming:
        groups = self._saved_names.resolve(given)
        for name, slot in zip(itertools.chain(*groups), itertools.chain(*self._slots()), strict=True):
            if slot and name in self._mapping.source and tuple(self._mapping.source[name]) not in slot:
                raise CannotCarry(f"it has {name} where the optimizer has a state of another shape")
        return Naming(groups)

    def _slots(self) -> list[list[Slot]]:
        known = set(map(tuple, self._mapping.source.values()))

        def slot(saved: ParamState) -> Slot:
            state = Unpacked.of(saved)
            return frozenset(state.shapes if state.is_uniform else state.shapes & known)

        return [[slot(optimizer.states.get(key, {})) for key in group.keys] for optimizer, group in self._groups]

    def _by_name(self, groups: Names) -> dict[str, Unpacked]:
        held = {}
        for (optimizer, group), names in zip(self._groups, groups, strict=True):
            for key, name in zip(group.keys, names, strict=True):
                if saved := optimizer.states.get(key):
                    held[name] = Unpacked.of(checked_on_reading(saved, name))
        for name, state in held.items():
            shape = self._mapping.source.get(name)
            if shape is not None and state.is_uniform and state.shapes - {tuple(shape)}:
                raise CannotCarry(f"its state for {name} doesn't have that parameter's shape")
        return held

    # What can't be carried.

    def _refuse_unplaced_copies(self) -> None:
        """A wrapper such as Lookahead keeps its slow weights beside the parameters' states."""
        own_states = [optimizer.own_state for optimizer in self._state.optimizers]
        elsewhere = WeightCopies([self._settings, own_states], self._mapping)
        if self._copies.has_others or elsewhere.has_others or elsewhere.count:
            cause = "it holds matrices of the shape of q or k that belong to no parameter, and may be their old weights"
            raise CannotCarry(cause, "Save the state of the optimizer that it wraps instead.")

    def _restart_doubtful(self, naming: Naming) -> None:
        names = [name for name in self._held if name in naming.doubtful]
        cause = "the saved state has no names, and more than one naming fits its shapes"
        if not all(self._held[name].can_restart for name in names):
            raise CannotCarry(cause, WRITE_NAMES)
        self._restart(Restart(names, cause, WRITE_NAMES))

    def _restart_unmappable(self) -> None:
        """An unknown state that counts its own steps is safer restarted than guessed at."""
        names = []
        for name, state in self._held.items():
            is_safer = self._is_numbered and state.tensors and not state.rule.needs and state.can_restart
            if name in self._mapping.touched and (is_safer or not state.is_uniform):
                names.append(name)
        keys = sorted({str(key) for name in names for key in self._held[name].saved})
        self._restart(Restart(names, f"no rule tells how to convert a state that holds {', '.join(keys)}", _WATCH))

    def _restart(self, restart: Restart) -> None:
        if not restart.names:
            return
        if not self._is_numbered:  # a sharded format loads no state that lacks a parameter
            raise CannotCarry(restart.cause)
        if key := self._label_in(restart.names):
            raise CannotCarry(f"{restart.cause}, and its next step may need the {key} that a restart would delete")
        self.outcome.restarts.append(restart)
        for name in restart.names:
            del self._held[name]

    def _label_in(self, names: list[str]) -> str | None:
        """A whole number that differs between parameters, such as a seed, may be set only as the optimizer is built."""
        for key, value in (entry for name in names for entry in self._held[name].scalars.items()):
            if (
                key != "step"
                and type(value) is int
                and any(each.scalars.get(key, value) != value for each in self._held.values())
            ):
                return key
        return None

    def _describe(self) -> None:
        outcome = self.outcome
        outcome.carried = list(self._held)
        outcome.optimizers = list(dict.fromkeys(held.title for held in self._held.values()))
        roles = {role for held in self._held.values() for role in held.roles.values()}
        outcome.holds_weights = bool(self._copies.count or roles & {Role.WEIGHTS, Role.UNKNOWN})
        outcome.decays_gains = decays_gains(self._new_groups, self._settings)
        outcome.guessed_gains = guessed_gains(self._old_groups, self._new_groups, self._mapping)

    # The new state.

    def _new_optimizer(self, old: OptimizerState, first_place: int, states: States) -> OptimizerState:
        """`first_place` is that of its first group, among all of the run's."""
        numbers = itertools.count()
        groups, by_key = [], dict[Key, ParamState]()
        for place, group in enumerate(old.groups, first_place):
            names = self._new_groups[place]
            saved_names = list(map(self._saved_names.for_target, names))
            keys: list[Key] = [next(numbers) if old.is_numbered else name for name in saved_names]
            groups.append(ParamGroup(group.settings, keys, saved_names))
            for key, name in zip(keys, names, strict=True):
                if like := self._template(name, place):
                    by_key[key] = states.of(name, like)
        return OptimizerState(groups, by_key, own_state=old.own_state)

    def _template(self, name: str, place: int) -> str | None:
        """The source's parameter whose state this one's is made from. None leaves it for the optimizer to start."""
        mapping, group = self._mapping, self._old_groups[place]
        if name not in mapping.new:
            source = mapping.source_of(name) if name in mapping.target else name
            return source if source in self._held else None
        parent = mapping.source_of(name)
        if parent not in self._held and any(parent in names for names in self._old_groups):
            return None
        relatives = [peer for peer in map(mapping.source_of, peers(name, mapping.layer_mates(name))) if peer in group]
        vectors = [member for member in group if len(mapping.source.get(member, ())) == 1]
        for like in [*relatives, *vectors, parent]:
            if like in self._held and self._held[like].is_uniform and (like in group or not group):
                return like
        return None

    def _masters(self, changes: Changes) -> dict[str, Lazy]:
        """Those of untouched parameters, and of any from outside the model, are the source's own."""
        mapping, saved_names = self._mapping, SavedNames(self._mapping)
        if not self._state.masters:
            return {}
        [names] = saved_names.resolve([list(self._state.masters)])
        old = dict(zip(names, self._state.masters.values(), strict=True))
        dtype = next(iter(old.values())).dtype
        placed = set(itertools.chain(*self._new_groups))
        masters = {}
        for name, shape in mapping.target.items():
            like = old.get(mapping.source_of(name))
            if name in mapping.new and name in placed:
                masters[name] = Lazy(shape, dtype, partial(_new_master, changes, name, dtype))
            elif name not in mapping.new and like:
                is_kept = changes.is_untouched(name)
                masters[name] = like if is_kept else Lazy(shape, like.dtype, partial(_master, changes, name, like))
        masters |= {name: lazy for name, lazy in old.items() if name not in mapping.source}
        return {saved_names.for_target(name): lazy for name, lazy in masters.items()}


def _new_master(changes: Changes, name: str, dtype: torch.dtype) -> torch.Tensor:
    return changes.new_weights(name).to(dtype)


def _master(changes: Changes, name: str, old: Lazy) -> torch.Tensor:
    return changes.weights(name, old.load()).to(old.dtype)


def _check_finite(tensor: Tensor, name: str) -> Tensor:
    if tensor.numel() and not all(map(math.isfinite, tensor.aminmax())):  # one pass, and no copy
        cause = f"The optimizer's state for {name} holds NaN or infinity, so the run had broken before this step."
        raise DamagedState(cause, "Go back to an earlier checkpoint, or convert a copy with only the model's files.")
    return tensor


def checked_on_reading(state: ParamState, name: str) -> ParamState:
    """The same state. Checking it beforehand would mean reading all of it twice."""

    def checked(lazy: Lazy) -> Lazy:
        def stream(start: int, stop: int) -> Iterator[Tensor]:
            for piece in lazy.pieces(start, stop):
                yield _check_finite(piece, name)

        if not lazy.dtype.is_floating_point or lazy.dtype.itemsize == 1 or lazy.numel <= 1:
            return lazy
        return replace(lazy, load=lambda: _check_finite(lazy.load(), name), stream=lazy.stream and stream)

    return map_leaves(state, Lazy, checked)
