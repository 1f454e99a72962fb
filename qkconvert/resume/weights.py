"""The weights once more, as a `state_dict()`. FSDP, accelerate and DeepSpeed insist on its every key."""

from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.inventory import Inventory
from ..checkpoint.weights import stored_weights
from ..engine.model import Model
from ..families.architecture import Architecture
from ..families.names import wrapper_prefix
from ..lazy import Lazy, Tensors
from ..location import locate


def read_state_dict(folder: Path, source: Checkpoint, target: Architecture) -> dict[str, Lazy]:
    """The state_dict of the model whose weights `folder` holds. A tied weight is one object under two names."""
    tensors = stored_weights(Inventory(locate(folder)), target.name_of).tensors
    model = cache(partial(Model, target, tensors, torch.device("cpu")))  # few state_dicts need it

    def derived(name: str, shape: torch.Size) -> Tensor:
        return model().read(name, shape)

    state, by_tensor = {}, dict[int, Lazy]()
    for name, hollow in target.skeleton.state_dict(keep_vars=True).items():
        if name in tensors:
            own = Lazy(hollow.shape, tensors[name].dtype, tensors[name].load)
        else:  # experts to fuse, a bias of zeros or a tied head
            own = Lazy(hollow.shape, source.dtype, partial(derived, name, hollow.shape))
        first = by_tensor.setdefault(id(hollow), own)
        state[name] = own if name in tensors else first
    for name, tensor in tensors.items():
        if not target.owns(name):
            state[name] = Lazy(torch.Size(tensor.shape), tensor.dtype, tensor.load)
    return state


def saved_prefix(source: Checkpoint) -> str:
    return wrapper_prefix({name: tensor.key for name, tensor in source.weights.items()})


def with_saved_prefix(tensors: Tensors, source: Checkpoint) -> dict[str, Lazy]:
    """Under the names that the run's wrappers give them."""
    prefix, owns = saved_prefix(source), source.architecture.owns
    return {prefix + name if owns(name) else source.weights[name].key: tensor for name, tensor in tensors.items()}


def holds_model(saved: Tensors, source: Checkpoint) -> bool | None:
    """Whether a saved state_dict has the source's weights, but for rounding. None if it is not of this architecture."""
    by_name = {source.architecture.name_of(key): tensor for key, tensor in saved.items()}
    for name in source.architecture.qk_tensor_names(0):
        if name in by_name and name in source.weights and by_name[name].shape == source.weights[name].shape:
            return by_name[name].is_copy_of(source.weights[name])
    return None


def in_place_of(saved: Tensors, state: Tensors, source: Architecture) -> dict[str, Lazy]:
    """The converted model's `state`, with the wrappers' prefixes, the dtypes and the precision of the `saved` one."""
    keys = {source.name_of(key): key for key in saved}
    siblings = {_owner(name): key for name, key in keys.items()}
    prefix, replacement = wrapper_prefix(keys), {}
    for name, tensor in state.items():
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
