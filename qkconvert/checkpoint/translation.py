"""A source's tensors as its target class holds them, and the way back. Both are rounded as they will be saved."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..families.architecture import Architecture, expert_parts, fused_name
from ..families.family import TensorTransform
from ..lazy import Lazy, Tensors
from .shapes import expected_shapes


@dataclass(frozen=True, kw_only=True)
class Derived(Lazy):
    how: TensorTransform


class Added(Lazy):
    """Zeros, for a bias that the source lacks."""


def translated(source: Tensors, architecture: Architecture, target: Architecture | None = None) -> Tensors:
    """The norms are still absent. With `target`, any biases on q, k and v that only that has are added."""
    made: dict[str, Lazy] = {}
    consumed = set()
    for name, tensor in source.items():
        for new, how in (architecture.derive(name) or {name: TensorTransform(name)}).items():
            if tensor.is_unrounded or (new, how) != (name, TensorTransform(name)):
                made[new] = _derived(tensor, how)
                consumed.add(name)
    if target and target.has_qk_bias and not architecture.has_qk_bias:
        for path, side in itertools.product(map(target.attention_path, range(target.depth)), "qkv"):
            shape = target.skeleton.get_parameter(f"{path}{side}_proj.bias").shape
            made[f"{path}{side}_proj.bias"] = _zeros(tuple(shape), source[f"{path}o_proj.weight"].dtype)
    return {name: tensor for name, tensor in {**source, **made}.items() if name in made or name not in consumed}


def transform_of(tensors: Tensors, name: str) -> TensorTransform:
    """How one of the `translated` tensors comes from the source's."""
    tensor = tensors.get(name)
    return tensor.how if isinstance(tensor, Derived) else TensorTransform(name)


def untranslated(converted: Tensors, source: Architecture) -> Tensors:
    """The norms are left out, and q and k are still those that fed them.

    So are biases for which `source` has no place. An output bias that only `source` has is zeros.
    """
    made, shapes = {}, expected_shapes(source)
    for name, shape in shapes.items():
        parts = _parts_of(name, source)
        if first := converted.get(next(iter(parts))):
            if parts != {name: TensorTransform(name)} or first.is_unrounded:
                is_large = name in (source.embedding, source.head)
                blocks = partial(_undone_blocks, first, parts[name]) if is_large else None
                made[name] = Lazy(shape, first.dtype, partial(_assemble, parts, converted, {}), blocks=blocks)
        elif fused := converted.get(fused_name(name)):
            made[name] = Lazy(shape, fused.dtype, partial(_expert, name, fused))
        elif name != source.head:
            made[name] = _zeros(shape, converted[source.embedding].dtype)
    return {name: tensor for name, tensor in {**converted, **made}.items() if name in shapes or not source.owns(name)}


def reassembled(
    names: Iterable[str], converted: Tensors, source: Architecture, replaced: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Those of the source's tensors that hold these new ones, which have the converted names but no gate rows."""
    parts = {name: _parts_of(name, source) for name in names}
    return {name: _assemble(own, converted, replaced) for name, own in parts.items() if own.keys() & replaced.keys()}


def _derived(tensor: Lazy, how: TensorTransform) -> Derived:
    def blocks() -> Iterator[Tensor]:
        return (how(block).to(tensor.dtype) for block in tensor.rows())

    shape = tuple(how(torch.empty(tensor.shape, device="meta")).shape)
    keeps_rows = not (how.rows or how.gate_rows)
    return Derived(
        shape, tensor.dtype, lambda: how(tensor.load()).to(tensor.dtype), blocks=blocks if keeps_rows else None, how=how
    )


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Added:
    return Added(shape, dtype, partial(torch.zeros, shape, dtype=dtype))


def _parts_of(name: str, source: Architecture) -> dict[str, TensorTransform]:
    return source.derive(name) or {name: TensorTransform(name)}


def _assemble(parts: dict[str, TensorTransform], converted: Tensors, replaced: Mapping[str, Tensor]) -> Tensor:
    pieces = []
    for part, how in parts.items():
        piece = replaced[part] if part in replaced else _without_gates(converted[part].load(), how)
        pieces.append(_undone(piece.cpu(), how))
    return torch.cat(pieces).to(converted[next(iter(parts))].dtype)


def _expert(name: str, all_experts: Lazy) -> Tensor:
    """One expert's matrix, from a checkpoint that was saved with all of them in one tensor."""
    fused = all_experts.load()
    experts = zip(fused, expert_parts(fused_name(name), len(fused)), strict=True)
    expert, parts = next((expert, parts) for expert, parts in experts if name in parts)
    return expert.chunk(len(parts))[parts.index(name)].to(all_experts.dtype)


def _without_gates(tensor: Tensor, how: TensorTransform) -> Tensor:
    return tensor.unflatten(0, (-1, 2, how.gate_rows))[:, 0].flatten(0, 1) if how.gate_rows else tensor


def _undone_blocks(tensor: Lazy, how: TensorTransform) -> Iterator[Tensor]:
    return (_undone(block, how).to(tensor.dtype) for block in tensor.rows())


def _undone(tensor: Tensor, how: TensorTransform) -> Tensor:
    return (tensor.float() - how.shift) / how.scale
