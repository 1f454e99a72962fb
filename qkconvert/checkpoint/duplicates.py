"""Two saves in one folder. transformers chooses between them by name, whichever is the newer."""

import re
from collections.abc import Iterator

import torch

from ..errors import InputError
from .location import Location
from .weights import ADAPTER_FILES, ENTRY_FILES, Weights, weight_files

_SHARD = re.compile(r"(pytorch_)?model-\d+-of-\d+\.(safetensors|bin)")
_SAMPLE = 12  # tensors from each end of the list: about the embedding, the head and two layers
_COPY_SECONDS = 600  # files stamped closer together may just have been copied in that order
_POINTER_BYTES = 200  # Git LFS leaves a file this small in the place of one that wasn't pulled


def check_duplicate_weights(weights: Weights) -> list[str]:
    """Warnings of the other weights in the folder. Raises if those differ, and may be the newer."""
    location, used = weights.location, weights.entry_file
    if location.repo:  # a copy in the other format is usual there, and comparing would mean a download
        index = f"{used}.index.json"
        return [f"{location.name} has both {used} and {index}; {used} is used."] if index in location.sizes else []
    warnings: list[str] = []
    for entry, files in _other_saves(weights):
        both = f"{location.name} holds both {used} and {entry}"
        try:
            differs = differ(weights, Weights(location, weights.name_of, entry))
        except InputError:
            warnings.append(f"{both}, which can't be read as weights. {used} is used.")
            continue
        if differs and _saved_at(location, files) + _COPY_SECONDS > _saved_at(location, weights.files):
            cause = f"{both}, whose weights differ. transformers would load {used}, which may be the stale one."
            raise InputError(cause, "Move the one that you don't want out of the folder, with any shards of it.")
        if differs:
            warnings.append(f"{both}, whose weights differ. {used} is the newer, and is used.")
    return warnings[:1]


def _other_saves(weights: Weights) -> Iterator[tuple[str, list[str]]]:
    """Each one's entry file, and the files of its weights. A shard that no index lists counts as one."""
    location, seen = weights.location, set(weights.files)
    entries = [*ENTRY_FILES, *filter(_SHARD.fullmatch, location.sizes)]
    for entry in ADAPTER_FILES if weights.entry_file in ADAPTER_FILES else entries:
        try:
            files = [] if entry not in location.sizes else weight_files(location, entry)[0]
        except InputError:  # an index is often downloaded without its shards
            continue
        if set(files) - seen and all(location.sizes[file] > _POINTER_BYTES for file in files):
            seen.update(files)
            yield entry, files


def differ(one: Weights, other: Weights) -> bool:
    names = sorted(name for name, entry in one.entries.items() if name in other and entry.shape and entry.nbytes)
    return not all(_agree(one, other, name) for name in {*names[:_SAMPLE], *names[-_SAMPLE:]})


def _agree(one: Weights, other: Weights, name: str) -> bool:
    """Whether both hold the same tensor, but for rounding if their dtypes differ."""
    if one.entries[name].shape != other.entries[name].shape:
        return False
    a, b = next(one.row_blocks(name)), next(other.row_blocks(name))
    return torch.equal(a, b) or (a.dtype != b.dtype and torch.allclose(a.float(), b.float(), rtol=2**-7, atol=1e-7))


def _saved_at(location: Location, files: list[str]) -> float:
    return max(location.fetch(file).stat().st_mtime for file in files)
