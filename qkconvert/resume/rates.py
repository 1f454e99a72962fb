"""Lower a run's learning rate. A resumed optimizer and its schedule take theirs from the checkpoint, not the script."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..formats.format import OptimizerState, TrainingState
from ..lazy import Lazy
from ..records import Record

_RATES = {"lr", "initial_lr", "max_lr", "min_lr", "base_lrs", "_last_lr", "max_lrs", "min_lrs", "eta_min"}


def peak_rate(optimizers: Iterable[OptimizerState], logged: Iterable[float]) -> float:
    """The top of the first group's schedule, which is what a run's `learning_rate` sets."""
    settings = next((group.settings for optimizer in optimizers for group in optimizer.groups), {})
    stated = [settings.get(key) for key in ("lr", "initial_lr", "max_lr")]
    return max([*(rate for rate in stated if isinstance(rate, float)), *logged], default=0)


def with_rates_scaled(state: TrainingState, factor: float) -> TrainingState:
    optimizers = []
    for optimizer in state.optimizers:
        groups = [replace(group, settings=_scaled(group.settings, factor)) for group in optimizer.groups]
        optimizers.append(replace(optimizer, groups=groups))
    return replace(state, optimizers=optimizers, others=_scaled(state.others, factor))


def _scaled(node: Any, factor: float, is_rate: bool = False) -> Any:
    """The very same object if it holds no rate, so that its file is only copied."""
    if is_rate and isinstance(node, float):
        return node * factor
    if is_rate and isinstance(node, Lazy):  # a compiled optimizer keeps its rate in a tensor
        return Lazy.of(node.load() * factor)
    if isinstance(node, Record):
        state = _scaled(node.state, factor)
        return node if state is node.state else replace(node, state=state)
    if isinstance(node, dict):
        changed = copy.copy(node)
        changed.update({key: _scaled(value, factor, key in _RATES) for key, value in node.items()})
        return node if all(changed[key] is value for key, value in node.items()) else changed
    if type(node) in (list, tuple):
        items = [_scaled(item, factor, is_rate) for item in node]
        return node if all(new is old for new, old in zip(items, node, strict=True)) else type(node)(items)
    return node
