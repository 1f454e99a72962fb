"""How an optimizer stores what a rule needs as plain tensors of the parameter's shape."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...formats.format import ParamState
from ...formats.quantized import BLOCK, NESTED, SCALES_AND_LEVELS, Blocks
from ...lazy import Lazy
from ...records import Record

_SMALLEST = 4096  # both libraries leave the state of smaller parameters unquantized


class Packing:
    """This one stores them as they are. The others quantize or factor them."""

    def unpack(self, saved: ParamState) -> ParamState | None:
        """Return the state with plain tensors, or None if it is not stored in this way."""
        return saved

    def pack(self, entries: ParamState, like: ParamState) -> ParamState:
        """The way back. `like` is a saved state of the same optimizer, perhaps for a parameter of another shape."""
        return entries


@dataclass(frozen=True)
class Factored(Packing):
    whole: str  # the key of a vector's second moment, which is not factored
    rows: str
    columns: str
    keeps_dims: bool
    mark: str  # a key that every such state has

    def unpack(self, saved: ParamState) -> ParamState | None:
        if self.mark not in saved:
            return None
        entries = dict(saved)
        rows, columns = entries.pop(self.rows, None), entries.pop(self.columns, None)
        if not (isinstance(rows, Lazy) and isinstance(columns, Lazy)):
            return saved
        if not self.keeps_dims:
            rows = rows.reshape([*rows.shape, 1])
            columns = columns.reshape([*columns.shape[:-1], 1, columns.shape[-1]])
        shape = (*rows.shape[:-1], columns.shape[-1])
        return entries | {self.whole: Lazy(shape, rows.dtype, partial(_product, rows, columns))}

    def pack(self, entries: ParamState, like: ParamState) -> ParamState:
        packed = dict(entries)
        is_flattened = self.whole in like and len(like[self.whole].shape) > 1  # ZeRO shows the optimizer no matrix
        if len(entries[self.whole].shape) > 1 and not is_flattened:
            whole = packed.pop(self.whole)
            packed[self.rows] = self._means(whole, -1)
            packed[self.columns] = self._means(whole, -2)
        return packed

    def _means(self, whole: Lazy, dim: int) -> Lazy:
        shape = torch.empty(whole.shape, device="meta").mean(dim, self.keeps_dims).shape
        return Lazy(shape, whole.dtype, lambda: whole.load().mean(dim, self.keeps_dims))


def _product(rows: Lazy, columns: Lazy) -> Tensor:
    row_means = rows.load().double()
    shares = row_means / row_means.mean(-2, keepdim=True).clamp_min(1e-300)
    return shares.to(rows.dtype) * columns.load()


def _stays_quantized(values: Lazy, like: Blocks) -> bool:
    return values.numel >= min(_SMALLEST, like.codes.numel)


class Bitsandbytes(Packing):
    """Its optimizers all keep `state1` and perhaps `state2`, in 8 or 32 bits."""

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
        if NESTED not in like:
            return packed
        nested = {key: packed.pop(key) for key in like[NESTED] if key in packed}
        return packed | {NESTED: nested}

    def _flat(self, saved: ParamState) -> ParamState:
        """With nothing nested, and with AdEMAMix's two first moments apart."""
        entries = dict(saved)
        entries |= entries.pop(NESTED, {})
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
                is_older = entries[scales].numel < entries[key].numel / BLOCK  # before 0.44, blocks were larger
                found[key] = Blocks(entries[key], entries[scales], entries[levels], 2048 if is_older else BLOCK)
        return found


_BNB_KEYS = SCALES_AND_LEVELS | {"slow": ("absmax_slow", "qmap1")}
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
