"""bitsandbytes' 8-bit state under ZeRO, whose blocks run along each partition with no regard for its parameters.

So a partition is read as the 32-bit state that bitsandbytes also has, and quantized again once it is cut. A block whose
values stay in place is kept bit for bit. One that shifts is rounded once more, as it is in every step of training.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...lazy import Lazy
from ..format import ParamState
from ..quantized import BLOCK, NESTED, OLDER_BLOCK, SCALES_AND_LEVELS, Blocks

_CHUNK = 2**18  # elements that are worked on at once


def dequantized(state: ParamState) -> ParamState:
    """A partition's state in 32 bits. Another optimizer's comes back as it is."""
    if NESTED in state:
        return state | {NESTED: dequantized(state[NESTED])}
    plain = dict(state)
    for key, blocks in _blocks_in(state).items():
        plain[key] = Lazy.streamed(blocks.codes.shape, torch.float32, partial(_values, blocks))
        for other in SCALES_AND_LEVELS[key]:
            del plain[other]
    return plain


def quantized(plain: ParamState, old: ParamState) -> ParamState:
    """A partition's state, quantized if the `old` one in its place was."""
    if NESTED in old:
        return plain | {NESTED: quantized(plain[NESTED], old[NESTED])}
    state = dict(plain)
    for key, blocks in _blocks_in(old).items():
        values = plain[key]
        spans = [(start, min(start + _CHUNK, values.numel)) for start in range(0, values.numel, _CHUNK)]
        chunks = [_quantized_chunk(values, blocks, *span) for span in spans]
        scales, levels = SCALES_AND_LEVELS[key]
        state[key] = Lazy.concat([chunk.codes for chunk in chunks])
        state[scales] = Lazy.concat([chunk.scales for chunk in chunks])
        state[levels] = blocks.levels
    return state


def _blocks_in(state: ParamState) -> dict[str, Blocks]:
    found = {}
    for key, (scales, levels) in SCALES_AND_LEVELS.items():
        if scales in state and len(state[key].shape) == 1:
            for size in (OLDER_BLOCK, BLOCK):
                if state[scales].numel == math.ceil(state[key].numel / size):
                    found[key] = Blocks(state[key], state[scales], state[levels], size)
    return found


def _part(blocks: Blocks, start: int, stop: int) -> Blocks:
    """`start` is the first element of a block."""
    scales = blocks.scales.flat(start // blocks.size, math.ceil(stop / blocks.size))
    return blocks._replace(codes=blocks.codes.flat(start, stop), scales=scales)


def _values(blocks: Blocks, start: int, stop: int) -> Iterator[Tensor]:
    for first in range(start - start % blocks.size, stop, _CHUNK):
        values = _part(blocks, first, min(first + _CHUNK, stop)).dequantized().load()
        yield values[max(start - first, 0) :]


def _quantized_chunk(values: Lazy, old: Blocks, start: int, stop: int) -> Blocks:
    """Elements `start` to `stop` of `values`. Quantizing a block twice would not give the same codes."""
    fresh = old.holding(values.flat(start, stop))
    if stop > old.codes.numel:
        return fresh
    before = _part(old, start, stop)

    def merged(kept: Lazy, new: Lazy, per_block: int) -> Tensor:
        differs = values.flat(start, stop).load() != before.dequantized().load()
        if not differs.any():
            return kept.load()
        by_block = torch.nn.functional.pad(differs, (0, -len(differs) % old.size)).view(-1, old.size).any(1)
        return torch.where(by_block.repeat_interleave(per_block)[: new.numel], new.load(), kept.load())

    codes = replace(fresh.codes, load=partial(merged, before.codes, fresh.codes, old.size))
    scales = replace(fresh.scales, load=partial(merged, before.scales, fresh.scales, 1))
    return fresh._replace(codes=codes, scales=scales)
