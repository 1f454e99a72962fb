"""Refuse a state that holds NaN or infinity, which would reach the weights in the next step."""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from ..checkpoint.lazy import Lazy, map_leaves
from ..checkpoint.training_state import ParamState
from ..errors import InputError


def _check_finite(tensor: Tensor, name: str) -> Tensor:
    if tensor.numel() and not all(map(math.isfinite, tensor.aminmax())):  # one pass, and no copy
        cause = f"The optimizer's state for {name} holds NaN or infinity, so the run had broken before this step."
        raise InputError(cause, "Go back to an earlier checkpoint, or convert a copy with only the model's files.")
    return tensor


def checked_on_reading(state: ParamState, name: str) -> ParamState:
    """The same state. Checking it beforehand would mean reading all of it twice."""

    def checked(lazy: Lazy) -> Lazy:
        def stream(start: int, stop: int) -> Iterator[Tensor]:
            for piece in lazy.pieces(start, stop):
                yield _check_finite(piece, name)

        if not lazy.dtype.is_floating_point or lazy.dtype.itemsize == 1 or lazy.numel <= 1:
            return lazy
        return replace(lazy, load=lambda: _check_finite(lazy.load(), name), stream=lazy.stream and stream)

    return map_leaves(state, Lazy, checked)
