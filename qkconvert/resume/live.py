"""Carry an optimizer that is in use over to the patched model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..checkpoint.lazy import Lazy, map_leaves
from ..engine.conversion import Converted
from ..errors import InputError
from ..families.architecture import Architecture
from .groups import decays_gains, regroup
from .moments import Moments, is_adam
from .param_mapping import ParamMapping, is_gain

_WITHOUT = "Leave out optimizer=, and build a new one after patching."


class LiveOptimizer:
    """No group is added, since a scheduler keeps a list of them, and so that the same script can load the state."""

    def __init__(self, optimizer: Any, model: nn.Module) -> None:
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):  # accelerate's wrapper
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"patch needs a torch optimizer, not {type(optimizer).__name__}.", _WITHOUT)
        self.optimizer = optimizer
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        if not any(p in self.names for group in optimizer.param_groups for p in group["params"]):
            raise InputError("The optimizer holds none of this model's parameters.", "Pass the one that trains it.")
        states = ((name, optimizer.state.get(parameter)) for parameter, name in self.names.items())
        self.states = {name: map_leaves(state, Tensor, _lazy) for name, state in states if state}
        if not all(map(is_adam, self.states.values())):
            cause = f"Only the state of Adam and AdamW can be carried, and this is {type(optimizer).__name__}."
            raise InputError(cause, _WITHOUT)

    def prepare(self, source: Architecture, target: Architecture, converted: Converted) -> Callable[[nn.Module], None]:
        """Do all that can fail, and touch nothing. Call the result once the model is patched."""
        mapping, settings = ParamMapping(source, target), self.optimizer.param_groups
        old = [[self.names[p] for p in group["params"] if p in self.names] for group in settings]
        groups = regroup(old, settings, mapping)
        biases = [name for name in mapping.new if name.endswith("o_proj.bias")]
        planned = Moments(mapping, target, converted).translate(self.states)
        states = map_leaves({n: s for n, s in planned.items() if n not in biases}, Lazy, lambda lazy: lazy.load())

        def attach(model: nn.Module) -> None:
            for name in biases:  # a reloaded model will have them, so the groups need a place for them
                module = model.get_submodule(name.removesuffix(".bias"))
                module.bias = nn.Parameter(module.get_parameter("weight").new_zeros(mapping.target[name]), False)
            parameters = dict(model.named_parameters())
            for parameter in self.names:
                self.optimizer.state.pop(parameter, None)
                parameter.grad = None  # of the old model
            self.optimizer.state.update({parameters[name]: state for name, state in states.items()})
            for group, names in zip(settings, groups, strict=True):
                self._refill(group, [(name, parameters[name]) for name in names])
            if decays_gains(groups, settings):
                _SpareGains(self.optimizer, {p for name, p in parameters.items() if is_gain(name)})

        return attach

    def _refill(self, group: dict[str, Any], members: list[tuple[str, Any]]) -> None:
        """Parameters from outside the model, such as a value head's, stay before or after its own."""
        old = list(zip(group.get("param_names") or [""] * len(group["params"]), group["params"], strict=True))
        first = next((index for index, (_, p) in enumerate(old) if p in self.names), 0)
        members = old[:first] + members + [(name, p) for name, p in old[first:] if p not in self.names]
        group["params"] = [parameter for _, parameter in members]
        if "param_names" in group:
            group["param_names"] = [name for name, _ in members]


def _lazy(tensor: Tensor) -> Lazy:
    """Counters are copied, since a new parameter starts from another's and each is raised in place."""
    return Lazy(tensor.shape, tensor.dtype, tensor.clone) if tensor.ndim == 0 else Lazy.of(tensor)


class _SpareGains:
    """Keeps gains out of their group's weight decay, by giving them a group of their own just during each step."""

    def __init__(self, optimizer: Optimizer, gains: set[Any]) -> None:
        self.gains, self.whole = gains, list[dict[str, Any]]()
        optimizer.register_step_pre_hook(self.split)
        optimizer.register_step_post_hook(self.join)
        optimizer.register_state_dict_pre_hook(self.join)  # in case a step was interrupted

    def split(self, optimizer: Optimizer, *_: Any) -> None:
        self.join(optimizer)
        self.whole, optimizer.param_groups = optimizer.param_groups, []
        for group in self.whole:
            optimizer.param_groups += [
                group | {"params": [p for p in group["params"] if p not in self.gains]},
                group | {"params": [p for p in group["params"] if p in self.gains], "weight_decay": 0.0},
            ]

    def join(self, optimizer: Optimizer, *_: Any) -> None:
        if self.whole:
            optimizer.param_groups, self.whole = self.whole, []
