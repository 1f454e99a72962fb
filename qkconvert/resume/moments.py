"""Adam's moments, for parameters that have been mapped or are new. docs/rescue.md explains the rules.

A new parameter takes the run's step count, as FSDP may insist, so Adam won't correct a moment that starts at zero.
Its second moment must therefore be estimated, or its first steps would be several times too long.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.lazy import Lazy
from ..engine.conversion import Converted
from ..families.architecture import Architecture
from ..fit.maps import RowMap
from .param_mapping import ParamMapping, is_gain, parent

State = dict[str, Any]  # of one parameter, with a `Lazy` for each tensor

_POWERS = {"exp_avg": 1, "exp_avg_sq": 2, "max_exp_avg_sq": 2}  # of the gradient, in each moment
_COUNTERS = {"step", "mu_product"}
# Estimates err on the large side, which only slows the first steps.
_ROW_CAUTION, _GAIN_CAUTION = 4, 16


def is_adam(state: State) -> bool:
    if not {"exp_avg", "exp_avg_sq"} <= state.keys() <= _POWERS.keys() | _COUNTERS:
        return False
    moments = [state[key] for key in state.keys() & _POWERS]
    return all(isinstance(m, Lazy) and m.dtype.is_floating_point and m.shape == moments[0].shape for m in moments)


class Moments:
    def __init__(self, mapping: ParamMapping, target: Architecture, converted: Converted) -> None:
        self._mapping, self._converted, self._maps = mapping, converted, converted.layers.row_maps()
        self._gain_offset = target.family.gain_offset

    def translate(self, old: Mapping[str, State]) -> dict[str, State]:
        """The converted model's states from the source's. No tensor is read until it is loaded."""
        origins = self._mapping.origins.items()
        new = {name: self._state(name, old[how.source], self._mapped) for name, how in origins if how.source in old}
        for name in self._mapping.new:
            if parent(name) in new:
                new[name] = self._state(name, new[parent(name)], self._estimated)
        if (options := self._converted.report.options) and options.init == "ones":  # attention starts over
            changed = [name for name in new if name.rpartition(".")[0] in self._maps or name in self._mapping.new]
            new |= {name: {key: _restarted(key, value) for key, value in new[name].items()} for name in changed}
        return new

    def _state(self, name: str, like: State, compute: Callable[[str, Tensor, int], Tensor]) -> State:
        def load(key: str) -> Tensor:
            return compute(name, like[key].load(), _POWERS[key]).to(like[key].dtype)

        shape = self._mapping.target[name]
        return like | {key: Lazy(shape, like[key].dtype, partial(load, key)) for key in _POWERS if key in like}

    def _mapped(self, name: str, moment: Tensor, power: int) -> Tensor:
        how, module = self._mapping.origins[name], name.rpartition(".")[0]
        if how.rows or how.scale != 1:
            moment = replace(how, scale=how.scale**-power).cut_and_scaled(moment)
        if module in self._maps:
            moment = _follow(moment.float(), self._maps[module], self._cooling(module), power)
        if how.gate_rows:
            heads_HdD = moment.view(len(moment) // how.gate_rows, how.gate_rows, -1)
            gates_HdD = _for_fresh_rows(heads_HdD, power).expand_as(heads_HdD)
            moment = torch.cat([heads_HdD, gates_HdD], 1).view(self._mapping.target[name])
        if is_gain(name):
            moment = moment * self._lowering(name).to(moment.device) ** (-power / 2)
        return moment

    def _cooling(self, module: str) -> Tensor:
        """The factor on each head's logits. Turning and balancing cancel between q and k, and leave only that."""
        q_Hdd, k_Kdd = (self._maps[f"{module.rpartition('.')[0]}.{side}_proj"].matrix_Hdd for side in "qk")
        factor_KG = (q_Hdd.unflatten(0, (len(k_Kdd), -1)) * k_Kdd[:, None]).sum(-1).mean(-1)
        return factor_KG.flatten() if module.endswith("q_proj") else factor_KG.mean(1)

    def _lowering(self, name: str) -> Tensor:
        """The factor on the gains of a model that had them already."""
        old, new = (t.read(name).cpu().float() for t in (self._converted.translated, self._converted.tensors))
        return torch.where(old == new, 1, (new + self._gain_offset) / (old + self._gain_offset)).clamp(min=1e-6)

    def _estimated(self, name: str, parents: Tensor, power: int) -> Tensor:
        shape = self._mapping.target[name]
        if power == 1:
            return parents.new_zeros(shape)
        if not is_gain(name):  # a bias's gradient is its row's, without the input
            return parents.float().sum(1)
        # Scaling a gain is like scaling its rows, so gain × its gradient is about the sum of weight × gradient.
        weight, gain = (self._converted.tensors.read(n).to(parents.device).float() for n in (parent(name), name))
        estimate = (weight.square() * parents).sum() / (gain + self._gain_offset).square().sum()
        return (_GAIN_CAUTION * estimate).repeat(shape)


def _restarted(key: str, value: Any) -> Any:
    """As before Adam's first step."""
    start = int(key == "mu_product")
    return replace(value, load=lambda: torch.full_like(value.load(), start)) if isinstance(value, Lazy) else start


def _follow(moment: Tensor, rows: RowMap, cooling_H: Tensor, power: int) -> Tensor:
    """Where rows change by M, their gradients change by the inverse of M's transpose, if the model stays the same.

    Cooling by c does change it: a head's gradients shrink with its logits, while 1/c times as many get past softmax.
    """
    inverse_Hdd = torch.linalg.inv(rows.matrix_Hdd.double()).mT * cooling_H[:, None, None].sqrt()
    moment_HdD = inverse_Hdd.float().to(moment.device) ** power @ moment.reshape(*rows.fresh_Hd.shape, -1)
    is_fresh_Hd1 = rows.fresh_Hd.to(moment.device)[..., None]
    return torch.where(is_fresh_Hd1, _for_fresh_rows(moment_HdD, power), moment_HdD).view(moment.shape)


def _for_fresh_rows(moment_HdD: Tensor, power: int) -> Tensor:
    """They have no direction yet, and see the same inputs as the other rows of their head."""
    return moment_HdD.mean(1, keepdim=True) * (_ROW_CAUTION if power == 2 else 0)
