"""Weights by name, wherever they are: on disk, in a loaded model, or still to be worked out from others."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from ..families.architecture import Architecture
from ..families.family import TensorTransform
from .lazy import Lazy, Spec

BLOCK_ROWS = 4096


class Tensors:
    entries: Mapping[str, Spec]
    unrounded: Collection[str] = ()  # these are read in fp32, and have their entry's dtype only once they are saved

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def read(self, name: str) -> Tensor:
        raise NotImplementedError

    def row_blocks(self, name: str) -> Iterator[Tensor]:
        """A large matrix, a few rows at a time."""
        return iter(self.read(name).split(BLOCK_ROWS))

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())


class LiveTensors(Tensors):
    def __init__(self, model: nn.Module) -> None:
        self._tensors = model.state_dict()
        self.entries = {name: Spec(tuple(tensor.shape), tensor.dtype) for name, tensor in self._tensors.items()}

    def read(self, name: str) -> Tensor:
        return self._tensors[name]


class Edited(Tensors):
    """`base` with some tensors added or replaced. Each is made when it is read."""

    def __init__(self, base: Tensors, made: Mapping[str, Lazy]) -> None:
        self.base, self.made = base, made
        self.entries = {**base.entries, **made}

    def read(self, name: str) -> Tensor:
        return self.made[name].load() if name in self.made else self.base.read(name)

    def row_blocks(self, name: str) -> Iterator[Tensor]:
        return super().row_blocks(name) if name in self.made else self.base.row_blocks(name)


class Translated(Edited):
    """A source's tensors as its target class holds them, rounded as they will be saved. The norms are still absent.

    Biases on q, k and v that only `target` has are zeros.
    """

    def __init__(self, source: Tensors, architecture: Architecture, target: Architecture | None = None) -> None:
        self.derived: dict[str, TensorTransform] = {}
        for name in source.entries:
            self.derived |= architecture.derive(name) or (
                {name: TensorTransform(name)} if name in source.unrounded else {}
            )
        made = {}
        for name, how in self.derived.items():
            entry = source.entries[how.source]
            shape = how(torch.empty(entry.shape, device="meta")).shape
            made[name] = Lazy(tuple(shape), entry.dtype, partial(self._derive, name))
        self.added_biases = _added_biases(source, architecture, target) if target else {}
        for name, spec in self.added_biases.items():
            made[name] = Lazy(spec.shape, spec.dtype, partial(torch.zeros, spec.shape, dtype=spec.dtype))
        super().__init__(source, made)
        consumed = {how.source for how in self.derived.values()} - self.derived.keys()
        self.entries = {name: entry for name, entry in self.entries.items() if name not in consumed}

    def how(self, name: str) -> TensorTransform:
        return self.derived.get(name) or TensorTransform(name)

    def row_blocks(self, name: str) -> Iterator[Tensor]:
        how = self.derived.get(name)
        if how is None or how.rows or how.gate_rows:
            return super().row_blocks(name)
        return (how(block).to(self.entries[name].dtype) for block in self.base.row_blocks(how.source))

    def _derive(self, name: str) -> Tensor:
        how = self.derived[name]
        return how(self.base.read(how.source)).to(self.entries[name].dtype)


def _added_biases(source: Tensors, architecture: Architecture, target: Architecture) -> dict[str, Spec]:
    if architecture.has_qk_bias or not target.has_qk_bias:
        return {}
    paths = map(target.attention_path, range(target.depth))
    return {
        name: Spec(tuple(target.skeleton.get_parameter(name).shape), source.entries[f"{path}o_proj.weight"].dtype)
        for path in paths
        for name in (f"{path}{side}_proj.bias" for side in "qkv")
    }
