"""DeepSpeed's files as a source of weights. Its fp32 masters are the best copy of the model, and often the only one."""

from collections.abc import Iterator

from torch import Tensor

from ...errors import InputError
from ...families.architecture import fused_name
from ..duplicates import differ
from ..lazy import Lazy
from ..tensors import BLOCK_ROWS
from ..weights import Entry, Weights
from .files import FROM_EVERY_NODE, has_zero_files
from .reader import ZeroCheckpoint


class ZeroWeights(Weights):
    """Masters are read unrounded, and saved in the dtype that the run trains in, so that they load as before."""

    def __init__(self, zero: ZeroCheckpoint, gathered: Weights, keeps_masters: bool) -> None:
        """`gathered` supplies what DeepSpeed left out, as it does under exclude_frozen_parameters."""
        self.location, self.name_of, self.entry_file = gathered.location, gathered.name_of, None
        self.files = [*zero.files.model, *zero.files.optimizer, *gathered.files]
        self._gathered = gathered
        self._own: dict[str, Lazy] = {}
        self.entries = {}
        for key, tensor in zero.weights().items():
            name, dtype = self.name_of(key), zero.module.get(key, tensor).dtype
            self._own[name] = tensor if keeps_masters else tensor.to(dtype)
            self.entries[name] = Entry(tuple(tensor.shape), dtype, zero.files.model[0], key)
        for name, entry in gathered.entries.items():
            if name not in self._own and fused_name(name) not in self._own:
                self.entries[name] = entry
        self.unrounded = {name for name, tensor in self._own.items() if tensor.dtype != self.entries[name].dtype}

    def read(self, name: str) -> Tensor:
        return self._own[name].load() if name in self._own else self._gathered.read(name)

    def row_blocks(self, name: str) -> Iterator[Tensor]:
        if name not in self._own:
            yield from self._gathered.row_blocks(name)
            return
        tensor = self._own[name]
        rows, *others = tensor.shape
        width = tensor.numel // rows
        for start in range(0, rows, BLOCK_ROWS):
            block = tensor.flat(start * width, min(start + BLOCK_ROWS, rows) * width)
            yield block.load().view(-1, *others)


def with_masters(gathered: Weights, prefers_masters: bool) -> Weights:
    """The weights of a folder, which are DeepSpeed's if it has any. `gathered` are the ordinary files, if any."""
    location = gathered.location
    is_whole = bool(gathered.entries) and all(entry.nbytes for entry in gathered.entries.values())
    if location.repo or not has_zero_files(location) or (is_whole and not prefers_masters):
        return gathered
    try:
        zero = ZeroCheckpoint(location)
    except InputError:
        if is_whole:  # enough to inspect or verify, while a conversion meets the error again in the training state
            return gathered
        raise
    if zero.is_stage_3 and not zero.shards and not is_whole:
        cause = f"{location.name} lacks DeepSpeed's optim_states files, which hold the weights in stage 3."
        raise InputError(cause, FROM_EVERY_NODE)
    weights = ZeroWeights(zero, gathered, prefers_masters)
    if is_whole and differ(weights, gathered):
        cause = f"{location.name} holds both {gathered.files[0]} and {zero.files.model[0]}, whose weights differ."
        raise InputError(cause, "They are from different steps. Move the one that you don't want out of the folder.")
    return weights
