"""ZeRO's arithmetic: where each parameter's elements lie in the flat tensors of each rank."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from ...lazy import Lazy

Shapes = Mapping[str, Sequence[int]]
_WORD = 2  # stages 1 and 2 keep each rank's partition at an even length


class Piece(NamedTuple):
    """The run of one parameter's elements that one rank holds. It may be empty."""

    in_parameter: int
    in_partition: int
    length: int


@dataclass(frozen=True)
class Flat:
    """The parameters that share one flat tensor, of which each rank holds a partition."""

    shapes: Shapes  # in the order in which they lie
    starts: Mapping[str, int]
    ranks: int
    length: int  # of each partition, with its padding

    def piece(self, name: str, rank: int) -> Piece:
        raise NotImplementedError

    def rank_holding(self, name: str, element: int) -> int:
        raise NotImplementedError

    def length_on(self, rank: int) -> int:
        return self.length

    def padding(self, rank: int) -> int:
        """The elements at the end of this rank's partition that DeepSpeed leaves out of the saved master weights."""
        return 0

    def gather(self, name: str, partitions: Sequence[Lazy]) -> Lazy:
        """One whole parameter, from every rank's partition."""

        def stream(start: int, stop: int) -> Iterator[Tensor]:
            for rank in range(self.rank_holding(name, start), self.rank_holding(name, stop - 1) + 1) if stop else ():
                piece = self.piece(name, rank)
                shift = piece.in_partition - piece.in_parameter
                first = max(start, piece.in_parameter)
                last = min(stop, piece.in_parameter + piece.length)
                yield from partitions[rank].pieces(first + shift, last + shift)

        return Lazy.streamed(self.shapes[name], partitions[0].dtype, stream)

    def partition(self, rank: int, tensors: Mapping[str, Lazy], dtype: torch.dtype) -> Lazy:
        """One rank's partition, from whole parameters. What no parameter fills is zero."""
        parts, filled = [_zeros(0, dtype)], 0
        for name in self.shapes:
            piece = self.piece(name, rank)
            if piece.length:
                if piece.in_partition > filled:
                    parts.append(_zeros(piece.in_partition - filled, dtype))
                parts.append(tensors[name].flat(piece.in_parameter, piece.in_parameter + piece.length))
                filled = piece.in_partition + piece.length
        return Lazy.concat([*parts, _zeros(self.length - filled, dtype)])


class Joined(Flat):
    """Stages 1 and 2 join a group's parameters end to end, and cut the whole into equal parts."""

    @classmethod
    def of(cls, shapes: Shapes, ranks: int, alignment: int = 1) -> "Joined":
        starts, end = {}, 0
        for name, shape in shapes.items():
            starts[name] = _round_up(end, alignment)
            end = starts[name] + math.prod(shape)
        return cls(shapes, starts, ranks, _round_up(end, _WORD * ranks) // ranks)

    def piece(self, name: str, rank: int) -> Piece:
        start, boundary = self.starts[name], rank * self.length
        left = max(start, boundary)
        right = min(self._end(name), boundary + self.length)
        return Piece(left - start, left - boundary, max(right - left, 0))

    def rank_holding(self, name: str, element: int) -> int:
        return (self.starts[name] + element) // self.length

    def padding(self, rank: int) -> int:
        *_, last = self.shapes
        past_the_end = (rank + 1) * self.length - self._end(last)
        return min(max(past_the_end, 0), self.length)

    def gaps(self) -> list[int]:
        """The unused elements between each parameter and the next."""
        between = [self.starts[following] - self._end(name) for name, following in pairwise(self.shapes)]
        return [*between, 0]

    def _end(self, name: str) -> int:
        return self.starts[name] + math.prod(self.shapes[name])


class Striped(Flat):
    """Stage 3 cuts each parameter into equal parts, and joins the parts of each rank."""

    @classmethod
    def of(cls, shapes: Shapes, ranks: int) -> "Striped":
        starts, end = {}, 0
        for name, shape in shapes.items():
            starts[name] = end
            end += _share(shape, ranks)
        return cls(shapes, starts, ranks, end)

    def piece(self, name: str, rank: int) -> Piece:
        share = _share(self.shapes[name], self.ranks)
        left_over = math.prod(self.shapes[name]) - rank * share
        return Piece(rank * share, self.starts[name], min(max(left_over, 0), share))

    def rank_holding(self, name: str, element: int) -> int:
        return element // _share(self.shapes[name], self.ranks)


@dataclass(frozen=True)
class Overlapping:
    """Muon's momentum in stages 1 and 2. Each rank has the whole of every matrix that reaches into its partition."""

    flat: Flat

    def length_on(self, rank: int) -> int:
        return sum(self._sizes(rank).values())

    def gather(self, name: str, partitions: Sequence[Lazy]) -> Lazy:
        rank = self.flat.rank_holding(name, 0)
        sizes = self._sizes(rank)
        start = sum(sizes[other] for other in takewhile(lambda other: other != name, sizes))
        return partitions[rank].flat(start, start + sizes[name]).reshape(self.flat.shapes[name])

    def partition(self, rank: int, tensors: Mapping[str, Lazy], dtype: torch.dtype) -> Lazy:
        return Lazy.concat([_zeros(0, dtype), *(tensors[name] for name in self._sizes(rank))])

    def _sizes(self, rank: int) -> dict[str, int]:
        shapes = self.flat.shapes.items()
        return {name: math.prod(shape) for name, shape in shapes if self.flat.piece(name, rank).length}


Layout = Flat | Overlapping


@dataclass(frozen=True)
class Partitioning:
    """The settings that decide how an optimizer's group becomes flat tensors."""

    stage: int
    ranks: int
    sub_group_size: int = 10**9  # stage 3 starts another flat tensor after this many elements on a rank
    round_robin: bool = False  # stages 1 and 2 deal the parameters out to the ranks first
    alignment: int = 1  # and start each at a multiple of this

    def cut(self, group: Shapes) -> list[Flat]:
        """The flat tensors of a group, whose parameters are in the optimizer's order."""
        if self.stage == 3:
            return [Striped.of(shapes, self.ranks) for shapes in self._sub_groups(group)]
        names = list(group)
        dealt = [names[index] for index in self._order(len(names))]
        return [Joined.of({name: group[name] for name in dealt}, self.ranks, self.alignment)]

    def in_optimizer_order(self, saved: Shapes) -> Shapes:
        """A group as the optimizer was given it, from the order in which it was saved."""
        placed = sorted(zip(self._order(len(saved)), saved, strict=True))
        return {name: saved[name] for _, name in placed}

    def _order(self, count: int) -> list[int]:
        hands = self.ranks if self.round_robin else 1
        return sorted(range(count), key=lambda index: index % hands)

    def _sub_groups(self, group: Shapes) -> Iterator[Shapes]:
        shapes, filled = {}, 0
        for name, shape in group.items():
            shapes[name] = shape
            filled += _share(shape, self.ranks)
            if filled >= self.sub_group_size:
                yield shapes
                shapes, filled = {}, 0
        if shapes:
            yield shapes


def _share(shape: Sequence[int], ranks: int) -> int:
    return _round_up(math.prod(shape), ranks) // ranks


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def _zeros(length: int, dtype: torch.dtype) -> Lazy:
    return Lazy((length,), dtype, lambda: torch.zeros(length, dtype=dtype))
