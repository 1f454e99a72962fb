"""A tensor that is read or computed only when it is asked for. A model is a mapping of them, by name."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .records import Record

Stream = Callable[[int, int], Iterator[Tensor]]  # yields the flattened elements from start to stop, in pieces
Tensors = Mapping[str, "Lazy"]

BLOCK_ROWS = 4096
_ROUNDING = 2**-7  # of bf16


@dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@dataclass(frozen=True)
class Lazy(Spec):
    """Nothing is cached, so a loaded tensor is gone once it is dropped.

    `flat`, `reshape`, `to` and `concat` load nothing, and what they give can be streamed wherever their input can.
    """

    load: Callable[[], Tensor]
    stream: Stream | None = None  # given where a part can be had without the whole
    blocks: Callable[[], Iterator[Tensor]] | None = None  # given where only runs of rows can
    is_unrounded: bool = False  # it loads in fp32, and has its dtype only once it is saved

    @classmethod
    def of(cls, tensor: Tensor) -> "Lazy":
        return cls(tensor.shape, tensor.dtype, lambda: tensor)

    @classmethod
    def streamed(cls, shape: Sequence[int], dtype: torch.dtype, stream: Stream) -> "Lazy":
        return cls(torch.Size(shape), dtype, partial(_gather, shape, dtype, stream), stream)

    @classmethod
    def concat(cls, parts: Sequence["Lazy"]) -> "Lazy":
        """The parts flattened and put end to end, in the dtype of the first."""
        dtype = parts[0].dtype

        def stream(start: int, stop: int) -> Iterator[Tensor]:
            offset = 0
            for part in parts:
                yield from part.to(dtype).pieces(max(start - offset, 0), min(stop - offset, part.numel))
                offset += part.numel

        return cls.streamed([sum(part.numel for part in parts)], dtype, stream)

    def rows(self) -> Iterator[Tensor]:
        """The tensor in blocks of rows, which are cut alike however it is stored."""
        if self.blocks:
            yield from self.blocks()
        elif self.stream and self.shape:
            count, *others = self.shape
            width = math.prod(others)
            for start in range(0, count, BLOCK_ROWS):
                stop = min(start + BLOCK_ROWS, count)
                yield self.flat(start * width, stop * width).load().view(stop - start, *others)
        else:
            yield from torch.atleast_1d(self.load()).split(BLOCK_ROWS)

    def equals(self, other: "Lazy") -> bool:
        """Whether both have the same values, in whatever dtypes."""
        pairs = zip(self.rows(), other.rows(), strict=True)
        return self.shape == other.shape and all(torch.equal(a.float(), b.float()) for a, b in pairs)

    def is_copy_of(self, other: "Lazy") -> bool:
        """By the first rows, and allowing for rounding if the dtypes differ. That tells one step from the next."""
        if self.shape != other.shape:
            return False
        a, b = next(self.rows()), next(other.rows())
        relative, absolute = (0, 0) if a.dtype == b.dtype else (_ROUNDING, 1e-7)
        return torch.allclose(a.float(), b.float(), relative, absolute, equal_nan=True)

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[Tensor]:
        """The flattened elements from `start` to `stop`, in pieces that are small if this can be streamed."""
        stop = self.numel if stop is None else stop
        if start >= stop:
            return
        if self.stream:
            yield from self.stream(start, stop)
            return
        whole = self.load()
        if whole.shape != self.shape:
            raise ValueError(f"A tensor of shape {list(whole.shape)} was given for one of {list(self.shape)}.")
        yield whole.detach().to("cpu", self.dtype).contiguous().view(-1)[start:stop]

    def flat(self, start: int, stop: int) -> "Lazy":
        """As `tensor.flatten()[start:stop]`, except that the range must lie inside the tensor."""
        if not 0 <= start <= stop <= self.numel:
            raise IndexError(f"Elements {start} to {stop} are not within {self.numel}.")
        return Lazy.streamed([stop - start], self.dtype, lambda first, last: self.pieces(start + first, start + last))

    def reshape(self, shape: Sequence[int]) -> "Lazy":
        if math.prod(shape) != self.numel:
            raise ValueError(f"{list(self.shape)} can't be reshaped to {list(shape)}.")
        return Lazy.streamed(shape, self.dtype, self.pieces)

    def to(self, dtype: torch.dtype) -> "Lazy":
        if dtype == self.dtype:
            return self
        return Lazy.streamed(self.shape, dtype, lambda *span: (piece.to(dtype) for piece in self.pieces(*span)))


@dataclass(frozen=True, kw_only=True)
class Stored(Lazy):
    """A tensor of a checkpoint, and where it lies."""

    file: str
    key: str  # its name in that file

    @classmethod
    def at(cls, file: str, key: str, tensor: Lazy) -> "Stored":
        return cls(
            tuple(tensor.shape),
            tensor.dtype,
            tensor.load,
            tensor.stream,
            tensor.blocks,
            tensor.is_unrounded,
            file=file,
            key=key,
        )


def total_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def tensors_of(model: nn.Module) -> Tensors:
    return {name: Lazy.of(tensor) for name, tensor in model.state_dict().items()}


def _gather(shape: Sequence[int], dtype: torch.dtype, stream: Stream) -> Tensor:
    whole = torch.empty(math.prod(shape), dtype=dtype)
    filled = 0
    for piece in stream(0, len(whole)):
        whole[filled : filled + len(piece)] = piece
        filled += len(piece)
    if filled != len(whole):
        raise ValueError(f"{filled} elements were given for a tensor of shape {list(shape)}.")
    return whole.view(tuple(shape))


def map_leaves(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts, lists, tuples and records, with every leaf of this kind changed."""
    inside = partial(map_leaves, kind=kind, change=change)
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        changed = copy.copy(tree)  # an OrderedDict stays one
        changed.update({key: inside(value) for key, value in tree.items()})
        return changed
    if type(tree) in (list, tuple):
        return type(tree)(map(inside, tree))
    if isinstance(tree, Record):
        return replace(tree, **{part: inside(getattr(tree, part)) for part in ("args", "state", "items", "entries")})
    return tree


def leaves(tree: Any, kind: type = Lazy) -> list[Any]:
    """Every leaf of this kind, in order."""
    found: list[Any] = []
    map_leaves(tree, kind, found.append)
    return found
