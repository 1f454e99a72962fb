"""Write safetensors files a block of rows at a time. The library's own writer needs a whole shard in memory."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from ..checkpoint.tensors import Tensors
from ..checkpoint.weights import DTYPES
from ..files import flush, write_json
from .manifest import file_digest

SHARD_BYTES = 5 * 10**9
_WHOLE_BYTES = 2**27  # a larger matrix is copied in blocks
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def write_shards(folder: Path, tensors: Tensors, keys: Mapping[str, str]) -> None:
    """Write the weights and any index. `keys` has each tensor's saved name, in the order that fills the shards."""
    for earlier in folder.glob("model*.safetensors*"):  # an abandoned pass may have had another number of shards
        earlier.unlink()
    shards: list[dict[str, str]] = [{}]
    filled = 0
    for name, key in keys.items():
        if shards[-1] and filled + tensors.entries[name].nbytes > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][name] = key
        filled += tensors.entries[name].nbytes
    if len(shards) == 1:
        _write(folder / "model.safetensors", tensors, shards[0])
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write(folder / file, tensors, shard)
        weight_map |= dict.fromkeys(shard.values(), file)
    index = {"metadata": {"total_size": tensors.nbytes}, "weight_map": dict(sorted(weight_map.items()))}
    write_json(folder / "model.safetensors.index.json", index)


def _write(path: Path, tensors: Tensors, keys: Mapping[str, str]) -> None:
    entries = tensors.entries
    names = sorted(keys, key=lambda name: -entries[name].dtype.itemsize)  # which keeps every tensor aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        start, end = end, end + entries[name].nbytes
        dtype, shape = _CODES[entries[name].dtype], entries[name].shape
        header[keys[name]] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            blocks = tensors.row_blocks(name) if entries[name].nbytes > _WHOLE_BYTES else [tensors.read(name)]
            for block in blocks:
                file.write(block.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        if file.tell() != 8 + len(text) + end:
            raise RuntimeError(f"The tensors of {path} are not of the sizes that its header gives.")
    # Publishing needs both. Now the file is still cached, and later layers are keeping the device busy.
    file_digest(path)
    flush(path)
