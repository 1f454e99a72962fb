"""The names of an optimizer's parameters, where it only numbers them. docs/reference/optimizers.md lists what is tried.

Scripts choose by name, so they treat all parameters of a *kind* alike, such as every layer's q_proj.weight. The search
therefore gives each kind to one group or freezes it, and keeps the ways in which every saved shape agrees.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..families.names import is_bias, kind_of, parent
from ..formats.parts import trainers_arguments
from .groups import Names, Settings, regroup
from .param_mapping import ParamMapping

Slot = frozenset[tuple[int, ...]]  # the shapes that a numbered parameter may have; empty if its state doesn't tell
Split = Callable[[str], int]  # the group that a parameter is in, unless it is frozen

_MOST_NAMINGS, _MOST_BRANCHES = 64, 20_000


class Naming(NamedTuple):
    groups: Names
    doubtful: frozenset[str] = frozenset()  # the state saved under these may be another parameter's


class _TooManyNamings(Exception):
    pass


@dataclass
class NameSearch:
    slots: Sequence[Sequence[Slot]]  # of each group, through all of a run's optimizers
    settings: Settings
    mapping: ParamMapping
    folder: Path | None = None

    def run(self) -> Naming | None:
        """Return None if not even the sizes of the converted model's groups are certain."""
        with suppress(_TooManyNamings):
            for names in self._orders():
                if found := self._by_kind(names):
                    return self._agreed(found)
            if found := self._by_stretch():
                return self._agreed(found)
            if found := list(itertools.chain(*map(self._by_kind, self._with_layers_frozen()))):
                return self._agreed(found, knows_layers=False)
        return self._in_any_order()

    def _orders(self) -> Iterator[list[str]]:
        """The model's own order, then by name, then with the embedding and the head at either end."""
        names, architecture = list(self.mapping.source), self.mapping.source_architecture
        yield names
        yield sorted(names)
        ends = [name for name in names if name in (architecture.embedding, architecture.head)]
        rest = [name for name in names if name not in ends]
        for moved in itertools.permutations(ends):
            for cut in range(len(moved) + 1):
                yield [*moved[:cut], *rest, *moved[cut:]]

    def _with_layers_frozen(self) -> Iterator[list[str]]:
        """Shapes can't tell which layers were frozen, so the first and the last stand for all."""
        depth = self.mapping.source_architecture.depth
        for count in range(1, depth):
            for frozen in (range(count), range(depth - count, depth)):
                yield [name for name in self.mapping.source if self.mapping.layer_of(name) not in frozen]

    def _by_kind(self, names: list[str]) -> list[Names]:
        found = list(itertools.islice(self._search(names, None), _MOST_NAMINGS + 1))
        if len(found) > 1 and self._usual_split:
            found = list(itertools.islice(self._search(names, self._usual_split), _MOST_NAMINGS + 1)) or found
        if len(found) > _MOST_NAMINGS:
            raise _TooManyNamings
        return list(filter(self._keeps_modules_whole, found)) or found

    def _keeps_modules_whole(self, naming: Names) -> bool:
        """Whether each bias trains just when its weight does, which tells a bias from a norm of the same size."""
        trained = set(itertools.chain(*naming))
        biases = [name for name in self.mapping.source if is_bias(name)]
        return all((name in trained) == (parent(name) in trained) for name in biases)

    def _search(self, names: list[str], split: Split | None) -> Iterator[Names]:
        kinds = list(map(kind_of, names))
        counts, branches = Counter(kinds), itertools.count()

        def extend(start: int, groups: Names, homes: dict[str, int | None], room: list[int]) -> Iterator[Names]:
            """`homes` has the group of each kind so far, or None for a frozen one. `room` is what those leave."""
            if next(branches) > _MOST_BRANCHES:
                raise _TooManyNamings
            if sum(room) > len(names) - sum(map(counts.__getitem__, homes)):
                return
            groups = [list(group) for group in groups]
            for index in range(start, len(names)):
                name, kind = names[index], kinds[index]
                if kind not in homes:
                    for home in [split(name)] if split else range(len(groups)):
                        if room[home] >= counts[kind]:
                            left = [*room[:home], room[home] - counts[kind], *room[home + 1 :]]
                            yield from extend(index, groups, homes | {kind: home}, left)
                    yield from extend(index, groups, homes | {kind: None}, room)
                    return
                if (group := homes[kind]) is not None:
                    if not self._fits(name, self.slots[group][len(groups[group])]):
                        return
                    groups[group].append(name)
            yield groups

        return extend(0, [[] for _ in self.slots], {}, list(map(len, self.slots)))

    @cached_property
    def _usual_split(self) -> Split | None:
        """What settles a tie between two groups: the Trainer's rule if it made them, or else the usual one."""
        if len(self.slots) != 2:
            return None
        decays = [group.get("weight_decay") for group in self.settings]
        if decays == [_training_arguments(self.folder).get("weight_decay", "none"), 0]:
            from transformers import Trainer  # slow to import, and seldom needed

            decayed = set(Trainer.get_decay_parameter_names(None, self.mapping.source_architecture.skeleton))  # type: ignore[arg-type]
            return lambda name: int(name not in decayed)
        if any(itertools.chain(*self.slots)):  # then the shapes have said all that this would
            return None
        for_vectors = 0 if decays[1] and not decays[0] else 1
        return lambda name: for_vectors if len(self.mapping.source[name]) < 2 else 1 - for_vectors

    def _by_stretch(self) -> list[Names]:
        """The whole model cut into stretches, a group for each, as a learning rate that falls with depth needs."""
        if sum(map(len, self.slots)) != len(self.mapping.source):
            return []
        found = []
        for step in (1, -1):
            names = iter(self.mapping.source)
            groups = [list(itertools.islice(names, len(slots))) for slots in self.slots[::step]][::step]
            if all(map(self._fits, itertools.chain(*groups), itertools.chain(*self.slots))):
                found.append(groups)
        return found

    def _in_any_order(self) -> Naming | None:
        """With nothing frozen, and all vectors in one group, that group grows by a known number in any order."""
        waiting = dict(self.mapping.source)
        groups: Names = []
        for slots in self.slots:
            groups.append([])
            for slot in slots:
                name = next((name for name in waiting if self._fits(name, slot)), None)
                if name is None:
                    return None
                groups[-1].append(name)
                del waiting[name]
        with_vectors = [names for names in groups if any(len(self.mapping.source[name]) == 1 for name in names)]
        if waiting or len(with_vectors) != 1:
            return None
        touched_shapes = {self.mapping.source[name] for name in self.mapping.touched}
        doubtful = {name for name, shape in self.mapping.source.items() if shape in touched_shapes}
        for old, new in zip(groups, regroup(groups, self.settings, self.mapping), strict=True):
            if old != new:
                doubtful.update(old)
        return Naming(groups, frozenset(doubtful))

    def _agreed(self, namings: list[Names], knows_layers: bool = True) -> Naming | None:
        """The first naming, doubting each state that another would change otherwise, or put in another place."""
        first, touched = namings[0], self.mapping.touched
        layouts = [self._layout(naming) for naming in namings]
        doubtful = set()
        for naming, layout in zip(namings, layouts, strict=True):
            for index, names in enumerate(first):
                if len(layout[index]) != len(layouts[0][index]):
                    return None
                for name, other in zip(names, naming[index], strict=True):
                    is_misnamed = (name != other or not knows_layers) and not touched.isdisjoint([name, other])
                    if is_misnamed or layout[index] != layouts[0][index]:
                        doubtful.add(name)
        return Naming(first, frozenset(doubtful))

    def _layout(self, naming: Names) -> list[list[int | None]]:
        """For each place in the converted model's groups, the old place whose state goes there."""
        layout = []
        for old, new in zip(naming, regroup(naming, self.settings, self.mapping), strict=True):
            places = {name: place for place, name in enumerate(old)}
            origins = map(self.mapping.origins.get, new)
            layout.append([places[how.source] if how else None for how in origins])
        return layout

    def _fits(self, name: str, slot: Slot) -> bool:
        return not slot or tuple(self.mapping.source[name]) in slot


def _training_arguments(folder: Path | None) -> dict[str, Any]:
    """What the Trainer saved of its arguments, read as an inert record."""
    saved = folder and trainers_arguments(folder)
    return saved.fields if saved else {}
