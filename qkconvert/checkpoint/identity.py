"""Tell models apart by their content, in whatever files they are saved."""

import hashlib

from torch import Tensor

from ..errors import InputError
from ..families.architecture import Architecture
from ..lazy import Tensors
from ..results.record import Source


def describe(name: str, revision: str | None, architecture: Architecture, tensors: Tensors) -> Source:
    """The source for the record, with a digest of its q and k weights. Raises if those aren't finite."""
    digest = hashlib.sha256()
    for layer in range(architecture.depth):
        for key in architecture.qk_tensor_names(layer):
            if key not in tensors:
                continue
            tensor = tensors[key].load()
            if not tensor.isfinite().all():
                raise InputError(f"{key} holds NaN or infinity.", "Use a checkpoint from before it diverged.")
            digest.update(_bytes(tensor[::8].to(tensors[key].dtype)))  # a merge, as it would be saved
    return Source(
        name=name,
        revision=revision,
        model_type=architecture.config.model_type,
        class_name=architecture.class_name,
        digest=digest.hexdigest()[:16],
    )


def fingerprint(tensors: Tensors) -> str:
    """A digest of a sample of every tensor, which outlives copying the files."""
    digest = hashlib.sha256()
    for name, entry in sorted(tensors.items()):
        digest.update(_bytes(next(entry.rows())[::64] if len(entry.shape) > 1 else tensors[name].load()))
    return digest.hexdigest()[:16]


def _bytes(tensor: Tensor) -> bytes:
    return tensor.float().cpu().numpy().tobytes()
