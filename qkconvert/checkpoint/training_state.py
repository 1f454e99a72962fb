"""A run's optimizer state in one neutral form, whichever format it was saved in.

A format reads its files into a `TrainingState`, and writes one back. It knows nothing of optimizers. Between the two,
`resume/` finds each parameter's name and applies a rule to its state, and knows nothing of files.
"""

from dataclasses import dataclass, field
from typing import Any

from .lazy import Lazy

Key = int | str  # torch.optim numbers its parameters, while FSDP and DeepSpeed name them
ParamState = dict[str, Any]  # such as exp_avg, exp_avg_sq and step, with a whole, unsharded `Lazy` for each tensor


class CannotCarry(Exception):
    """All of the optimizer's state is lost. The cause completes "The optimizer is not carried: "."""

    def __init__(self, cause: str, remedy: str = "Warm the learning rate up again for a few hundred steps.") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy


@dataclass(frozen=True)
class ParamGroup:
    settings: dict[str, Any]  # lr, weight_decay and the rest, without `params` and `param_names`
    keys: list[Key]
    names: list[str] | None = None  # one for each key, as they were saved; None if the file has only numbers


@dataclass(frozen=True)
class OptimizerState:
    groups: list[ParamGroup]
    states: dict[Key, ParamState]  # a parameter that has had no gradient yet has none
    extras: dict[str, Any] = field(default_factory=dict)  # what else its state_dict holds, which passes through
    own_state: dict[str, Any] = field(default_factory=dict)  # entries of `state` that are no parameter's, likewise

    @classmethod
    def of(cls, state_dict: dict[str, Any]) -> "OptimizerState":
        """The neutral form of a torch optimizer's `state_dict`."""
        groups = []
        for group in state_dict["param_groups"]:
            settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            groups.append(ParamGroup(settings, list(group["params"]), group.get("param_names")))
        keys = {str(key) for group in groups for key in group.keys}  # a distributed checkpoint makes strings of them
        saved = state_dict.get("state", {})
        states = {key: dict(state) for key, state in saved.items() if str(key) in keys}
        own_state = {key: value for key, value in saved.items() if key not in states}
        extras = {key: value for key, value in state_dict.items() if key not in ("state", "param_groups")}
        return cls(groups, states, extras, own_state)

    def state_dict(self, with_names: bool) -> dict[str, Any]:
        """What a torch optimizer loads. It has names only if it was built with them, from `named_parameters()`."""
        groups = []
        for group in self.groups:
            names = {"param_names": group.names} if with_names else {}
            groups.append(group.settings | {"params": group.keys} | names)
        return {"state": self.states | self.own_state, "param_groups": groups} | self.extras

    @property
    def is_numbered(self) -> bool:
        return not any(isinstance(key, str) for group in self.groups for key in group.keys)


@dataclass(frozen=True)
class TrainingState:
    optimizers: list[OptimizerState]
    masters: dict[str, Lazy] = field(default_factory=dict)  # fp32 weights by name, if the format keeps them apart
