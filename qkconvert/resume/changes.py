"""What a conversion did to each parameter, applied to other tensors of its shape: gradients, updates and weights.

Names are the converted model's. The tensors that are given have the shape of the source's parameter.
"""

from functools import lru_cache

import torch
from torch import Tensor

from ..engine.conversion import Converted
from ..families.names import is_gain, is_key_projection
from ..fit.maps import RowMap
from .param_mapping import ParamMapping

_FRESH_ROW_CAUTION = 4  # a second moment that is too large only slows the first steps


class Changes:
    def __init__(self, mapping: ParamMapping, converted: Converted) -> None:
        self.mapping, self._converted = mapping, converted
        self._gradient_map = lru_cache(maxsize=1)(self._invert_rows)  # a parameter's moments come one after another
        self.gain_offset = mapping.target_architecture.family.gain_offset
        options = converted.report.options
        self.attention_starts_over = bool(options and options.init == "ones")

    def is_untouched(self, name: str) -> bool:
        return name not in self.mapping.new and not self._converted.is_changed(name)

    def is_fitted(self, name: str) -> bool:
        """Whether it is more than the source's parameter, or a part of that."""
        return name in self._converted.fitted or name in self.mapping.new

    def row_map(self, name: str) -> RowMap | None:
        """What the fit did to a projection's weight or bias."""
        return self._converted.layers.row_map(name.rpartition(".")[0])

    def old_weights(self, source_name: str) -> Tensor:
        return self._converted.source[source_name].load()

    def new_weights(self, name: str) -> Tensor:
        if name not in self._converted.tensors:  # a bias that the new class has, and that the files leave out
            return torch.zeros(self.mapping.target[name])
        return self._converted.unrounded(name)

    def moment(self, name: str, moment: Tensor, power: int) -> Tensor:
        """An average of the gradient to this power, as the converted model would have had it."""
        moment = self._cut(name, moment)
        if rows := self.row_map(name):
            moment = _follow_rows(moment, self._gradient_map(name), rows.fresh_Hd, power)
        if is_gain(name):
            moment = moment * self._lowering(name).to(moment.device) ** (-power / 2)
        return moment

    def update(self, name: str, update: Tensor) -> Tensor:
        """A difference between two copies of the weights. Fresh rows have none."""
        update = self._cut(name, update)
        if rows := self.row_map(name):
            kept_Hdd = rows.matrix_Hdd * ~rows.fresh_Hd[..., None]
            update = (kept_Hdd.to(update.device) @ update.reshape(*rows.fresh_Hd.shape, -1)).view(update.shape)
        if is_gain(name):
            update = update * self._lowering(name).to(update.device)
        return update

    def weights(self, name: str, copy: Tensor) -> Tensor:
        """A copy of the weights. A master copy becomes the new weights, and an average keeps its lag behind them."""
        if not self.is_fitted(name):
            return self._cut(name, copy)
        old = self.old_weights(self.mapping.source_of(name)).to(copy.device)
        new = self.new_weights(name).to(copy.device)
        if torch.equal(old, new):
            return copy
        if torch.equal(copy.to(old.dtype), old):
            return new.clone()
        return new + self.update(name, copy.float() - old)

    def _cut(self, name: str, tensor: Tensor) -> Tensor:
        """Its own rows in fp32, where the source fuses several projections. The result is a new tensor."""
        return self.mapping.origins[name].cut_and_scaled(tensor)

    def _invert_rows(self, name: str) -> Tensor:
        """Where rows change by M, their gradients change by the inverse of M's transpose, if the model stays the same.

        Cooling by c does change it: a head's gradients shrink with its logits, while 1/c times as many pass softmax.
        """
        attention = self.mapping.attention_of(name)
        q, k = (self.row_map(f"{attention}{side}_proj.weight") for side in "qk")
        assert q
        assert k
        # Rotating and balancing cancel between q and k, and leave only the factor on each head's logits.
        cooling_KG = (q.matrix_Hdd.unflatten(0, (len(k.matrix_Hdd), -1)) * k.matrix_Hdd[:, None]).sum(-1).mean(-1)
        rows, cooling_H = (k, cooling_KG.mean(1)) if is_key_projection(name) else (q, cooling_KG.flatten())
        return (torch.linalg.inv(rows.matrix_Hdd.double()).mT * cooling_H[:, None, None].sqrt()).float()

    def _lowering(self, name: str) -> Tensor:
        """The factor on the gains of a model that had them already."""
        old, new = (
            tensors[name].load().cpu().float() for tensors in (self._converted.translated, self._converted.tensors)
        )
        return torch.where(old == new, 1, (new + self.gain_offset) / (old + self.gain_offset)).clamp(min=1e-6)


def _follow_rows(moment: Tensor, gradient_map_Hdd: Tensor, fresh_Hd: Tensor, power: int) -> Tensor:
    moment_HdD = gradient_map_Hdd.to(moment.device) ** power @ moment.reshape(*fresh_Hd.shape, -1)
    # A fresh row has no direction yet, and sees the same inputs as the other rows of its head.
    fresh_H1D = moment_HdD.mean(1, keepdim=True) * (_FRESH_ROW_CAUTION if power == 2 else 0)
    return torch.where(fresh_Hd.to(moment.device)[..., None], fresh_H1D, moment_HdD).view(moment.shape)
