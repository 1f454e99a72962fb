"""The weights as from_pretrained loads them: safetensors or pickles, in one file or in shards with an index."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .. import lazy
from ..compat import open_safetensors, read_tensor
from ..errors import InputError, first_line
from ..families.refusals import UNQUANTIZED
from ..files import RESTORE, flush, read_json, write_json
from ..lazy import Lazy, Stored, Tensors, total_bytes
from ..location import Location
from .pickles.reader import bytes_of, read_pickle
from .pickles.writer import write_pickle

# In the order in which transformers prefers them.
ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
DTYPES = FLOATS | {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
DTYPES |= {"BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
RECOMPUTED = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")
_SINGLE, _PICKLED = "model.safetensors", "pytorch_model.bin"
_SHARD = re.compile(r"(pytorch_)?model-\d+-of-\d+\.(safetensors|bin)")
SHARD_BYTES = 5 * 10**9
_WHOLE_BYTES = 2**27  # a larger matrix is copied in blocks
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def entry_file(location: Location, named: str | None = None) -> str | None:
    """The file that transformers would start from. A config may have `named` one."""
    return next((file for file in ([named] if named else ENTRY_FILES) if file in location.sizes), None)


def read_weights(location: Location, entry: str) -> list[Stored]:
    """From the files' headers."""
    files, promised = weight_files(location, entry)
    stored = [tensor for file in files for tensor in _list(location, file)]
    if absent := sorted(key for key in promised - {tensor.key for tensor in stored} if not RECOMPUTED.search(key)):
        raise InputError(f"The index of {location.name} lists {absent[0]}, which no shard holds.", RESTORE)
    return stored


def weight_files(location: Location, entry: str) -> tuple[list[str], set[str]]:
    """The files that hold the weights, and the tensors that an index promises."""
    if not entry.endswith(".json"):
        return [entry], set()
    weight_map = read_json(location.fetch(entry)).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(f, str) for f in weight_map.values()):
        raise InputError(f"{entry} of {location.name} has no valid weight_map.", RESTORE)
    files = sorted({PurePosixPath(file).as_posix() for file in weight_map.values()})
    for file in files:
        if file.startswith("/") or ".." in file.replace("\\", "/").split("/"):
            raise InputError(f"{entry} names {file}, which is outside the model's folder.", RESTORE)
        if file not in location.sizes:
            raise InputError(f"The shard {file} is missing from {location.name}.", RESTORE)
    return files, set(weight_map)


def entries_beside(location: Location, entry: str) -> list[str]:
    """The entry files of any other saves of the same kind. A shard that no index lists counts as one."""
    names = ADAPTER_FILES if entry in ADAPTER_FILES else [*ENTRY_FILES, *filter(_SHARD.fullmatch, location.sizes)]
    return [file for file in names if file in location.sizes and file != entry]


def _list(location: Location, file: str) -> list[Stored]:
    if not file.endswith(".safetensors"):
        return [Stored.at(file, key, tensor) for key, tensor in _read_pickled(location.fetch(file)).items()]
    if location.repo and not location.is_fetched(file):
        headers = {key: (each.shape, each.dtype) for key, each in location.remote_header(file).tensors.items()}
    else:
        with _open(location.fetch(file)) as opened:
            slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118 - not a dict
            headers = {key: (each.get_shape(), each.get_dtype()) for key, each in slices.items()}
    stored = []
    for key, (shape, code) in headers.items():
        if code not in DTYPES:
            raise InputError(f"{location.name} is quantized ({code}).", UNQUANTIZED)
        blocks = partial(_read_blocks, location, file, key, shape[0]) if shape else None
        load = partial(_read, location, file, key)
        stored.append(Stored(tuple(shape), DTYPES[code], load, blocks=blocks, file=file, key=key))
    return stored


def _read(location: Location, file: str, key: str) -> Tensor:
    with _open(location.fetch(file)) as opened:
        return read_tensor(opened, key)


def _read_blocks(location: Location, file: str, key: str, rows: int) -> Iterator[Tensor]:
    for start in range(0, rows, lazy.BLOCK_ROWS):
        with safe_open(location.fetch(file), "pt") as opened:  # mapped afresh, so pages don't add up
            block = opened.get_slice(key)[start : min(start + lazy.BLOCK_ROWS, rows)].clone()
        yield block


def _open(path: Path) -> safe_open:
    try:
        return open_safetensors(path)
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from error


def _read_pickled(path: Path) -> dict[str, Lazy]:
    try:
        tensors = read_pickle(path)
    except InputError as error:
        raise _damaged(path, error.__cause__ or error) from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Lazy) for tensor in tensors.values()):
        raise InputError(f"{path} holds more than named tensors.", "Save the model again with save_pretrained.")
    return tensors


def _damaged(path: Path, error: BaseException) -> InputError:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError:
        return InputError(f"Can't read {path}: {first_line(error)}.", "Check that it is there and readable.")
    if start.startswith(b"version https://git-lfs"):
        return InputError(f"{path} is a Git LFS pointer, not the weights.", "Run `git lfs pull` in that folder.")
    return InputError(f"{path} is truncated or damaged: {first_line(error)}.", RESTORE)


def write_shards(folder: Path, tensors: Tensors, on_written: Callable[[Path], None] = flush) -> None:
    """Write the tensors in their order, and any index. The library's own writer needs a whole shard in memory."""
    remove_shards(folder)  # an abandoned pass may have had another number of them
    shards: list[dict[str, Lazy]] = [{}]
    for key, tensor in tensors.items():
        if shards[-1] and total_bytes(shards[-1]) + tensor.nbytes > SHARD_BYTES:
            shards.append({})
        shards[-1][key] = tensor
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = _SINGLE if len(shards) == 1 else _shard_name(number, len(shards))
        _write(folder / file, shard)
        on_written(folder / file)
        weight_map |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        _write_index(folder, dict(sorted(weight_map.items())), total_bytes(tensors))


def remove_shards(folder: Path) -> None:
    for path in folder.glob("model*.safetensors*"):
        path.unlink()


def write_for_accelerate(folder: Path, state: Tensors) -> None:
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
        shard = single.rename(folder / _shard_name(1, 1))
        _write_index(folder, dict.fromkeys(keys, shard.name), shard.stat().st_size)


def _shard_name(number: int, count: int) -> str:
    return f"model-{number:05d}-of-{count:05d}.safetensors"


def _write_index(folder: Path, weight_map: dict[str, str], size: int) -> None:
    write_json(folder / f"{_SINGLE}.index.json", {"metadata": {"total_size": size}, "weight_map": weight_map})


def _write(path: Path, tensors: Tensors) -> None:
    widest_first = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))  # so all are aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in widest_first.items():
        start, end = end, end + tensor.nbytes
        header[key] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in widest_first.values():
            for block in tensor.rows() if tensor.nbytes > _WHOLE_BYTES else [tensor.load()]:
                file.write(bytes_of(block.cpu().contiguous()))
        if file.tell() != 8 + len(text) + end:
            raise RuntimeError(f"The tensors of {path} are not of the sizes that its header gives.")
