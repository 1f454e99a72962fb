"""An optimizer's saved state, read for the source and given back for the converted model."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..checkpoint.lazy import Lazy, map_leaves, read_pickle
from ..checkpoint.sharded import read_sharded
from ..errors import InputError, first_line
from .groups import Names, decays_gains, possible_names, regroup
from .moments import Moments, State, is_adam
from .param_mapping import ParamMapping, wrapper_prefix
from .storage import write_pickle, write_sharded

_PATCH = "To keep it, load the checkpoint in your script, call qkconvert.patch(..., optimizer=optimizer), and save."
_WARM_UP = "Warm the learning rate up again for a few hundred steps."
_DECAYED = (
    "The optimizer decays the model's norms, so it will decay the new gains too, which flattens attention. To "
    "spare them, load the checkpoint in your script and call qkconvert.patch(..., optimizer=optimizer) instead."
)


class CannotCarry(Exception):
    def __init__(self, cause: str, remedy: str = _WARM_UP) -> None:
        self.cause, self.remedy = cause, remedy


@dataclass
class SavedOptimizer:
    settings: list[dict[str, Any]]  # each group, as it was saved
    groups: Names  # of the converted model
    states: dict[str, State]  # of the source; empty if they are lost
    is_numbered: bool  # as by torch.optim; FSDP gives names instead
    prefix: str  # of any names
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path, mapping: ParamMapping) -> "SavedOptimizer":
        """Where only the moments are lost, the groups are still worth having: Trainer loads no schedule without."""
        settings, states = _read_state_dict(path)
        keys = [group["params"] for group in settings]
        is_numbered = not any(isinstance(key, str) for key in itertools.chain(*keys))
        given = [group.get("param_names", []) for group in settings] if is_numbered else keys
        prefix = wrapper_prefix(itertools.chain(*given))
        namings = [[[name.removeprefix(prefix) for name in names] for names in given]]
        if list(map(len, given)) != list(map(len, keys)):
            shapes = {key: state["exp_avg"].shape for key, state in states.items() if is_adam(state)}
            namings = possible_names([list(map(shapes.get, group)) for group in keys], mapping.source)
        if not namings or not set(itertools.chain(*namings[0])) <= mapping.source.keys():
            raise CannotCarry(f"the groups in {path.name} can't be matched to the model's parameters", _PATCH)
        pairs = zip(itertools.chain(*namings[0]), itertools.chain(*keys), strict=True)
        named = {name: states[key] for name, key in pairs if states.get(key)}
        saved = cls(settings, regroup(namings[0], settings, mapping), named, is_numbered, prefix)
        if not all(map(is_adam, named.values())):
            kinds = ", ".join(sorted({str(key) for state in named.values() for key in state}))
            saved._lose_moments(f"{path.name} is not from Adam or AdamW in floating point (it holds {kinds})", _WARM_UP)
        elif any(state["exp_avg"].shape != mapping.source[name] for name, state in named.items()):
            raise CannotCarry(f"the shapes in {path.name} are not the model's")
        elif named and len(namings) > 1:
            saved._lose_moments(f"some parameters were frozen, and {path.name} doesn't tell which", _PATCH)
        if decays_gains(saved.groups, settings):
            saved.warnings.append(_DECAYED)
        return saved

    def _lose_moments(self, cause: str, remedy: str) -> None:
        if not self.is_numbered:  # FSDP refuses a state that has none
            raise CannotCarry(cause, remedy)
        self.states = {}
        self.warnings.append(f"The optimizer's moments will start afresh: {cause}. The rest is carried. {remedy}")

    def write(self, path: Path, moments: Moments) -> None:
        states, numbers = moments.translate(self.states), itertools.count()
        keys = {
            name: next(numbers) if self.is_numbered else self.prefix + name for name in itertools.chain(*self.groups)
        }
        groups = [dict(group) for group in self.settings]
        for group, names in zip(groups, self.groups, strict=True):
            group["params"] = [keys[name] for name in names]
            if "param_names" in group:  # as after AdamW(model.named_parameters())
                group["param_names"] = [self.prefix + name for name in names]
        state_dict = {"state": {key: states[n] for n, key in keys.items() if n in states}, "param_groups": groups}
        if path.suffix:
            write_pickle(state_dict, path)
        else:
            write_sharded({"optimizer": state_dict}, path)

    def tensor_bytes(self) -> list[int]:
        sizes: list[int] = []
        map_leaves(self.states, Lazy, lambda lazy: sizes.append(lazy.nbytes))
        return sizes


def _read_state_dict(path: Path) -> tuple[list[dict[str, Any]], dict[Any, State]]:
    try:
        saved: Any = read_pickle(path) if path.suffix else read_sharded(path).get("optimizer")
    except InputError as error:
        raise CannotCarry(f"{path.name} is incomplete or unsafe to load", str(error)) from error
    except Exception as error:  # unpickling can raise anything
        if "weights_only" in str(error):
            raise CannotCarry(f"{path.name} is damaged, or holds Python objects that are unsafe to load") from error
        cause = f"{path.name} is truncated or damaged ({first_line(error)})"
        raise CannotCarry(cause, "Restore the file, or convert an earlier checkpoint.") from error
    try:
        settings = [dict(group, params=list(group["params"])) for group in saved["param_groups"]]
        return settings, {key: dict(state) for key, state in saved.get("state", {}).items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CannotCarry(f"{path.name} is not the state of a torch optimizer") from error
