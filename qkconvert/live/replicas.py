"""The processes that train one model under DDP, which must all be converted alike or not at all."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..errors import InputError, first_line

Value = TypeVar("Value")

_PATIENCE = timedelta(hours=12)  # the others wait while one converts, and the run's own group times out in minutes
_FIRST_CONTACT = timedelta(minutes=1)


class Processes:
    """Every process must make the same calls, in the same order. Without a group, there is just this one."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.are_several = group is not None
        self.is_first = group is None or dist.get_rank() == 0

    def from_first(self, value: Value) -> Value:
        """Return the first process's value."""
        box = [value]
        if self.are_several:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all to finish the block. If it raises in one process, it raises in all."""
        try:
            yield
        except Exception as error:
            self._failures(first_line(error))
            raise
        if failures := self._failures(None):
            raise InputError(f"Another process failed: {failures[0]}.")

    def _failures(self, own: str | None) -> list[str]:
        if not self.are_several:
            return []
        found: list[str | None] = [None] * dist.get_world_size()
        dist.all_gather_object(found, own, group=self._group)
        return [failure for failure in found if failure]


@contextmanager
def all_processes() -> Iterator[Processes]:
    """They talk over the CPU, so waiting takes no memory on the device. If one can't, this raises in all."""
    if not is_distributed():
        yield Processes()
        return
    _prove_all_can_talk()
    group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    try:
        yield Processes(group)
    finally:
        if is_distributed():  # or the script has ended every group
            dist.destroy_process_group(group)


def _prove_all_can_talk() -> None:
    """With little patience, since a group's timeout is also how long its making waits for one that has failed."""
    dist.barrier()  # one may still be loading
    fault = None
    try:
        group = dist.new_group(backend="gloo", timeout=_FIRST_CONTACT)
        dist.barrier(group)
        dist.destroy_process_group(group)
    except Exception as error:  # Gloo and its store raise several kinds
        fault = first_line(error)
    faults: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(faults, fault)  # over the run's own group
    if fault := next(filter(None, faults), None):
        cause = f"The processes can't reach each other over Gloo: {fault}."
        raise InputError(cause, "Set GLOO_SOCKET_IFNAME on every node to the network that joins them.")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def ddp_wrappers(model: nn.Module) -> list[DistributedDataParallel]:
    """The DDP wrappers around a model. DDP leaves no mark on what it wraps, so only the garbage collector knows."""
    if not is_distributed():
        return []
    gc.collect()
    candidates = [each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)]
    wrappers = [each for each in candidates if model in each.modules()]
    if any(wrapper.process_group is not dist.group.WORLD for wrapper in wrappers):
        raise InputError("DDP wraps the model on a process group of its own.", "Convert it before wrapping it.")
    return wrappers
