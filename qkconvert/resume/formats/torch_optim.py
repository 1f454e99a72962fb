"""A torch optimizer's state_dict, nested as `state_dict()` gives it or flat as torchtitan saves it."""

from dataclasses import replace
from typing import Any

from ...checkpoint.saves import FLAT_GROUPS, FLAT_STATE
from ...checkpoint.training_state import OptimizerState, ParamGroup


def read_optimizer(saved: dict[str, Any]) -> OptimizerState:
    if "param_groups" not in saved:
        return _read_flat(saved)
    optimizer = OptimizerState.of(saved)
    if not optimizer.is_numbered:
        return optimizer
    # A distributed checkpoint turns every key into a string.
    return replace(optimizer, states={int(key): state for key, state in optimizer.states.items()})


def state_dict_like(saved: dict[str, Any], optimizer: OptimizerState) -> dict[str, Any]:
    """The optimizer's state_dict, in the form of the `saved` one."""
    if "param_groups" not in saved:
        return _flat(optimizer)
    return optimizer.state_dict(with_names=any("param_names" in group for group in saved["param_groups"]))


def _read_flat(saved: dict[str, Any]) -> OptimizerState:
    """From keys such as "state.NAME.exp_avg" and "param_groups.NAME.lr". Equal settings make one group."""
    settings: dict[str, dict[str, Any]] = {}
    for key, value in saved.items():
        if key.startswith(FLAT_GROUPS):
            name, _, setting = key.removeprefix(FLAT_GROUPS).rpartition(".")
            settings.setdefault(name, {})[setting] = value
    states: dict[Any, dict[str, Any]] = {}
    extras = {}
    for key, value in saved.items():
        if key.startswith(FLAT_STATE):
            name, _, kind = key.removeprefix(FLAT_STATE).rpartition(".")
            if name not in settings:
                raise KeyError(key)
            states.setdefault(name, {})[kind] = value
        elif not key.startswith(FLAT_GROUPS):
            extras[key] = value
    groups: list[ParamGroup] = []
    for name, own in settings.items():
        group = next((group for group in groups if group.settings == own), None)
        if group is None:
            groups.append(group := ParamGroup(own, []))
        group.keys.append(name)
    return OptimizerState(groups, states, extras)


def _flat(optimizer: OptimizerState) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, state in optimizer.states.items():
        flat |= {f"{FLAT_STATE}{name}.{kind}": value for kind, value in state.items()}
    for group in optimizer.groups:
        for name in group.keys:
            flat |= {f"{FLAT_GROUPS}{name}.{setting}": value for setting, value in group.settings.items()}
    return flat | optimizer.extras
