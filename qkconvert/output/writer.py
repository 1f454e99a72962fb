"""Write a model's files, from the checkpoint that it was made from."""

import re
import shutil
from pathlib import Path

from .. import modeling
from ..checkpoint.folder import Checkpoint
from ..checkpoint.tensors import Tensors
from ..families.family import Fields
from ..files import write_json
from ..results.record import Report, write_record
from .card import write_card
from .shards import write_shards

_COMPANIONS = re.compile(
    r"(licen[cs]e|use_policy|notice)[^/]*|(generation|processor|(video_)?preprocessor)_config\.json"
    r"|modules\.json|config_sentence_transformers\.json|sentence_\w+_config\.json|value_head\.(safetensors|bin)",
    re.IGNORECASE,
)


def fetch_companions(origin: Checkpoint) -> None:
    """Before the work, so that a failed download costs nothing."""
    for name in {"README.md", *_companions(origin)} & origin.location.sizes.keys():
        origin.location.fetch(name)


def write_weights(folder: Path, origin: Checkpoint, tensors: Tensors) -> None:
    stored = {name: entry.key for name, entry in origin.weights.entries.items()}
    names = sorted(tensors.entries, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(5), name))
    write_shards(folder, tensors, {name: origin.architecture.saved_name(name, stored) for name in names})


def write_the_rest(folder: Path, origin: Checkpoint, fields: Fields, report: Report) -> None:
    """The config comes last: without it, the folder can't be loaded."""
    for name in _companions(origin):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(origin.location.fetch(name), folder / name)
    for path in modeling.source_files(fields):
        shutil.copyfile(path, folder / path.name)
    write_card(folder, report, origin, fields)
    write_record(folder, report)
    origin.check_unchanged()
    fields = {key: value for key, value in fields.items() if key != "torch_dtype"}  # the older name of dtype
    write_json(folder / "config.json", dict(sorted((fields | {"dtype": origin.dtype_name}).items())))


def _companions(origin: Checkpoint) -> list[str]:
    """What is copied as it is: licences, settings for generating and for pictures, and the parts around the model."""
    files = origin.location.sizes
    is_pipeline = "modules.json" in files  # sentence-transformers keeps each later step in a folder such as 1_Pooling
    return [file for file in files if _COMPANIONS.fullmatch(file) or (is_pipeline and re.match(r"\d+_\w+/", file))]
