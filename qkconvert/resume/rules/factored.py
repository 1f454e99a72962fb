"""Adafactor, which keeps only the row means and column means of a matrix's second moment (arXiv 1804.04235)."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...formats.format import ParamState
from ...lazy import Lazy
from .packing import Packing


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
