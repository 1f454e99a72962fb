"""What each optimizer keeps for a parameter. A new optimizer is an entry in `RULES`, and one in tests/optimizers.py.

A saved state doesn't name its optimizer, so a rule is known by its keys.
docs/reference/optimizers.md explains the roles.
"""

from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch import Tensor

from ...formats.format import ParamState
from ...lazy import Lazy
from .packing import Bitsandbytes, Factored, Packing, Torchao


class Role(Enum):
    """What a tensor of the parameter's own shape holds."""

    GRADIENT = auto()  # an average of gradients, such as Adam's first moment
    SQUARE = auto()  # an average or a sum of their squares, such as Adam's second moment
    WEIGHTS = auto()  # a copy of the weights, exact or averaged
    UPDATE = auto()  # what remains of past updates, which is safely zero
    MOMENT = auto()  # a GRADIENT or a SQUARE, as its signs tell
    UNKNOWN = auto()  # its values tell


@dataclass(frozen=True)
class Rule:
    name: str
    needs: dict[str, Role]  # the keys that it is known by, once unpacked
    may_have: dict[str, Role] = field(default_factory=dict)
    packing: Packing = field(default_factory=Packing)
    can_restart: bool = True  # it starts a missing state by itself


# These mean the same in any optimizer.
_SHARED = {
    "kahan_comp": Role.UPDATE,  # optimi
    "compensation": Role.UPDATE,  # torchdistx
    "master_param": Role.WEIGHTS,
    "master_weight": Role.WEIGHTS,
}
_ADAFACTOR = Factored("exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col", keeps_dims=False, mark="RMS")
_TORCH_ADAFACTOR = Factored("variance", "row_var", "col_var", keeps_dims=True, mark="step")

# The first that fits is taken.
RULES = (
    Rule("Adafactor", {"exp_avg_sq": Role.SQUARE}, {"exp_avg": Role.UPDATE}, _ADAFACTOR),
    Rule("Adafactor", {"variance": Role.SQUARE}, packing=_TORCH_ADAFACTOR),
    Rule("Adam", {"exp_avg": Role.GRADIENT, "exp_avg_sq": Role.SQUARE}, {"max_exp_avg_sq": Role.SQUARE}, Torchao()),
    Rule("Adam", {"moment1": Role.GRADIENT, "moment2": Role.SQUARE}),  # beside Moonshot's Muon
    Rule("bitsandbytes", {"state1": Role.MOMENT}, {"state2": Role.SQUARE, "slow": Role.GRADIENT}, Bitsandbytes()),
    Rule("schedule-free", {"z": Role.WEIGHTS}, {"exp_avg_sq": Role.SQUARE}),
    Rule(
        "RMSprop or Adadelta",
        {"square_avg": Role.SQUARE},
        {"grad_avg": Role.GRADIENT, "momentum_buffer": Role.UPDATE, "acc_delta": Role.UPDATE},
    ),
    Rule("Adagrad", {"sum": Role.SQUARE}, can_restart=False),
    Rule("SGD or Muon", {"momentum_buffer": Role.GRADIENT}),
    Rule("Lion", {"exp_avg": Role.GRADIENT}),
)
UNKNOWN = Rule("an unknown optimizer", {})


@dataclass(frozen=True)
class Unpacked:
    """One parameter's state, with its rule. No tensor has been read."""

    rule: Rule
    saved: ParamState
    scalars: ParamState  # counters and the like
    tensors: dict[str, Lazy]  # in floating point, and neither quantized nor factored
    has_others: bool  # objects, or lists of tensors

    @classmethod
    def of(cls, saved: ParamState) -> "Unpacked":
        for rule in (*RULES, UNKNOWN):
            entries = rule.packing.unpack(saved)
            if entries is not None and rule.needs.keys() <= entries.keys():
                break
        assert entries is not None
        known = rule.needs | rule.may_have
        scalars, tensors = {}, {}
        for key, value in entries.items():
            if isinstance(value, Lazy) and (value.numel > 1 or (value.shape and key in known)):
                tensors[key] = value
            elif isinstance(value, Lazy | int | float | str | None):
                scalars[key] = value
        floats = {key: lazy for key, lazy in tensors.items() if lazy.dtype.is_floating_point}
        return cls(rule, saved, scalars, floats, has_others=len(scalars) + len(floats) < len(entries))

    @property
    def shapes(self) -> set[tuple[int, ...]]:
        return {tuple(lazy.shape) for lazy in self.tensors.values()}

    @property
    def is_uniform(self) -> bool:
        """Whether it holds only scalars and tensors of one shape, unlike Shampoo's or GaLore's."""
        return len(self.shapes) <= 1 and not self.has_others

    @property
    def roles(self) -> dict[str, Role]:
        known = _SHARED | self.rule.needs | self.rule.may_have
        return {key: known.get(key, Role.UNKNOWN) for key in self.tensors}

    @property
    def title(self) -> str:
        """One familiar key among unknown ones doesn't make it that optimizer."""
        is_partly_known = Role.UNKNOWN in self.roles.values() and len(self.rule.needs) < 2
        return UNKNOWN.name if is_partly_known or not self.is_uniform else self.rule.name

    @property
    def can_restart(self) -> bool:
        """Whether it is safe to drop. A second moment is corrected for its start at zero only by its own count."""
        may_be_square = {Role.SQUARE, Role.MOMENT, Role.UNKNOWN} & set(self.roles.values())
        return self.rule.can_restart and ("step" in self.scalars or not may_be_square)

    def pack(self, entries: ParamState) -> ParamState:
        """Other scalars and tensors, of any one shape, in the form in which this state was saved."""
        return self.rule.packing.pack(entries, self.saved)


def role_by_values(role: Role, tensor: Tensor, weights: Tensor) -> Role:
    """Settle a role that the tensor's key leaves open. `weights` are the parameter's own."""
    tensor, weights = tensor.float().flatten(), weights.to(tensor.device).float().flatten()
    is_signed = bool((tensor < 0).any())
    if role is Role.MOMENT:
        return Role.GRADIENT if is_signed else Role.SQUARE
    is_near = (tensor - weights).norm() <= 0.7 * weights.norm()
    if is_near or (is_signed and torch.cosine_similarity(tensor, weights, 0) > 0.7):
        return Role.WEIGHTS
    return Role.SQUARE if tensor.any() and not is_signed else Role.UPDATE
