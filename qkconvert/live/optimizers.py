"""Carry the optimizers that are in use over to the patched model. To `StateConversion`, they are one more format."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..engine.conversion import Converted
from ..errors import InputError
from ..families.architecture import Architecture
from ..families.names import is_gain, is_output_bias, saved_beside
from ..formats.format import CannotCarry, Key, OptimizerState, ParamGroup, ParamState, TrainingState
from ..lazy import Lazy, leaves, map_leaves
from ..progress import warn
from ..resume.carry import StateConversion, checked_on_reading
from ..resume.groups import regroup, training_of
from ..resume.param_mapping import ParamMapping

_WITHOUT = "Leave out optimizer=, and build a new one after patching."


class LiveOptimizer:
    """One optimizer or a list. No group is added, since a scheduler counts them, and so does `load_state_dict`."""

    def __init__(self, optimizer: Any, model: nn.Module) -> None:
        given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        self.optimizers = list(map(_unwrapped, given))
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._trained = {name for parameter, name in self._names.items() if parameter.requires_grad}
        held = Counter(p for each in self.optimizers for group in each.param_groups for p in group["params"])
        self._check_coverage(held)
        self._outside = {f"outside {index}": p for index, p in enumerate(held) if p not in self._names}
        self._names |= {parameter: name for name, parameter in self._outside.items()}
        self._check_states()

    def prepare(self, source: Architecture, target: Architecture, converted: Converted) -> Callable[[nn.Module], None]:
        """Do all that can fail, and touch nothing. Call the result once the model is patched."""
        mapping = ParamMapping(source, target)
        try:
            carry = StateConversion(
                TrainingState([_on_the_host(self._neutral(each)) for each in self.optimizers]), mapping
            )
        except CannotCarry as error:
            raise InputError(f"The optimizer can't be carried: {error.cause}.", _WITHOUT) from error
        for restart in carry.outcome.restarts:
            warn(f"The state of {len(restart.names)} parameters starts afresh: {restart.cause}. {restart.remedy}")
        carried = carry.apply(converted).optimizers
        changed = {name for name in mapping.target if name in mapping.new or converted.is_changed(name)}
        biases = list(filter(is_output_bias, mapping.new))
        states = [_loaded(optimizer, changed - set(biases)) for optimizer in carried]

        def attach(model: nn.Module) -> None:
            for name in biases:  # a reloaded model will have them, so the groups need a place for them
                module = model.get_submodule(name.removesuffix(".bias"))
                module.bias = nn.Parameter(module.get_parameter("weight").new_zeros(mapping.target[name]), False)
            parameters: dict[str, Any] = dict(model.named_parameters()) | self._outside
            for optimizer, new, new_states in zip(self.optimizers, carried, states, strict=True):
                self._replace_states(optimizer, new, new_states, parameters)
                self._refill(optimizer, new, parameters, mapping)
            held = {name for optimizer in carried for group in optimizer.groups for name in group.names or ()}
            for name in set(mapping.new) - set(biases):
                parameters[name].requires_grad_(name in held and training_of(name, self._trained, mapping).is_trained)
            for parameter, name in self._names.items():
                if name not in self._outside:
                    parameter.grad = None  # of the old model

        return attach

    def prepare_groups(self, source: Architecture, target: Architecture) -> Callable[[nn.Module], None]:
        """As `prepare`, for optimizers that will load a converted model's state and so need only its groups."""
        mapping = ParamMapping(source, target)
        settings = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        old = [[self._names[parameter] for parameter in group["params"]] for group in settings]
        new = iter(regroup(old, settings, mapping))

        def attach(model: nn.Module) -> None:
            parameters: dict[str, Any] = dict(model.named_parameters()) | self._outside
            for optimizer in self.optimizers:
                groups = [ParamGroup({}, [], next(new)) for _ in optimizer.param_groups]
                self._refill(optimizer, OptimizerState(groups, {}), parameters, mapping)

        return attach

    def _check_coverage(self, held: Counter[Tensor]) -> None:
        """Each trainable parameter must be in exactly one optimizer, or we can't tell where the gains belong."""
        if held.keys().isdisjoint(self._names):
            raise InputError("The optimizer holds none of this model's parameters.", "Pass the one that trains it.")
        for parameter, name in self._names.items():
            if held[parameter] > 1:
                raise InputError(f"{name} is in more than one group or optimizer.", "Give each parameter to only one.")
            if parameter.requires_grad and not held[parameter]:
                remedy = "Pass all of the model's optimizers as a list, or freeze it with requires_grad_(False)."
                raise InputError(f"{name} is trainable, but in no optimizer that was given.", remedy)

    def _check_states(self) -> None:
        for optimizer in self.optimizers:
            for name, state in _by_name(self._neutral(optimizer)).items():
                for tensor in leaves(checked_on_reading(state, name)):
                    tensor.load()

    def _neutral(self, optimizer: Optimizer) -> OptimizerState:
        groups, states = [], dict[Key, ParamState]()
        for group in optimizer.param_groups:
            settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            groups.append(
                ParamGroup(settings, list(map(id, group["params"])), [self._names[p] for p in group["params"]])
            )
            for parameter in group["params"]:
                state = optimizer.state.get(parameter, {})
                states[id(parameter)] = {key: _lazy(value) for key, value in state.items()}
        return OptimizerState(groups, states)

    def _replace_states(
        self, optimizer: Optimizer, new: OptimizerState, changed: dict[str, ParamState], parameters: dict[str, Any]
    ) -> None:
        old = {name: optimizer.state.pop(p) for p, name in self._names.items() if p in optimizer.state}
        for name in _by_name(new):
            if name in changed:
                optimizer.state[parameters[name]] = _placed(changed[name], old.get(name, {}), parameters[name])
            elif name in old:
                optimizer.state[parameters[name]] = old[name]

    def _refill(
        self, optimizer: Optimizer, new: OptimizerState, parameters: dict[str, Any], mapping: ParamMapping
    ) -> None:
        gains = set()
        for group, planned in zip(optimizer.param_groups, new.groups, strict=True):
            names = planned.names or []
            if "param_names" in group:
                labels = dict(zip(map(self._names.__getitem__, group["params"]), group["param_names"], strict=True))
                group["param_names"] = [_label(name, labels, mapping) for name in names]
            group["params"] = [parameters[name] for name in names]
            if group.get("weight_decay"):
                gains |= {parameters[name] for name in names if is_gain(name)}
        if gains:
            _SpareGains.of(optimizer).gains = gains


