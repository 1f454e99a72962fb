"""The weights once more, where FSDP and accelerate look for them. Both insist on every key of `state_dict()`."""

from collections.abc import Container
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open

from ..checkpoint.folder import Checkpoint
from ..checkpoint.lazy import Lazy
from ..checkpoint.location import locate
from ..checkpoint.sharded import FSDP_FULL, FSDP_SHARDED
from ..checkpoint.tensors import Tensors
from ..checkpoint.weights import Weights
from ..engine.model import Model
from ..families.architecture import Architecture
from ..files import write_json
from ..results.resumption import SavedBy
from .param_mapping import wrapper_prefix
from .storage import write_pickle, write_sharded

_SINGLE, _SINGLE_AS_SHARD, _PICKLED = "model.safetensors", "model-00001-of-00001.safetensors", "pytorch_model.bin"


def resume_files(entries: Container[str], saved_by: SavedBy) -> list[str]:
    """`entries` are the names in the source's folder."""
    fsdp = [name for name in (FSDP_FULL, FSDP_SHARDED) if name in entries]
    return fsdp or [_PICKLED] * (saved_by == "accelerate")


def write_resume_files(folder: Path, files: list[str], source: Checkpoint, target: Architecture) -> None:
    """From the weights that `folder` holds already."""
    for file in files:
        tensors = Weights(locate(folder), target.name_of)
        state = _state_dict(source, target, tensors)
        if file == FSDP_SHARDED:
            write_sharded({"model": state}, folder / file)
        elif file == FSDP_FULL:
            write_pickle(state, folder / file)
        elif not _holds_all(folder / _SINGLE, state):
            write_pickle(state, folder / file)
            _hide_from_accelerate(folder, tensors)


def read_state_dict(folder: Path, source: Checkpoint, target: Architecture) -> dict[str, Lazy]:
    return _state_dict(source, target, Weights(locate(folder), target.name_of))


def _state_dict(source: Checkpoint, target: Architecture, tensors: Tensors) -> dict[str, Lazy]:
    """A tied weight is one object under two names."""
    model, state, by_tensor = Model(target, tensors, torch.device("cpu")), {}, dict[int, Lazy]()
    for name, hollow in target.skeleton.state_dict(keep_vars=True).items():
        dtype = tensors.entries[name].dtype if name in tensors else source.dtype
        own = Lazy(hollow.shape, dtype, partial(model.read, name, hollow.shape))
        first = by_tensor.setdefault(id(hollow), own)
        state[name] = own if name in tensors else first
    for name, entry in tensors.entries.items():
        if not target.owns(name):
            state[name] = Lazy(torch.Size(entry.shape), entry.dtype, partial(tensors.read, name))
    prefix = wrapper_prefix(entry.key for entry in source.weights.entries.values())
    return {prefix + name: lazy for name, lazy in state.items()}


def _holds_all(path: Path, state: dict[str, Lazy]) -> bool:
    if not path.exists():
        return False
    with safe_open(path, "pt", backend="pread") as file:
        keys = set(file.keys())
    return keys <= state.keys() and {state[key] for key in keys} == set(state.values())


def _hide_from_accelerate(folder: Path, tensors: Tensors) -> None:
    """It takes model.safetensors, and else the pickle. transformers and servers take an index before the pickle."""
    if (folder / _SINGLE).exists():
        with safe_open((folder / _SINGLE).rename(folder / _SINGLE_AS_SHARD), "pt", backend="pread") as file:
            weight_map = dict.fromkeys(file.keys(), _SINGLE_AS_SHARD)
        write_json(
            folder / f"{_SINGLE}.index.json", {"metadata": {"total_size": tensors.nbytes}, "weight_map": weight_map}
        )
