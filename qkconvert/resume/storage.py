"""Write nested dicts whose tensors are `Lazy`, in torch's two formats, holding one tensor at a time."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from ..checkpoint.lazy import Lazy, file_offset, map_leaves, outline


def write_pickle(tree: Any, path: Path) -> None:
    """As torch.save does. The file is first laid out with gaps, which are then filled."""
    with FakeTensorMode():
        hollow = map_leaves(tree, Lazy, lambda lazy: torch.empty(lazy.shape, dtype=lazy.dtype))
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(hollow, path)
    gaps = _leaves(outline(path), torch.Tensor)
    with path.open("rb+") as file:
        for lazy, gap in zip(_leaves(tree, Lazy), gaps, strict=True):
            file.seek(file_offset(gap))
            file.write(_loaded(lazy).flatten().view(torch.uint8).numpy().data)


def write_sharded(tree: dict[str, Any], folder: Path) -> None:
    """As torch.distributed.checkpoint.save does. Any number of processes can load the result."""
    import torch.distributed.checkpoint as dcp  # slow to import, and seldom needed

    lazies: dict[int, Lazy] = {}

    def stand_in(lazy: Lazy) -> torch.Tensor:
        hollow = torch.empty(lazy.shape, dtype=lazy.dtype, device="meta")
        lazies[id(hollow)] = lazy
        return hollow

    class LoadingPlanner(dcp.DefaultSavePlanner):
        def transform_object(self, write_item: Any, value: Any) -> Any:
            return _loaded(lazies[id(value)]) if id(value) in lazies else super().transform_object(write_item, value)

    # The writer holds all the tensors of a file until that is closed, so each gets its own.
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=False, sync_files=False, per_thread_copy_ahead=0)
    try:
        with warnings.catch_warnings(action="ignore"):  # that there is one process, and that a retry overwrites
            dcp.save(map_leaves(tree, Lazy, stand_in), storage_writer=writer, planner=LoadingPlanner(), no_dist=True)
    except dcp.CheckpointException as error:  # not an Exception, so a full disk would go unexplained
        raise error.failures[0][0] from None


def _leaves(tree: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    map_leaves(tree, kind, found.append)
    return found


def _loaded(lazy: Lazy) -> torch.Tensor:
    tensor = lazy.load().detach().to("cpu", lazy.dtype).contiguous()
    if tensor.shape != lazy.shape:
        raise ValueError(f"A tensor of shape {list(tensor.shape)} was given for one of {list(lazy.shape)}.")
    return tensor