def _unwrapped(optimizer: Any) -> Optimizer:
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):  # accelerate's wrapper
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"patch needs a torch optimizer, not {type(optimizer).__name__}.", _WITHOUT)
    return optimizer


def _lazy(value: Any) -> Any:
    if _is_quantized(value):
        return Lazy(value.shape, value.dtype, value.dequantize)
    return Lazy.of(value) if isinstance(value, Tensor) else value


def _on_the_host(optimizer: OptimizerState) -> OptimizerState:
    """As a file's state is, wherever the optimizer keeps each part. A count stays where its optimizer wants it."""

    def moved(lazy: Lazy) -> Lazy:
        return Lazy(lazy.shape, lazy.dtype, lambda: lazy.load().cpu()) if lazy.shape else lazy

    return replace(optimizer, states=map_leaves(optimizer.states, Lazy, moved))


def _is_quantized(value: Any) -> bool:
    return type(value).__module__.startswith("torchao.")


def _by_name(optimizer: OptimizerState) -> dict[str, ParamState]:
    states: dict[str, ParamState] = {}
    for group in optimizer.groups:
        pairs = zip(group.names or [], group.keys, strict=True)
        states |= {name: optimizer.states[key] for name, key in pairs if key in optimizer.states}
    return states


def _loaded(optimizer: OptimizerState, names: set[str]) -> dict[str, ParamState]:
    wanted = {name: state for name, state in _by_name(optimizer).items() if name in names}
    return map_leaves(wanted, Lazy, lambda lazy: lazy.load())


def _placed(state: ParamState, old: ParamState, parameter: Tensor) -> ParamState:
    """On the parameter's device, and quantized as the old state was."""
    placed = dict(state)
    for key, value in state.items():
        if _is_quantized(old.get(key)) and old[key].shape == value.shape:
            placed[key] = old[key].copy_(value)
        elif isinstance(value, Tensor) and value.ndim:
            placed[key] = value.to(parameter.device)
    return placed


def _label(name: str, labels: dict[str, str], mapping: ParamMapping) -> str:
    """A parameter's entry in `param_names`, in the manner of the others."""
    if name in labels:
        return labels[name]
    relative = next((old for old in labels if mapping.layer_of(old) == mapping.layer_of(name)), None)
    return saved_beside(labels[relative], relative, name) if relative else name


class _SpareGains:
    """Keeps gains out of their group's weight decay, by giving them a group of their own just during each step."""

    @classmethod
    def of(cls, optimizer: Optimizer) -> "_SpareGains":
        """Its only one, however often the run is rescued."""
        if "qkconvert_spare_gains" not in vars(optimizer):
            vars(optimizer)["qkconvert_spare_gains"] = cls(optimizer)
        return vars(optimizer)["qkconvert_spare_gains"]

    def __init__(self, optimizer: Optimizer) -> None:
        self.gains: set[Any] = set()
        self._whole: list[list[Any]] = []  # each group's parameters, while a step is under way
        optimizer.register_step_pre_hook(self.split)
        optimizer.register_step_post_hook(self.join)
        optimizer.register_state_dict_pre_hook(self.join)  # in case a step was interrupted

    def split(self, optimizer: Optimizer, *_: Any) -> None:
        """The groups themselves stay, since some optimizers count their steps there."""
        self.join(optimizer)
        self._whole = [group["params"] for group in optimizer.param_groups]
        for group in list(optimizer.param_groups):
            if gains := [p for p in group["params"] if p in self.gains]:
                group["params"] = [p for p in group["params"] if p not in self.gains]
                settings = {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
                optimizer.param_groups.append(settings | {"params": gains, "weight_decay": 0.0})

    def join(self, optimizer: Optimizer, *_: Any) -> None:
        if self._whole:
            del optimizer.param_groups[len(self._whole) :]
            for group, parameters in zip(optimizer.param_groups, self._whole, strict=True):
                group["params"] = parameters
            self._whole = []
