"""A folder of torch.distributed.checkpoint, as FSDP saves one, read a tensor at a time and by one process.

torch's own loader unpickles the metadata and all plain values without limits, which can run code.
"""

import io
import math
import pickle
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, first_line
from .lazy import Lazy

FSDP_FULL, FSDP_SHARDED = "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"  # the weights, as accelerate names them
METADATA_FILE = ".metadata"
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "TensorStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):  # where it was saved, which is of no use here
            return lambda *parts: None
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is unsafe to load")
        return super().find_class(module, name)


def read_sharded(folder: Path) -> dict[str, Any]:
    """The dict that was saved, with a `Lazy` for each tensor."""
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict  # slow to import, and seldom needed

    try:
        with (folder / METADATA_FILE).open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        pieces: dict[str, dict[Any, Any]] = {key: {} for key in metadata.state_dict_metadata}
        for index, place in metadata.storage_data.items():
            _check_place(folder, place)
            pieces[index.fqn][index.offset] = place
        flat = {key: _value(folder, key, entry, pieces[key]) for key, entry in metadata.state_dict_metadata.items()}
        return unflatten_state_dict(flat, metadata.planner_data)
    except Exception as error:  # unpickling can raise anything
        raise _damaged(folder, error) from error


def read_sharded_weights(folder: Path) -> dict[str, Lazy]:
    weights = read_sharded(folder).get("model")
    if not isinstance(weights, dict) or not all(isinstance(value, Lazy) for value in weights.values()):
        raise InputError(f"{folder} holds no named tensors under 'model'.", "Save the model with save_pretrained.")
    return weights


def _check_place(folder: Path, place: Any) -> None:
    path = folder / place.relative_path
    if path.parent != folder:
        raise ValueError(f"{place.relative_path} is outside the folder")
    if not path.is_file() or path.stat().st_size < place.offset + place.length:
        raise ValueError(f"{path.name} is missing or truncated")


def _value(folder: Path, key: str, entry: Any, pieces: dict[Any, Any]) -> Any:
    if not hasattr(entry, "chunks"):
        return _read_piece(folder, pieces[None])
    if sum(math.prod(chunk.sizes) for chunk in entry.chunks if chunk.offsets in pieces) != math.prod(entry.size):
        raise ValueError(f"the pieces of {key} don't add up to the whole")
    return Lazy(entry.size, entry.properties.dtype, partial(_join, folder, entry, pieces))


def _join(folder: Path, entry: Any, pieces: dict[Any, Any]) -> Tensor:
    whole = torch.empty(entry.size, dtype=entry.properties.dtype)
    try:
        for chunk in entry.chunks:
            if math.prod(chunk.sizes):
                part = tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
                whole[part] = _read_piece(folder, pieces[chunk.offsets]).detach()
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise _damaged(folder, error) from error
    return whole


def _read_piece(folder: Path, place: Any) -> Any:
    with (folder / place.relative_path).open("rb") as file:
        file.seek(place.offset)
        return torch.load(io.BytesIO(file.read(place.length)), map_location="cpu", weights_only=True)


def _damaged(folder: Path, error: Exception) -> InputError:
    remedy = f"Gather the files of every node in that folder, with the hidden {METADATA_FILE}."
    return InputError(f"Can't read the sharded checkpoint {folder}: {first_line(error)}.", remedy)
