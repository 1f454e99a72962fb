"""A converted model's tensors as its source's class holds them: the reverse of `Translated`."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from ..families.architecture import Architecture, expert_parts, fused_name
from ..families.family import TensorTransform
from .lazy import Lazy
from .shapes import expected_shapes
from .tensors import Edited, Tensors


class Untranslated(Edited):
    """They are rounded as they will be saved. The norms are left out, and q and k are still those that fed them.

    So are biases for which `source` has no place. An output bias that only `source` has is zeros.
    """

    def __init__(self, converted: Tensors, source: Architecture) -> None:
        self._source = source
        self._parts: dict[str, dict[str, TensorTransform]] = {}
        made = {}
        shapes = expected_shapes(source)
        for name, shape in shapes.items():
            parts = source.derive(name) or {name: TensorTransform(name)}
            first = next(iter(parts))
            if first in converted:
                self._parts[name] = parts
                if parts != {name: TensorTransform(name)} or name in converted.unrounded:
                    made[name] = Lazy(shape, converted.entries[first].dtype, partial(self._assemble, name, {}))
            elif fused_name(name) in converted:
                made[name] = Lazy(shape, converted.entries[fused_name(name)].dtype, partial(self._expert, name))
            elif name != source.head:
                dtype = converted.entries[source.embedding].dtype
                made[name] = Lazy(shape, dtype, partial(torch.zeros, shape, dtype=dtype))
        super().__init__(converted, made)
        self.entries = {name: entry for name, entry in self.entries.items() if name in shapes or not source.owns(name)}

    def holding(self, replaced: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The source's tensors that hold these new ones, which have the converted model's names but no gate rows."""
        names = [name for name, parts in self._parts.items() if parts.keys() & replaced.keys()]
        return {name: self._assemble(name, replaced) for name in names}

    def row_blocks(self, name: str) -> Iterator[Tensor]:
        if name not in self.made or name not in (self._source.embedding, self._source.head):
            return super().row_blocks(name)
        how = self._parts[name][name]
        return (_undone(block, how).to(self.entries[name].dtype) for block in self.base.row_blocks(name))

    def _assemble(self, name: str, replaced: Mapping[str, Tensor]) -> Tensor:
        pieces = []
        for part, how in self._parts[name].items():
            piece = replaced[part] if part in replaced else _without_gates(self.base.read(part), how)
            pieces.append(_undone(piece.cpu(), how))
        return torch.cat(pieces).to(self.entries[name].dtype)

    def _expert(self, name: str) -> Tensor:
        """One expert's matrix, from a checkpoint that was saved with all of them in one tensor."""
        fused = self.base.read(fused_name(name))
        experts = zip(fused, expert_parts(fused_name(name), len(fused)), strict=True)
        expert, parts = next((expert, parts) for expert, parts in experts if name in parts)
        return expert.chunk(len(parts))[parts.index(name)].to(self.entries[name].dtype)


def _without_gates(tensor: Tensor, how: TensorTransform) -> Tensor:
    return tensor.unflatten(0, (-1, 2, how.gate_rows))[:, 0].flatten(0, 1) if how.gate_rows else tensor


def _undone(tensor: Tensor, how: TensorTransform) -> Tensor:
    return (tensor.float() - how.shift) / how.scale
