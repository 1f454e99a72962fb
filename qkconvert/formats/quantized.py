"""Moments quantized in blocks (arXiv 2110.02861), as bitsandbytes and torchao save them. Neither is imported.

Each element is a code, which looks up a level between -1 and 1 in a saved table. Each block has a scale of its own.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..lazy import Lazy

# bitsandbytes' layout.
NESTED = "__bnb_optimizer_quant_state__"  # newer versions put the tensors under this when they save
SCALES_AND_LEVELS = {"state1": ("absmax1", "qmap1"), "state2": ("absmax2", "qmap2")}
BLOCK, OLDER_BLOCK = 256, 2048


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
