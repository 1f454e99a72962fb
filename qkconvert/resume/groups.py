"""An optimizer's groups: which parameters they held, and which they will hold when the same script runs again."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .param_mapping import ParamMapping, is_gain, parent

Names = list[list[str]]  # of each group's parameters
Shapes = Sequence[torch.Size | None]  # None where a parameter has no state to tell its shape

# What scripts keep out of weight decay. Each treats all norms alike, so the gains will go with the other norms.
_EXEMPTIONS: tuple[Callable[[str], bool], ...] = (
    lambda name: "bias" in name or "norm" in name,  # transformers' Trainer
    lambda name: "bias" in name,  # scripts written for BERT, which look for LayerNorm and find none
    lambda name: "norm" in name,
    lambda name: "bias" in name or "norm" in name or "embed" in name,
)


def possible_names(groups: Sequence[Shapes], parameters: dict[str, torch.Size]) -> list[Names]:
    """A saved optimizer numbers its parameters. These are the namings that fit; only a single one can be trusted."""
    fitting: list[Names] = []
    for split in _usual_splits(list(parameters), len(groups)):
        # Frozen parameters are left out. If matching from either end picks the same names, there is no other way.
        for step in (1, -1):
            matches = [_match(s[::step], names[::step], parameters) for s, names in zip(groups, split, strict=True)]
            naming = [match[::step] for match in matches]
            if list(map(len, naming)) == list(map(len, groups)) and naming not in fitting:
                fitting.append(naming)
    return fitting


def _usual_splits(names: list[str], groups: int) -> Iterator[Names]:
    if groups == 1:
        yield [names]
    if groups == 2:
        for is_exempt in _EXEMPTIONS:
            split = [list(itertools.filterfalse(is_exempt, names)), list(filter(is_exempt, names))]
            yield from (split, split[::-1])


def _match(shapes: Shapes, names: list[str], parameters: dict[str, torch.Size]) -> list[str]:
    """For each shape in turn, the next name that has it. The list is short if the names run out."""
    remaining = iter(names)
    found = (next((name for name in remaining if shape in (None, parameters[name])), None) for shape in shapes)
    return [name for name in found if name]


def regroup(old: Names, settings: Sequence[dict[str, Any]], mapping: ParamMapping) -> Names:
    group_of = {name: index for index, names in enumerate(old) for name in names}
    placed = {name: group_of[how.source] for name, how in mapping.origins.items() if how.source in group_of}
    undecayed = [index for index, group in enumerate(settings) if not group.get("weight_decay")][-1:]
    for name in mapping.new:
        if parent(name) in placed:
            with_peers = [placed[peer] for peer in mapping.peers(name) if peer in placed]
            placed[name] = [*with_peers, *undecayed, placed[parent(name)]][0]
    members = ([name for name in mapping.target if placed.get(name) == index] for index in range(len(old)))
    return [_in_order(new, names, mapping) for new, names in zip(members, old, strict=True)]


def _in_order(new: list[str], old: list[str], mapping: ParamMapping) -> list[str]:
    """The model's order, unless the script had one of its own. Then a new parameter follows its neighbour."""
    position = {name: index for index, name in enumerate(old)}
    if old == [name for name in mapping.source if name in position]:
        return new
    keys, key = {}, -1
    for name in new:
        keys[name] = key = position[mapping.origins[name].source] if name in mapping.origins else key
    return sorted(new, key=keys.__getitem__)


def decays_gains(groups: Names, settings: Sequence[dict[str, Any]]) -> bool:
    pairs = zip(groups, settings, strict=True)
    return any(group.get("weight_decay") and any(map(is_gain, names)) for names, group in pairs)
