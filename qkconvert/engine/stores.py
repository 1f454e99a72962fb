"""Where hidden states rest between layers: on the device, in memory or on disk, as room allows."""

from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from ..devices import free_memory

_BESIDE_A_LAYER = 2**28  # bytes. On a CPU the states share memory with the layer, and a cached file is nearly as quick
_SHARE_OF_FREE = 0.25


class Store(Protocol):
    """A matrix of [tokens, hidden] in fp32."""

    def read(self, tokens: slice) -> Tensor: ...
    def write(self, tokens: slice, states: Tensor) -> None: ...


class InMemory:
    def __init__(self, tokens: int, width: int, device: torch.device) -> None:
        self._states = torch.empty(tokens, width, device=device)

    def read(self, tokens: slice) -> Tensor:
        return self._states[tokens]

    def write(self, tokens: slice, states: Tensor) -> None:
        self._states[tokens].copy_(states)


class OnDisk:
    def __init__(self, path: Path, width: int) -> None:
        self.path, self._width = path, width
        path.touch()

    def read(self, tokens: slice) -> Tensor:
        states = torch.empty(tokens.stop - tokens.start, self._width)
        with self.path.open("rb") as file:
            file.seek(tokens.start * states[0].nbytes)
            if file.readinto(states.numpy().data) != states.nbytes:
                raise OSError(f"{file.name} was cut short; delete the folder that holds it")
        return states

    def write(self, tokens: slice, states: Tensor) -> None:
        with self.path.open("r+b") as file:
            file.seek(tokens.start * self._width * 4)
            file.write(states.float().cpu().contiguous().numpy().data)


def resident_bytes(nbytes: int, device: torch.device) -> int:
    """How much of the computing device's memory a store of this size takes."""
    budget = _BESIDE_A_LAYER if device.type == "cpu" else _SHARE_OF_FREE * free_memory(device)
    return nbytes if nbytes <= budget else 0


def make_store(tokens: int, width: int, device: torch.device, path: Path) -> Store:
    host, nbytes = torch.device("cpu"), 4 * tokens * width
    if resident_bytes(nbytes, device):
        return InMemory(tokens, width, device)
    if device != host and nbytes <= _SHARE_OF_FREE * free_memory(host):
        return InMemory(tokens, width, host)
    return OnDisk(path, width)
