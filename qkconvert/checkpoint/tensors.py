"""Weights by name, whether on disk or in a loaded model."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor, nn

BLOCK_ROWS = 4096


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...
    def read(self, name: str) -> Tensor: ...
    def dtype(self, name: str) -> torch.dtype: ...
    def row_blocks(self, name: str) -> Iterator[Tensor]: ...


class LiveTensors:
    def __init__(self, model: nn.Module) -> None:
        self._tensors = model.state_dict()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str) -> Tensor:
        return self._tensors[name]

    def dtype(self, name: str) -> torch.dtype:
        return self._tensors[name].dtype

    def row_blocks(self, name: str) -> Iterator[Tensor]:
        return iter(self._tensors[name].split(BLOCK_ROWS))
