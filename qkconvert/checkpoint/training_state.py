"""A run's optimizer state in one neutral form, whichever format it was saved in.

A format reads its files into a `TrainingState`, and writes one back. It knows nothing of optimizers. Between the two,
`resume/` finds each parameter's name and applies a rule to its state, and knows nothing of files.
"""

from dataclasses import dataclass, field
from typing import Any

from .lazy import Lazy

Key = int | str  # torch.optim numbers its parameters, while FSDP and DeepSpeed name them
ParamState = dict[str, Any]  # such as exp_avg, exp_avg_sq and step, with a whole, unsharded `Lazy` for each tensor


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


@dataclass(frozen=True)
class TrainingState:
    optimizers: list[OptimizerState]
    masters: dict[str, Lazy] = field(default_factory=dict)  # fp32 weights by name, if the format keeps them apart
