"""Moments quantized in blocks (arXiv 2110.02861), as bitsandbytes and torchao save them. Neither is imported.

Each element is a code, which looks up a level between -1 and 1 in a saved table. Each block has a scale of its own.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...checkpoint.lazy import Lazy
from ...checkpoint.records import Record
from ...checkpoint.training_state import ParamState
from .packing import Packing

_SMALLEST = 4096  # both libraries leave the state of smaller parameters unquantized


class Blocks(NamedTuple):
    """A quantized tensor."""

    codes: Lazy  # one for each element
    scales: Lazy
    levels: Lazy | None  # rising; None where the codes are in fp8
    size: int  # of a block

    def dequantized(self) -> Lazy:
        def load() -> Tensor:
            codes = self.codes.load()
            values = self.levels.load()[codes.int()] if self.levels else codes.float()
            return values * self._spread(self.scales.load(), codes.shape)

        return Lazy(self.codes.shape, torch.float32, load)

    def holding(self, values: Lazy) -> "Blocks":
        """Other values, quantized in the same way."""
        scales = Lazy((math.ceil(values.numel / self.size),), self.scales.dtype, lambda: self._scales(values.load()))
        codes = Lazy(values.shape, self.codes.dtype, lambda: self._codes(values.load()))
        return self._replace(codes=codes, scales=scales)

    def _scales(self, values: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % self.size))
        largest_code = 1 if self.levels else torch.finfo(self.codes.dtype).max
        return padded.view(-1, self.size).abs().amax(1).float() / largest_code

    def _codes(self, values: Tensor) -> Tensor:
        scaled = values / self._spread(self._scales(values), values.shape).clamp_min(1e-38)
        if self.levels is None:
            return scaled.to(self.codes.dtype)
        levels = self.levels.load().to(values.device)
        codes = torch.bucketize(scaled, (levels[1:] + levels[:-1]) / 2, out_int32=True)
        if levels[0] == 0:  # a second moment that rounds to zero would make its next step huge
            codes = torch.where(values > 0, codes.clamp_min(1), codes)
        return codes.to(self.codes.dtype)

    def _spread(self, scales: Tensor, shape: torch.Size) -> Tensor:
        return scales.repeat_interleave(self.size)[: shape.numel()].view(shape)


def _stays_quantized(values: Lazy, like: Blocks) -> bool:
    return values.numel >= min(_SMALLEST, like.codes.numel)


class Bitsandbytes(Packing):
    """Its optimizers all keep `state1` and perhaps `state2`, in 8 or 32 bits."""

    _NESTED = "__bnb_optimizer_quant_state__"  # newer versions put the tensors under this when they save
    _BLOCK = 256

    def unpack(self, saved: ParamState) -> ParamState | None:
        entries = self._flat(saved)
        if not isinstance(entries.get("state1"), Lazy):
            return None
        for key, blocks in self._blocks(entries).items():
            if blocks.scales.numel != math.ceil(blocks.codes.numel / blocks.size):
                return None
            entries[key] = blocks.dequantized()
        for key in ("absmax1", "absmax2", "absmax_slow", "qmap1", "qmap2"):
            entries.pop(key, None)
        return entries

    def pack(self, entries: ParamState, like: ParamState) -> ParamState:
        packed = dict(entries)
        for key, old in self._blocks(self._flat(like)).items():
            if _stays_quantized(entries[key], old):
                new = old.holding(entries[key])
                scales, levels = _BNB_KEYS[key]
                packed |= {key: new.codes, scales: new.scales, levels: new.levels}
        for fast, slow in _ADEMAMIX_HALVES.items():
            if slow in packed:
                packed[fast] = _stacked(packed[fast], packed.pop(slow))
        if self._NESTED not in like:
            return packed
        nested = {key: packed.pop(key) for key in like[self._NESTED] if key in packed}
        return packed | {self._NESTED: nested}

    def _flat(self, saved: ParamState) -> ParamState:
        """With nothing nested, and with AdEMAMix's two first moments apart."""
        entries = dict(saved)
        entries |= entries.pop(self._NESTED, {})
        first, second = entries.get("state1"), entries.get("state2")
        if isinstance(first, Lazy) and isinstance(second, Lazy) and tuple(first.shape) == (2, *second.shape):
            for fast, slow in _ADEMAMIX_HALVES.items():
                if fast in entries:
                    entries[fast], entries[slow] = _half(entries[fast], 0), _half(entries[fast], 1)
        return entries

    def _blocks(self, entries: ParamState) -> dict[str, Blocks]:
        found = {}
        for key, (scales, levels) in _BNB_KEYS.items():
            if {key, scales, levels} <= entries.keys():
                is_older = entries[scales].numel < entries[key].numel / self._BLOCK  # before 0.44, blocks were larger
                found[key] = Blocks(entries[key], entries[scales], entries[levels], 2048 if is_older else self._BLOCK)
        return found


