"""What a layer's fit chose freely. Two models that are to be averaged must choose alike."""

from dataclasses import dataclass
from typing import NamedTuple

from .heads import Heads


class Freed(NamedTuple):
    """A RoPE pair of one key head that gave up a direction, or both."""

    key_head: int
    pair: int
    angle: int = 0  # an index into ANGLES


class Choices(NamedTuple):
    ballast: list[Freed]
    distance_terms: list[Freed]
    headrooms: tuple[float, float]  # of q and of k


@dataclass(frozen=True)
class Template:
    """The same layer of another conversion."""

    choices: Choices
    heads: Heads  # its q and k rows, with the ballast emptied
