"""Copies of the weights in a run's other saved objects, such as an EMA's. They must get the new q, k and gains too."""

import copy
from collections import defaultdict
from functools import partial
from typing import Any

from torch import Tensor

from ..engine.conversion import Converted
from ..lazy import Lazy, leaves
from ..records import Record
from .changes import Changes
from .groups import regroup, training_of
from .naming import NameSearch
from .param_mapping import ParamMapping
from .saved_names import SavedNames


class WeightCopies:
    """The copies anywhere in what `read_pickle` gave: dicts by name, under any prefix, and lists in the model's order.

    `count` is how many there are. `has_others` tells of a matrix outside them that has the shape of one that changes,
    and so may be a copy that was not recognized.
    """

    def __init__(self, tree: Any, mapping: ParamMapping) -> None:
        self._tree, self._mapping = tree, mapping
        self._changes: Changes | None = None
        self._recognized: set[int] = set()
        self._shapes = {tuple(mapping.source[name]) for name in mapping.touched if len(mapping.source[name]) > 1}
        self.count = 0
        self._visit(tree)
        self.has_others = any(self._may_change(lazy) and id(lazy) not in self._recognized for lazy in leaves(tree))

    def apply(self, converted: Converted) -> Any:
        """Return the same tree for the converted model, with tensors that are worked out as they are loaded."""
        count, self._changes = self.count, Changes(self._mapping, converted)
        tree, self.count = self._visit(self._tree), count
        return tree

    def _visit(self, node: Any) -> Any:
        if isinstance(node, dict):
            changed = copy.copy(node)
            changed.clear()
            changed.update(self._by_name({key: self._visit(value) for key, value in node.items()}))
            return changed
        if type(node) in (list, tuple):
            return type(node)(self._by_position(list(map(self._visit, node))))
        if isinstance(node, Record):
            return Record(node.maker, node.args, self._visit(node.state), node.is_called, node.items, node.entries)
        return node

    def _by_name(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        """One dict may hold several copies, such as "online_model.…" and "ema_model.…"."""
        by_prefix: dict[str, dict[str, Lazy]] = defaultdict(dict)
        for key, value in entries.items():
            if isinstance(key, str) and isinstance(value, Lazy) and (prefix := self._prefix(key, value)) is not None:
                by_prefix[prefix][key.removeprefix(prefix)] = value
        for prefix, tensors in by_prefix.items():
            if any(self._mapping.name_of(key) in self._mapping.touched for key in tensors):
                others = {key: value for key, value in entries.items() if key not in map(prefix.__add__, tensors)}
                entries = others | {prefix + key: lazy for key, lazy in self._named_copy(tensors).items()}
        return entries

    def _prefix(self, key: str, value: Lazy) -> str | None:
        """What stands before the name of a parameter of this shape."""
        parts = key.split(".")
        for start in range(len(parts)):
            name = self._mapping.name_of(".".join(parts[start:]))
            if name and tuple(self._mapping.source[name]) == tuple(value.shape):
                return "".join(f"{part}." for part in parts[:start])
        return None

    def _named_copy(self, tensors: dict[str, Lazy]) -> dict[str, Lazy]:
        mapping, saved_names = self._mapping, SavedNames(self._mapping)
        [names] = saved_names.resolve([list(tensors)])
        old = dict(zip(names, tensors.values(), strict=True))
        self._recognized.update(map(id, old.values()))
        targets = []
        for name in mapping.target:
            if training_of(name, old, mapping).is_trained if name in mapping.new else mapping.source_of(name) in old:
                targets.append(name)
        new = self._converted(old, targets)
        tied = {name: new[first] for name in old if name not in mapping.source and (first := mapping.name_of(name))}
        return {saved_names.for_target(name): lazy for name, lazy in new.items()} | tied

    def _by_position(self, items: list[Any]) -> list[Any]:
        if not all(isinstance(item, Lazy) for item in items) or not any(map(self._may_change, items)):
            return items
        naming = NameSearch([[frozenset([tuple(item.shape)]) for item in items]], [{}], self._mapping).run()
        if naming is None or naming.doubtful:
            return items
        [targets] = regroup(naming.groups, [{}], self._mapping)
        return list(self._converted(dict(zip(naming.groups[0], items, strict=True)), targets).values())

    def _converted(self, old: dict[str, Lazy], targets: list[str]) -> dict[str, Lazy]:
        self.count += 1
        self._recognized.update(map(id, old.values()))
        new = {}
        for name in targets:
            like = old.get(self._mapping.source_of(name)) or next(iter(old.values()))
            if self._changes is None or self._changes.is_untouched(name):
                new[name] = like
            else:
                new[name] = Lazy(self._mapping.target[name], like.dtype, partial(_load, self._changes, name, like))
        return new

    def _may_change(self, lazy: Lazy) -> bool:
        return tuple(lazy.shape) in self._shapes


def _load(changes: Changes, name: str, like: Lazy) -> Tensor:
    is_new = name in changes.mapping.new
    return (changes.new_weights(name) if is_new else changes.weights(name, like.load())).to(like.dtype)
