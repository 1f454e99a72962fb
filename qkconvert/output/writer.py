"""Write a model's files, from the checkpoint that it was made from."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

import transformers

from .. import modeling
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.export_features import export_features_of
from ..checkpoint.inventory import LICENCES
from ..checkpoint.remembered import remember_source
from ..checkpoint.tokenizer import GENERATION_FILE
from ..errors import InputError
from ..families.family import RawConfig
from ..families.runtimes import with_stops
from ..families.vision_language import PROCESSOR_FILES
from ..files import flush, read_json, write_json
from ..formats.pretrained import write_shards
from ..lazy import Tensors
from ..location import Location
from ..results.privacy import is_path
from ..results.record import Report, write_record
from .card import write_card
from .manifest import file_digest, link

_ABSOLUTE_PATH = re.compile(r"(~|/[^/\n]+)/[^\n]+|[A-Za-z]:[/\\][^\n]+")  # "/data/runs/7", "~/run" or "C:\\run"
_PATH_KEY = re.compile(r".*(name_or_path|_file|_dir)")  # where a relative path is known to be one
_TEXT_KEY = re.compile(  # where "/Arts/Music" is a label or a token
    r"id2label|label2id|added_tokens_decoder|chat_template|prompts|stop_strings|.*_tokens?"
)


def fetch_auxiliary_files(origin: Checkpoint) -> None:
    """Download what is copied beside the weights. Call it before the work, so that a failure costs nothing."""
    cards = [(location, "README.md") for location in (origin.location, origin.given) if "README.md" in location.sizes]
    for location, file in (*cards, *_auxiliary_files(origin).values()):
        location.fetch(file)
    if origin.adapter:
        origin.generation_config()  # it is rewritten, so it must be readable


def write_weights(folder: Path, origin: Checkpoint, tensors: Tensors, rename: Callable[[str], str] = str) -> None:
    stored = {name: name for name in origin.tensors}  # an adapter may bring a head
    stored |= {name: tensor.key for name, tensor in origin.weights.items()}
    names = sorted(tensors, key=_with_padded_numbers)
    write_shards(
        folder, {rename(origin.architecture.saved_name(name, stored)): tensors[name] for name in names}, _settle
    )


def _settle(shard: Path) -> None:
    """Publishing needs both. Now the file is still cached, and later layers are keeping the device busy."""
    file_digest(shard)
    flush(shard)


def _with_padded_numbers(name: str) -> str:
    """The name in a form that sorts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(5), name)


def write_description(folder: Path, origin: Checkpoint, fields: RawConfig, report: Report) -> None:
    """Write all but the weights and the tokenizer. The config comes last, since nothing loads without it."""
    copy_auxiliary_files(folder, origin)
    fields = modeling.with_auto_map(fields)
    for path in modeling.source_files(fields):
        shutil.copyfile(path, folder / path.name)
    write_card(folder, report, origin, fields)
    write_record(folder, report)
    remember_source(report)
    write_config(
        folder, origin, with_stops(fields, export_features_of(origin)), continues_run=report.resume is not None
    )


def copy_model(folder: Path, to: Path) -> None:
    """Call before any training state is written, so that `to` is safe to upload whole. The weights are linked."""
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        copy = to / path.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        (link if path.suffix == ".safetensors" else shutil.copyfile)(path, copy)


def copy_auxiliary_files(folder: Path, origin: Checkpoint) -> None:
    for name, (location, file) in _auxiliary_files(origin).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(location.fetch(file), folder / name)
    if origin.adapter and (generation := origin.generation_config()) is not None:
        write_json(folder / GENERATION_FILE, generation)


def write_config(folder: Path, origin: Checkpoint, fields: RawConfig, continues_run: bool = False) -> None:
    """Call after the last read of `origin`."""
    origin.check_unchanged()
    # Trainers warn against resuming under another version than a checkpoint's. And if there is none at all,
    # transformers 4.57 takes any large tokenizer for Mistral's, and asks to change its regex.
    version = (continues_run and origin.saved_with) or transformers.__version__
    config = fields | {"dtype": origin.default_dtype_name, "transformers_version": version}
    config.pop("torch_dtype", None)  # the older name of dtype
    write_json(folder / "config.json", dict(sorted(config.items())))
    remove_paths_from_settings(folder)


def _auxiliary_files(origin: Checkpoint) -> dict[str, tuple[Location, str]]:
    """The files to copy, by their names in the output. An adapter's replace its base's, but both licences apply."""
    copies = {file: (origin.location, file) for file in origin.inventory.companions}
    for file in origin.adapter.inventory.companions if origin.adapter else ():
        is_second_licence = file in copies and re.fullmatch(LICENCES, file, re.IGNORECASE)
        copies[f"{file}.adapter" if is_second_licence else file] = origin.given, file
    if origin.architecture.is_vision_language and not copies.keys() & PROCESSOR_FILES:  # they come with the tokenizer
        fallback = origin.tokenizer_location
        copies |= {file: (fallback, file) for file in PROCESSOR_FILES if file in fallback.sizes}
    return copies


def remove_paths_from_settings(folder: Path) -> None:
    """A file that holds no path stays as it is, byte for byte."""
    for file in folder.rglob("*config*.json"):
        try:
            settings = read_json(file)
        except InputError:  # nothing of ours reads it, so it is passed on as the source has it
            continue
        if (cleaned := _cleaned("", settings)) != settings:
            write_json(file, cleaned)


def _cleaned(key: str, value: Any) -> Any:
    if _TEXT_KEY.fullmatch(key):
        return value
    if isinstance(value, dict):
        # transformers finds a tokenizer's files in its folder, unless such a key says otherwise.
        kept = {name: item for name, item in value.items() if not (name.endswith("_file") and _holds_path(name, item))}
        return {name: _cleaned(name, item) for name, item in kept.items()}
    if isinstance(value, list):
        return [_cleaned(key, item) for item in value]
    return PureWindowsPath(value).name if _holds_path(key, value) else value  # which splits at either slash


def _holds_path(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    if _PATH_KEY.fullmatch(key):
        return len(PureWindowsPath(value).parts) > 1 and is_path(value)
    return bool(_ABSOLUTE_PATH.fullmatch(value))
