"""Tell models apart by their content, in whatever files they are saved."""

import hashlib

from torch import Tensor

from ..errors import InputError
from ..families.architecture import Architecture
from ..results.record import Source
from .tensors import Tensors

_PROJECTIONS = [f"{module}.{part}" for module in ("q_proj", "k_proj", "qkv_proj") for part in ("weight", "bias")]


def describe(name: str, revision: str | None, architecture: Architecture, tensors: Tensors) -> Source:
    """For the record: a digest of the q and k weights, which are proved finite on the way."""
    digest = hashlib.sha256()
    for layer in range(architecture.depth):
        for part in _PROJECTIONS:
            if (key := architecture.attention_path(layer) + part) in tensors:
                tensor = tensors.read(key)
                if not tensor.isfinite().all():
                    raise InputError(f"{key} holds NaN or infinity.", "Use a checkpoint from before it diverged.")
                digest.update(_bytes(tensor[::8].to(tensors.entries[key].dtype)))  # a merge, as it would be saved
    model_type = architecture.config.model_type
    return Source(name=name, revision=revision, model_type=model_type, digest=digest.hexdigest()[:16])


def fingerprint(tensors: Tensors) -> str:
    """A digest of a sample of every tensor, which outlives copying the files."""
    digest = hashlib.sha256()
    for name, entry in sorted(tensors.entries.items()):
        digest.update(_bytes(next(tensors.row_blocks(name))[::64] if len(entry.shape) > 1 else tensors.read(name)))
    return digest.hexdigest()[:16]


def _bytes(tensor: Tensor) -> bytes:
    return tensor.float().cpu().numpy().tobytes()
