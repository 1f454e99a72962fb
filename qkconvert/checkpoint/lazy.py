"""A tensor that is read or computed only when it is asked for. pickles.py reads a torch.save file into these."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .records import Record

Stream = Callable[[int, int], Iterator[Tensor]]  # yields the flattened elements from start to stop, in pieces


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
