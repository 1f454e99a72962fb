"""What torch.save wrote, with its tensors left on disk until they are asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode


@dataclass(frozen=True)
class Lazy:
    shape: torch.Size
    dtype: torch.dtype
    load: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "Lazy":
        return cls(tensor.shape, tensor.dtype, lambda: tensor)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def map_leaves(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts, lists and tuples, with every leaf of this kind changed."""
    if isinstance(tree, dict):
        return {key: map_leaves(value, kind, change) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(value, kind, change) for value in tree)
    return change(tree) if isinstance(tree, kind) else tree


def read_pickle(path: Path) -> Any:
    """Unlike mapped pages, which stay resident, a tensor that is read here is gone once it is dropped."""
    return map_leaves(outline(path), Tensor, lambda fake: Lazy(fake.shape, fake.dtype, partial(_read, path, fake)))


def outline(path: Path) -> Any:
    """The file's content, with tensors that have no data but know where it lies."""
    with FakeTensorMode():
        return torch.load(path, map_location="cpu", weights_only=True)


def file_offset(fake: Any) -> int:
    return fake.untyped_storage()._checkpoint_offset + fake.storage_offset() * fake.dtype.itemsize


def _read(path: Path, fake: Tensor) -> Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(fake.shape, fake.stride(), strict=True))
    flat = torch.empty(span if fake.numel() else 0, dtype=fake.dtype)
    with path.open("rb") as file:
        file.seek(file_offset(fake))
        if file.readinto(flat.view(torch.uint8).numpy().data) != flat.nbytes:
            raise OSError(f"{path} ends early")
    return flat.as_strided(fake.shape, fake.stride())
