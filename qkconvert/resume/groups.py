"""The groups that a training script will build for the converted model, given those that it built for the source."""

import itertools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from ..families.names import is_gain, parent, peers
from .param_mapping import ParamMapping

Names = list[list[str]]  # of each group's parameters, through all of a run's optimizers
Settings = Sequence[dict[str, Any]]  # of each group


class TrainingFate(NamedTuple):
    """Whether a script will train a new parameter."""

    is_trained: bool
    is_certain: bool


class GuessedGains(NamedTuple):
    """The new gains that a script may or may not train, as it trains their layer's norms or its q and k, not both."""

    names: list[str]
    trained: list[str]  # those that were put in a group
    are_all: bool  # of the model's gains


def training_of(name: str, trained: Container[str], mapping: ParamMapping) -> TrainingFate:
    """Judge by the source's parameters that are `trained`."""
    with_parent = mapping.source_of(name) in trained
    if not is_gain(name):
        return TrainingFate(with_parent, is_certain=True)
    mates = {mate: mapping.source_of(mate) in trained for mate in mapping.layer_mates(name)}
    norms = peers(name, mates)
    with_norms = any(mates[norm] for norm in norms)
    if with_parent == with_norms:
        return TrainingFate(with_parent, is_certain=True)
    # The script picks out the norms or the attention by name, and a gain's name has both "norm" and "self_attn".
    attention = [mate for mate in mates if mate.startswith(mapping.attention_of(name))]
    with_attention = all(mates[mate] for mate in attention)
    with_the_rest = any(mates[mate] for mate in mates.keys() - {*norms, *attention})
    return TrainingFate((with_norms or with_attention) and not with_the_rest, is_certain=False)


def regroup(old: Names, settings: Settings, mapping: ParamMapping) -> Names:
    """Return the converted model's groups. A name from outside the model, such as a value head's, keeps its place."""
    group_of = {name: index for index, names in enumerate(old) for name in names}
    group_of_new: dict[str, int] = {}
    for name in mapping.new:
        if training_of(name, group_of, mapping).is_trained:
            homes = _homes(name, old, group_of, settings, mapping)
            if homes:
                group_of_new[name] = homes[0]

    runs = [_runs(names, mapping) for names in old]
    is_sorted = all(names == sorted(names) for names in old) and any(len(group) > 1 for group in runs)
    groups = []
    for index, group_runs in enumerate(runs):
        new = [name for name, home in group_of_new.items() if home == index]
        names = _refilled(group_runs, new, mapping)
        groups.append(sorted(names) if is_sorted else names)
    return groups


def guessed_gains(old: Names, new: Names, mapping: ParamMapping) -> GuessedGains | None:
    trained, placed = set(itertools.chain(*old)), set(itertools.chain(*new))
    gains = list(filter(is_gain, mapping.new))
    names = [name for name in gains if training_of(name, trained, mapping) != TrainingFate(name in placed, True)]
    return GuessedGains(names, [name for name in names if name in placed], names == gains) if names else None


def decays_gains(groups: Names, settings: Settings) -> bool:
    pairs = zip(groups, settings, strict=True)
    return any(group.get("weight_decay") and any(map(is_gain, names)) for names, group in pairs)


def _homes(name: str, old: Names, group_of: dict[str, int], settings: Settings, mapping: ParamMapping) -> list[int]:
    """The groups that a new parameter may join, with the likeliest first."""
    mates = mapping.layer_mates(name)

    def groups_of(names: list[str]) -> list[int]:
        return [group_of[source] for source in map(mapping.source_of, names) if source in group_of]

    dims = [{len(mapping.source.get(member, ())) for member in names} for names in old]
    with_vectors = groups_of([mate for mate in mates if len(mapping.target[mate]) == 1])
    only_vectors = [index for index in reversed(range(len(old))) if dims[index] <= {1}]
    undecayed = [index for index in with_vectors + only_vectors if not settings[index].get("weight_decay")]
    homes = groups_of(peers(name, mates)) + undecayed + with_vectors + groups_of([parent(name)]) + only_vectors
    return [index for index in homes if 1 in dims[index] or not _is_muon(settings[index])]


def _is_muon(settings: dict[str, Any]) -> bool:
    """Muon has a momentum, as SGD and RMSprop do, but none of their other settings."""
    has_only_momentum = "momentum" in settings and not settings.keys() & {"dampening", "alpha", "betas"}
    return bool(settings.get("use_muon", has_only_momentum or "ns_steps" in settings))


def _runs(names: list[str], mapping: ParamMapping) -> Names:
    """A group cut into stretches that are in the model's order, as a script joins them from several lists."""
    position = {name: index for index, name in enumerate(mapping.source)}
    runs: Names = [names[:1]]
    for before, name in itertools.pairwise(names):
        if before in position and position.get(name, -1) > position[before]:
            runs[-1].append(name)
        else:
            runs.append([name])
    return runs


def _refilled(runs: Names, new: list[str], mapping: ParamMapping) -> list[str]:
    """Each run again, in the converted model's order, with each new parameter in the run of its nearest relative."""
    run_of = {name: index for index, run in enumerate(runs) for name in run}
    members: Names = [[name for name in run if name not in mapping.source] for run in runs]
    new_names = set(new)
    for name in mapping.target:
        if name in new_names:
            mates = mapping.layer_mates(name)
            relatives = map(mapping.source_of, [*peers(name, mates), parent(name), *mates])
            members[next((run_of[source] for source in relatives if source in run_of), -1)].append(name)
        elif name in mapping.origins and mapping.source_of(name) in run_of:
            members[run_of[mapping.source_of(name)]].append(name)
    return list(itertools.chain(*members))
