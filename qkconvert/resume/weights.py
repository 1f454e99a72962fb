"""The weights once more, as a `state_dict()`. FSDP, accelerate and DeepSpeed insist on its every key."""

from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from ..checkpoint.folder import Checkpoint
from ..checkpoint.lazy import Lazy
from ..checkpoint.location import locate
from ..checkpoint.weights import Weights
from ..compat import open_safetensors
from ..engine.model import Model
from ..families.architecture import Architecture
from ..families.names import wrapper_prefix
from ..files import write_json
from .storage import write_pickle

_SINGLE, _SINGLE_AS_SHARD, _PICKLED = "model.safetensors", "model-00001-of-00001.safetensors", "pytorch_model.bin"
_ROUNDING = 2**-7  # of bf16


def read_state_dict(folder: Path, source: Checkpoint, target: Architecture) -> dict[str, Lazy]:
    """The state_dict of the model whose weights `folder` holds. A tied weight is one object under two names."""
    tensors = Weights(locate(folder), target.name_of)
    model = cache(partial(Model, target, tensors, torch.device("cpu")))  # few state_dicts need it

    def derived(name: str, shape: torch.Size) -> Tensor:
        return model().read(name, shape)

    state, by_tensor = {}, dict[int, Lazy]()
    for name, hollow in target.skeleton.state_dict(keep_vars=True).items():
        if name in tensors:
            own = Lazy(hollow.shape, tensors.entries[name].dtype, partial(tensors.read, name))
        else:  # experts to fuse, a bias of zeros or a tied head
            own = Lazy(hollow.shape, source.dtype, partial(derived, name, hollow.shape))
        first = by_tensor.setdefault(id(hollow), own)
        state[name] = own if name in tensors else first
    for name, entry in tensors.entries.items():
        if not target.owns(name):
            state[name] = Lazy(torch.Size(entry.shape), entry.dtype, partial(tensors.read, name))
    prefix = wrapper_prefix(entry.key for entry in source.weights.entries.values())
    return {prefix + name: lazy for name, lazy in state.items()}


def holds_model(saved: dict[str, Lazy], source: Checkpoint) -> bool | None:
    """Whether a saved state_dict has the source's weights, but for rounding. None if it is not of this architecture."""
    by_name = {source.architecture.name_of(key): tensor for key, tensor in saved.items()}
    for name in source.architecture.qk_tensor_names(0):
        if name in by_name and name in source.weights and by_name[name].shape == source.weights.entries[name].shape:
            one, other = by_name[name].load(), source.weights.read(name)
            tolerance = 0 if one.dtype == other.dtype else _ROUNDING
            return torch.allclose(one.float(), other.float(), rtol=tolerance, atol=1e-7, equal_nan=True)
    return None


def in_place_of(saved: dict[str, Lazy], state: dict[str, Lazy], source: Architecture) -> dict[str, Lazy]:
    """The converted model's `state`, with the wrappers' prefixes, the dtypes and the precision of the `saved` one."""
    keys = {source.name_of(key): key for key in saved}
    siblings = {_owner(name): key for name, key in keys.items()}
    prefix, state_prefix = wrapper_prefix(saved), wrapper_prefix(state)
    replacement = {}
    for wrapped_name, tensor in state.items():
        name = wrapped_name.removeprefix(state_prefix)
        if name in keys:
            replacement[keys[name]] = _as_precise_as(saved[keys[name]], tensor)
        elif sibling := siblings.get(_owner(name)):
            replacement[_owner(sibling) + name.removeprefix(_owner(name))] = tensor.to(saved[sibling].dtype)
        else:
            replacement[prefix + name] = tensor
    beside_the_model = {key: saved[key] for name, key in keys.items() if not source.owns(name)}
    return beside_the_model | replacement


def _owner(name: str) -> str:
    """The module around a parameter's own: "layers.0.self_attn" for "layers.0.self_attn.q_norm.weight"."""
    return name.rsplit(".", 2)[0]


def _as_precise_as(old: Lazy, new: Lazy) -> Lazy:
    """A run may keep fp32 weights beside a bf16 export. Where the export didn't change, the fp32 ones stay."""
    if old.dtype == new.dtype or old.shape != new.shape:
        return new.to(old.dtype)

    def load() -> Tensor:
        before, after = old.load(), new.load().to(new.dtype)
        return before if torch.equal(before.to(new.dtype), after) else after.to(old.dtype)

    return Lazy(old.shape, old.dtype, load)


def write_for_accelerate(folder: Path, state: dict[str, Lazy]) -> None:
    """It loads model.safetensors, or else the pickle. Servers load every .safetensors file, or else an index's."""
    single = folder / _SINGLE
    keys = []
    if single.exists():
        with open_safetensors(single) as file:
            keys = list(file.keys())
    is_whole = state.keys() >= set(keys) and {state[key] for key in keys} == set(state.values())
    if is_whole and len(list(folder.glob("*.safetensors"))) == 1:
        return
    write_pickle(state, folder / _PICKLED)
    if single.exists():
        size = single.rename(folder / _SINGLE_AS_SHARD).stat().st_size
        index = {"metadata": {"total_size": size}, "weight_map": dict.fromkeys(keys, _SINGLE_AS_SHARD)}
        write_json(folder / f"{_SINGLE}.index.json", index)
