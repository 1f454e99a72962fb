"""Check a checkpoint's tensors against its config, from the files' headers alone."""

import re
from collections.abc import Container, Mapping

from ..errors import InputError
from ..families.architecture import Architecture, expert_parts
from ..families.refusals import UNQUANTISED
from ..files import RESTORE
from .weights import FLOATS, Entry

_MISMATCH = "Use the config.json that was saved with these weights."
_QUANTISERS = re.compile(r"\.(qweight|qzeros|weight_scale(_inv)?|absmax|SCB)$")


def expected_shapes(architecture: Architecture, stored: Container[str] = ()) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, tensor in architecture.skeleton.state_dict().items():
        experts = [] if name in stored or tensor.ndim != 3 else expert_parts(name, len(tensor))
        for parts in experts:
            shapes |= dict.fromkeys(parts, (tensor.shape[1] // len(parts), tensor.shape[2]))
        if not experts:
            shapes[name] = tuple(tensor.shape)
    return shapes


def check_tensors(name: str, architecture: Architecture, stored: Mapping[str, Entry]) -> None:
    expected = expected_shapes(architecture, stored)
    for key, entry in stored.items():
        if _QUANTISERS.search(key) or (key in expected and entry.dtype not in FLOATS.values()):
            raise InputError(f"{name} is quantised ({entry.key}).", UNQUANTISED)
        if key not in expected and re.search(r"\.(q|k)_(layer)?norm\.", key):
            raise InputError(f"{name} already has QK-norm ({entry.key}).", "Train it as it is.")
    for key, shape in expected.items():
        if key in stored and stored[key].shape != shape:
            cause = f"{key} of {name} has shape {list(stored[key].shape)}, but the config gives {list(shape)}."
            raise InputError(cause, _MISMATCH)
        if key not in stored:
            _check_absent(name, architecture, key)
    for key in sorted(stored.keys() - expected.keys()):
        if architecture.owns(key):
            cause = f"{name} holds {stored[key].key}, for which its config has no place."
            raise InputError(cause, f"{_MISMATCH} If the tensor is unused, load the model and save it again.")


def _check_absent(name: str, architecture: Architecture, key: str) -> None:
    if key == architecture.head and not architecture.config.tie_word_embeddings:
        cause = f"{name} has no {key}, and its embeddings are not tied."
        raise InputError(cause, "If it is an embedder or a classifier, name its class in config.json's architectures.")
    if key != architecture.head and not (architecture.is_target and key.endswith("o_proj.bias")):
        raise InputError(f"{name} lacks the tensor {key}.", f"{_MISMATCH} Or else: {RESTORE.lower()}")
