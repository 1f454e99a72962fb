"""Each parameter's state in the converted model. No tensor is read until it is loaded, unless its role is open."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..families.names import bias_beside, is_gain, is_temperature, parent
from ..formats.format import ParamState
from ..lazy import Lazy
from .changes import Changes
from .rules import Role, Unpacked, role_by_values

_PROBES = 256
_CAUTION = 1.5  # gradients tend to grow in the steps after a rescue
_POWERS = {Role.GRADIENT: 1, Role.SQUARE: 2}
_FIRST_COUNTS = {"step": 0, "mu_product": 1}  # before an optimizer's first step
_MUON_MEMORY = 2  # its usual momentum of 0.95 averages twice as many steps as Adam's 0.9


class ProjectionMoments(NamedTuple):
    """A converted projection and its moments, with zeros in the fresh rows and any bias as a last column."""

    weights_HdD: Tensor
    first_HdD: Tensor  # the weights again, for an optimizer that keeps no first moment
    second_HdD: Tensor


def gain_second_moment(name: str, gain: Tensor, projection: ProjectionMoments) -> Tensor:
    probes_PD = projection.first_HdD.flatten(0, 1)
    probes_PD = probes_PD[:: max(1, len(probes_PD) // _PROBES)]
    weights_GRD, first_GRD, second_GRD = (_by_gain(name, gain, tensor) for tensor in projection)

    # A row's gradient is taken to have the size of its second moment, and to point as the probes do.
    terms_GRP = weights_GRD @ probes_PD.T / probes_PD.norm().clamp_min(1e-30) * second_GRD.sum(-1, keepdim=True).sqrt()
    directions_GRD = normalize(first_GRD, dim=-1, eps=1e-30)
    variance_G = ((terms_GRP @ terms_GRP.mT) * (directions_GRD @ directions_GRD.mT)).sum((1, 2))

    gain_G = gain.flatten().abs()
    is_ordinary_G = gain_G > 0.01 * gain_G.mean()  # not the ballast's, which is nearly zero
    estimate_G = variance_G / gain_G.square()
    mean = estimate_G[is_ordinary_G].mean()
    # One entry's estimate is rough, so none may be far below the mean.
    return _CAUTION * torch.where(is_ordinary_G, (estimate_G + mean) / 2, mean).view(gain.shape)


def _by_gain(name: str, gain: Tensor, tensor_HdD: Tensor) -> Tensor:
    if is_temperature(name):  # one for each head
        return tensor_HdD
    if gain.numel() == tensor_HdD.shape[1]:  # shared by the heads
        return tensor_HdD.transpose(0, 1)
    return tensor_HdD.flatten(0, 1)[:, None]


class States:
    """`held` is the source's state by name. Step counts can be reset only where each parameter loads its own."""

    def __init__(self, held: Mapping[str, Unpacked], changes: Changes, can_reset_counts: bool) -> None:
        self._held, self._changes, self._mapping = held, changes, changes.mapping
        self._can_reset_counts = can_reset_counts

    def of(self, name: str, like: str) -> ParamState:
        """Return a parameter's state. `like` is its source or, if it is new, an old parameter of the same group."""
        state = self._held[like]
        if self._changes.is_untouched(name):
            return state.saved
        is_new = name in self._mapping.new or (is_gain(name) and self._changes.row_map(parent(name)) is not None)
        starts_over = self._changes.attention_starts_over and self._changes.is_fitted(name)
        resets = starts_over and self._can_reset_counts and "step" in state.scalars

        entries = {key: _own_scalar(key, value, resets) for key, value in state.scalars.items()}
        for key, role in self._roles(like).items():
            old = state.tensors[key]
            if (starts_over and role is Role.GRADIENT) or (resets and role is Role.SQUARE):
                role = Role.UPDATE
            compute = partial(self._started if is_new else self._mapped, name, role, like, key)
            entries[key] = Lazy(self._mapping.target[name], old.dtype, partial(_rounded, compute, old.dtype))
        return state.pack(entries)

    def _roles(self, source: str) -> dict[str, Role]:
        state = self._held[source]
        roles = state.roles
        for key, role in roles.items():
            if role in (Role.MOMENT, Role.UNKNOWN):
                roles[key] = role_by_values(role, state.tensors[key].load(), self._changes.old_weights(source))
        return roles

    def _mapped(self, name: str, role: Role, like: str, key: str) -> Tensor:
        tensor = self._held[like].tensors[key].load()
        if role is Role.WEIGHTS:
            return self._changes.weights(name, tensor)
        if role is Role.UPDATE and self._changes.is_fitted(name):
            return tensor.new_zeros(self._mapping.target[name])
        if role is Role.UPDATE:
            return self._changes.update(name, tensor)
        return self._changes.moment(name, tensor, _POWERS[role])

    def _started(self, name: str, role: Role, like: str, key: str) -> Tensor:
        if role is Role.WEIGHTS:
            return self._changes.new_weights(name).clone()
        if role is not Role.SQUARE:
            return torch.zeros(self._mapping.target[name])
        estimate = self._gain_estimate(name, like) if is_gain(name) else self._bias_estimate(name)
        if estimate is None or not estimate.min() > 0:  # its projection is frozen, or has had no gradient
            return self._held[like].tensors[key].load().float().mean().repeat(self._mapping.target[name])
        return estimate

    def _bias_estimate(self, name: str) -> Tensor | None:
        """A bias's gradient is its row's, without the input."""
        second = self._new_moments(parent(name)).get(Role.SQUARE)
        return None if second is None else second.sum(1)

    def _gain_estimate(self, name: str, like: str) -> Tensor | None:
        weight, bias = parent(name), bias_beside(parent(name))
        rows, moments = self._changes.row_map(weight), self._new_moments(weight)
        if moments.keys() == {Role.GRADIENT} and len(adams := self._old_moments(like)) == 2:
            # Muon keeps no second moment. Adam's state beside it tells how much of a gradient averages away.
            noise = adams[Role.SQUARE].sum() / adams[Role.GRADIENT].square().sum().clamp_min(1e-30)
            moments[Role.SQUARE] = moments[Role.GRADIENT].square() * noise.item() * _MUON_MEMORY
        if rows is None or Role.SQUARE not in moments:
            return None
        parts = {weight: moments}
        if Role.SQUARE in (bias_moments := self._new_moments(bias)):
            parts[bias] = bias_moments

        device = moments[Role.SQUARE].device
        columns = []
        for part, found in parts.items():
            weights = self._changes.new_weights(part).to(device).float()
            first = found.get(Role.GRADIENT, weights)
            columns.append(torch.stack([weights, first, found[Role.SQUARE]]).view(3, *rows.fresh_Hd.shape, -1))
        projection = ProjectionMoments(*(torch.cat(columns, -1) * ~rows.fresh_Hd.to(device)[..., None]))
        gain = self._changes.new_weights(name).to(device).float() + self._changes.gain_offset
        return gain_second_moment(name, gain, projection)

    def _new_moments(self, name: str) -> dict[Role, Tensor]:
        how = self._mapping.origins.get(name)
        old = self._old_moments(how.source) if how and how.source in self._held else {}
        return {role: self._changes.moment(name, moment, _POWERS[role]) for role, moment in old.items()}

    def _old_moments(self, source: str) -> dict[Role, Tensor]:
        """A parameter's first and second moment, as far as its state has them."""
        moments: dict[Role, Tensor] = {}
        for key, role in self._roles(source).items():
            if role in _POWERS and role not in moments:
                moments[role] = self._held[source].tensors[key].load().float()
        return moments


def _rounded(compute: Callable[[], Tensor], dtype: torch.dtype) -> Tensor:
    tensor = compute()
    if dtype == torch.float16:  # a cooled head's second moment grows
        tensor = tensor.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return tensor.to(dtype)


def _own_scalar(key: str, value: Any, resets: bool) -> Any:
    """A copy, since an optimizer raises each parameter's count in place."""
    first = _FIRST_COUNTS.get(key) if resets else None
    if not isinstance(value, Lazy):
        return value if first is None else first
    if first is None:
        return replace(value, load=lambda: value.load().clone())
    return Lazy(value.shape, value.dtype, lambda: torch.full_like(value.load(), first))