_BNB_KEYS = {"state1": ("absmax1", "qmap1"), "slow": ("absmax_slow", "qmap1"), "state2": ("absmax2", "qmap2")}
_ADEMAMIX_HALVES = {"state1": "slow", "absmax1": "absmax_slow"}


def _half(pair: Lazy, index: int) -> Lazy:
    return Lazy(pair.shape[1:], pair.dtype, lambda: pair.load()[index])


def _stacked(first: Lazy, second: Lazy) -> Lazy:
    return Lazy((2, *first.shape), first.dtype, lambda: torch.stack([first.load(), second.load()]))


class Torchao(Packing):
    """Its Adam has torch's keys, under which a large moment is a tensor subclass: 8 bits, 4 bits or fp8."""

    def unpack(self, saved: ParamState) -> ParamState | None:
        return saved | {key: _Subclass(value).blocks.dequantized() for key, value in saved.items() if _is_ao(value)}

    def pack(self, entries: ParamState, like: ParamState) -> ParamState:
        return entries | {key: _Subclass(value).holding(entries[key]) for key, value in like.items() if _is_ao(value)}


def _is_ao(value: object) -> bool:
    return isinstance(value, Record) and value.kind.startswith("torchao.") and {"codes", "scale"} <= value.fields.keys()


class _Subclass:
    """The record of one of torchao's tensors."""

    def __init__(self, record: Record) -> None:
        self._record, fields = record, record.fields
        self._class, self._dtype, shape, _stride, *self._rest = record.args[2]
        codes = fields["codes"]
        self._has_nibbles = "_shape" in fields
        if self._has_nibbles:
            codes = Lazy(shape, codes.dtype, partial(_from_nibbles, codes, shape))
        self.blocks = Blocks(codes, fields["scale"], fields.get("qmap"), codes.numel // fields["scale"].numel)

    def holding(self, values: Lazy) -> Record | Lazy:
        if values.numel % self.blocks.size or not _stays_quantized(values, self.blocks):
            return values.to(self._dtype)
        new, shape = self.blocks.holding(values), tuple(values.shape)
        record = self._record.with_fields(codes=new.codes, scale=new.scales)
        if self._has_nibbles:
            codes = Lazy((values.numel // 2,), new.codes.dtype, partial(_to_nibbles, new.codes))
            record = record.with_fields(codes=codes, _shape=torch.Size(shape))
        rebuild, kind, _, attributes = record.args
        stride = torch.empty(shape, device="meta").stride()
        return replace(record, args=(rebuild, kind, (self._class, self._dtype, shape, stride, *self._rest), attributes))


def _from_nibbles(pairs: Lazy, shape: tuple[int, ...]) -> Tensor:
    loaded = pairs.load()
    return torch.stack([loaded // 16, loaded % 16], -1).view(shape)


def _to_nibbles(codes: Lazy) -> Tensor:
    high, low = codes.load().reshape(-1, 2).unbind(1)
    return high * 16 + low
