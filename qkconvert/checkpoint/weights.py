"""Which of a folder's copies of the weights to read, under their class's names."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..errors import InputError
from ..families.architecture import fused_name
from ..formats.foreign import no_weights
from ..formats.pretrained import RECOMPUTED, entries_beside, entry_file, read_weights, weight_files
from ..lazy import Stored, Tensors
from ..location import Location
from .inventory import Inventory

_SAMPLE = 12  # tensors from each end of the list: about the embedding, the head and two layers
_COPY_SECONDS = 600  # files stamped closer together may just have been copied in that order
_POINTER_BYTES = 200  # Git LFS leaves a file this small in the place of one that wasn't pulled

NameOf = Callable[[str], str]


class Weights(NamedTuple):
    tensors: dict[str, Stored]
    files: list[str]
    warnings: tuple[str, ...] = ()


def stored_weights(
    inventory: Inventory, name_of: NameOf, named_entry: str | None = None, prefers_masters: bool = False
) -> Weights:
    """Those that from_pretrained loads, unless a trainer's own files have the only ones, or better ones."""
    location = inventory.location
    entry = entry_file(location, named_entry)
    exported = exported_weights(location, entry, name_of, looks_beside=not named_entry) if entry else Weights({}, [])
    is_whole = bool(exported.tensors) and all(tensor.nbytes for tensor in exported.tensors.values())
    trainers = next(iter(inventory.formats), None)
    has_better = trainers and trainers.keeps_masters and (prefers_masters or not is_whole)
    if entry and not has_better:
        return exported
    try:
        own = _by_name(trainers.weights(prefers_masters).values(), name_of) if trainers else {}
    except InputError:
        if is_whole:  # enough to inspect or verify, while a conversion meets the error again in the training state
            return exported
        raise
    if not trainers or not own:
        raise no_weights(location)
    first_file = next(iter(own.values())).file
    if is_whole and _differ(own, exported.tensors):
        cause = f"{location.name} holds both {exported.files[0]} and {first_file}, whose weights differ."
        raise InputError(cause, "They are from different steps. Move the one that you don't want out of the folder.")
    # DeepSpeed may leave frozen parameters out.
    rest = {name: tensor for name, tensor in exported.tensors.items() if not {name, fused_name(name)} & own.keys()}
    files = trainers.files if trainers.keeps_masters else [first_file]
    return Weights(own | rest, [*files, *exported.files], exported.warnings)


def exported_weights(location: Location, entry: str, name_of: NameOf, looks_beside: bool = False) -> Weights:
    weights = Weights(_by_name(read_weights(location, entry), name_of), weight_files(location, entry)[0])
    return weights._replace(warnings=_check_other_saves(location, entry, weights, name_of)) if looks_beside else weights


def _by_name(stored: Iterable[Stored], name_of: NameOf) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for tensor in stored:
        if RECOMPUTED.search(tensor.key):
            continue
        name = name_of(tensor.key)
        if name in tensors:
            cause = f"{name} is stored twice, in {tensors[name].file} and in {tensor.file}."
            raise InputError(cause, "Load the model in the program that saved it, and save it to a fresh folder.")
        tensors[name] = tensor
    return tensors


def _check_other_saves(location: Location, used: str, weights: Weights, name_of: NameOf) -> tuple[str, ...]:
    """transformers chooses between two saves by name. So this raises if another one differs, and may be the newer."""
    if location.repo:  # a copy in the other format is usual there, and comparing would mean a download
        index = f"{used}.index.json"
        return (f"{location.name} has both {used} and {index}; {used} is used.",) if index in location.sizes else ()
    warnings = []
    for entry, files in _other_saves(location, used, weights):
        both = f"{location.name} holds both {used} and {entry}"
        try:
            differs = _differ(weights.tensors, exported_weights(location, entry, name_of).tensors)
        except InputError:
            warnings.append(f"{both}, which can't be read as weights. {used} is used.")
            continue
        if differs and _saved_at(location, files) + _COPY_SECONDS > _saved_at(location, weights.files):
            cause = f"{both}, whose weights differ. transformers would load {used}, which may be the stale one."
            raise InputError(cause, "Move the one that you don't want out of the folder, with any shards of it.")
        if differs:
            warnings.append(f"{both}, whose weights differ. {used} is the newer, and is used.")
    return tuple(warnings[:1])


def _other_saves(location: Location, used: str, weights: Weights) -> Iterator[tuple[str, list[str]]]:
    """Each one's entry file, and the files of its weights."""
    seen = set(weights.files)
    for entry in entries_beside(location, used):
        try:
            files, _ = weight_files(location, entry)
        except InputError:  # an index is often downloaded without its shards
            continue
        if set(files) - seen and all(location.sizes[file] > _POINTER_BYTES for file in files):
            seen.update(files)
            yield entry, files


def _differ(one: Tensors, other: Tensors) -> bool:
    names = sorted(name for name, tensor in one.items() if name in other and tensor.shape and tensor.nbytes)
    return not all(one[name].is_copy_of(other[name]) for name in {*names[:_SAMPLE], *names[-_SAMPLE:]})


def _saved_at(location: Location, files: list[str]) -> float:
    return max(location.fetch(file).stat().st_mtime for file in files)
