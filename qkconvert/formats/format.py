"""What a trainer's format must do, and the neutral form that it reads a run's state into.

A format knows where the tensors lie, and nothing of optimizers. `resume/` knows those, and nothing of files.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from ..lazy import Lazy, Stored, Tensors
from ..location import Location
from ..results.resumption import Part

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
    models: Mapping[Hashable, Tensors] = field(default_factory=dict)  # each state_dict of the model, by its place
    others: dict[str, Any] = field(default_factory=dict)  # all else, such as a schedule or an average, by file
    separate: set[str] = field(default_factory=set)  # those files that hold nothing more, and may be left out


ModelTest = Callable[[Tensors], bool | None]  # whether a state_dict has the very weights; None if it is unlike them


class Format(ABC):
    """One folder's files of one kind. Nothing is parsed until it is asked for, and nothing twice."""

    keeps_masters: ClassVar[bool] = False  # its weights are more precise than the ones that from_pretrained loads

    def __init__(self, location: Location) -> None:
        self.location = location

    @property
    @abstractmethod
    def files(self) -> list[str]:
        """Those of the folder that are its own, by their names alone. There may be none."""

    @abstractmethod
    def weights(self, keeps_masters: bool) -> dict[str, Stored]:
        """The model's tensors under their saved keys, or none. Raises `InputError` if they are damaged."""

    @abstractmethod
    def state(self, is_the_model: ModelTest, optimizers: int | None) -> TrainingState:
        """Only the first `optimizers` are this model's, if that is given. Raises `CannotCarry` or `InputError`."""

    @abstractmethod
    def write(self, state: TrainingState, folder: Path) -> None:
        """Save what has become of `state()`, under the names that were read."""

    def parts(self) -> set[Part]:
        """What the files hold beside optimizers and weights, if their names don't tell."""
        return set()

    @property
    def step(self) -> int | None:
        return None

    @property
    def disk_bytes(self) -> int:
        """What `write` needs."""
        return sum(self.location.sizes[file] for file in self.files)
