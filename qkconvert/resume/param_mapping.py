"""Where each parameter of a converted model comes from."""

import re
from collections.abc import Iterable

from ..families.architecture import Architecture
from ..families.family import TensorTransform

_GAIN = re.compile(r"(?P<attention>.*\.)(?P<side>[qk])_norm\.\w+")
_WRAPPERS = re.compile(r"(_orig_mod\.|module\.)+")


class ParamMapping:
    """Parameters are in the order of `parameters()`, where tied weights come once and experts are fused."""

    def __init__(self, source: Architecture, target: Architecture) -> None:
        self.source_architecture, self.target_architecture = source, target
        self.source, self.target = ({n: p.shape for n, p in a.skeleton.named_parameters()} for a in (source, target))
        self.origins: dict[str, TensorTransform] = {}
        for name in self.source:
            self.origins |= source.derive(name) or {name: TensorTransform(name)}
        self.new = [name for name in self.target if name not in self.origins]  # the gains, and any biases

    def source_of(self, name: str) -> str:
        """The source's parameter that this one is made from or, if it is new, trains together with."""
        return self.origins[name if name in self.origins else parent(name)].source

    def peers(self, name: str) -> list[str]:
        """The old parameters of its layer that a training script would treat like this new one."""
        layer, word = name.rsplit(".", 3)[0] + ".", "norm" if is_gain(name) else "bias"
        return [old for old in self.origins if old.startswith(layer) and word in old.removeprefix(layer)]


def parent(name: str) -> str:
    """The weight of a gain's projection, or of a bias's own module. One is taken to train when the other does."""
    if gain := _GAIN.fullmatch(name):
        return f"{gain['attention']}{gain['side']}_proj.weight"
    return name.removesuffix("bias") + "weight"


def is_gain(name: str) -> bool:
    return bool(_GAIN.fullmatch(name))


def wrapper_prefix(names: Iterable[str]) -> str:
    """What torch.compile or DDP put before the saved names, and will expect there again."""
    found = _WRAPPERS.match(next(iter(names), ""))
    return found[0] if found else ""
