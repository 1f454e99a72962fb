"""The files of one DeepSpeed save, and the kinds of save that their names rule out."""

import re
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...location import Location
from ..parts import is_trainers_checkpoint

LATEST = "latest"  # holds the tag, which is the name of the last save's folder
RECOVERY_SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")
FROM_EVERY_NODE = "Copy the files of every node into that folder, or convert an earlier checkpoint."
_ACCELERATE_TAG = "pytorch_model"  # further models get a number, and `latest` then names the last of them
_MAX_TAG_BYTES = 4096

# Such as global_step60/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt
_STATES_FILE = re.compile(
    r"""
    ((?P<tag>.+)/)?
    ((bf16_)?zero_pp_rank_(?P<rank>\d+)_)?
    mp_rank_(?P<model_rank>\d+)_
    (?P<kind>model|optim)_states\.pt
    """,
    re.VERBOSE,
)
_OTHER_KINDS = {  # by a file's name within the save
    r"(layer_\d+_)?expert_\d+_mp_rank_.*|expp_rank_.*": "expert parallelism",
    r"layer_\d+-.*": "pipeline parallelism",
    r".*mp_rank_0*[1-9]\d*_.*": "tensor parallelism",
}


class ZeroFiles(NamedTuple):
    """Paths are relative to the checkpoint, and in the order of the ranks."""

    tag: str  # empty if the checkpoint is the save's own folder
    model: list[str]  # one for each rank in stage 3, and otherwise just one
    optimizer: list[str]  # none in stage 0


def is_tag_folder(folder: Path) -> bool:
    """Whether DeepSpeed saved into this very folder."""
    return any(folder.glob("*_model_states.pt"))


def zero_files_in(location: Location) -> list[str]:
    saved = [file for file in location.sizes if file.endswith(("_model_states.pt", "_optim_states.pt"))]
    is_zeros = any(map(_STATES_FILE.fullmatch, saved))
    return [*saved, *(file for file in (LATEST, *RECOVERY_SCRIPTS) if file in location.sizes)] if is_zeros else []


def find_zero_files(location: Location) -> ZeroFiles:
    """The files that DeepSpeed would resume from."""
    matches = [match for match in map(_STATES_FILE.fullmatch, location.sizes) if match]
    tag = _choose_tag(location, sorted({match["tag"] or "" for match in matches}))
    _refuse_other_kinds(location, tag)
    own = [match for match in matches if (match["tag"] or "") == tag]
    own.sort(key=_rank)
    model = [match[0] for match in own if match["kind"] == "model"]
    optimizer = [match[0] for match in own if match["kind"] == "optim"]
    return ZeroFiles(tag, model, optimizer)


def _rank(match: re.Match[str]) -> int:
    return int(match["rank"] or 0)


def check_ranks(location: Location, files: list[str], ranks: int) -> None:
    """Raises unless these files, which are of one kind, are those of exactly so many ranks."""
    found = [_rank(match) for match in map(_STATES_FILE.fullmatch, files) if match]
    if missing := sorted(set(range(ranks)) - set(found)):
        listed = ", ".join(map(str, missing[:8]))
        cause = f"{location.name} was saved by {ranks} ranks, but lacks the like of {files[0]} for rank {listed}."
        raise InputError(cause, FROM_EVERY_NODE)
    if len(found) > ranks:
        cause = f"{location.name} was saved by {ranks} ranks, but has {len(found)} files like {files[-1]}."
        raise InputError(cause, "Move those that an earlier save left out of the folder.")


def unsupported(location: Location, feature: str) -> InputError:
    """The refusal of a save that can't be written again exactly. `feature` completes "It was saved with"."""
    cause = f"DeepSpeed saved {location.name} with {feature}, which qkconvert can't write again."
    return InputError(cause, "Convert a folder that the run's save_pretrained wrote, and start a new run from that.")


def _choose_tag(location: Location, tags: list[str]) -> str:
    if "" in tags:
        if is_trainers_checkpoint(location.folder.parent):
            cause = f"{location.name} is DeepSpeed's part of a checkpoint, without the schedule and the random state."
            raise InputError(cause, f"Pass the folder above it, {location.folder.parent}.")
        return ""
    if _ACCELERATE_TAG in tags:
        return _ACCELERATE_TAG
    choose = f"Pass the save that you want, such as {location.folder / tags[-1]}, or write its name in `{LATEST}`."
    if LATEST in location.sizes:
        with location.fetch(LATEST).open(encoding="utf-8", errors="replace") as file:
            tag = file.read(_MAX_TAG_BYTES).strip()
        if tag not in tags:
            raise InputError(f"`{LATEST}` in {location.name} names {tag[:80]!r}, which is not there.", choose)
        return tag
    if len(tags) > 1:
        raise InputError(f"{location.name} holds {len(tags)} of DeepSpeed's saves, and no `{LATEST}`.", choose)
    return tags[0]


def _refuse_other_kinds(location: Location, tag: str) -> None:
    prefix = f"{tag}/" if tag else ""
    names = [file.removeprefix(prefix) for file in location.sizes if file.startswith(prefix)]
    if "zero/optimizer_state.pt" in names:
        cause = f"{location.name} is a universal checkpoint of DeepSpeed's."
        raise InputError(cause, "Convert the checkpoint that it was made from, then run ds_to_universal on the output.")
    if (location.folder / tag / "offloaded_tensors").is_dir():
        raise unsupported(location, "its optimizer offloaded to NVMe")
    for pattern, feature in _OTHER_KINDS.items():
        if found := next((name for name in names if re.fullmatch(pattern, name)), None):
            raise unsupported(location, f"{feature} ({found})")
