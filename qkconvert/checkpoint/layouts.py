"""Folders with no weights that we read: what they hold instead, and how to make a model of it."""

import re

from ..errors import InputError
from ..families.refusals import UNQUANTIZED
from ..files import RESTORE
from .location import Location
from .sharded import GATHER_NODES

THEN_PASS = "Then pass DIR, giving --config and --tokenizer the model that the run began from if DIR lacks those."
_MERGE = "Merge the shards into DIR with"
_LAYOUTS = {  # a file's name: what it shows, and the remedy
    r"[^/]*\.(?i:gguf)": ("only GGUF weights", UNQUANTIZED),
    r"adapter_model\.(safetensors|bin)": ("an adapter's weights without its adapter_config.json", RESTORE),
    r"model_world_size_\d+_rank_\d+\.pt": (
        "FSDP's shards, one for each rank",
        f"{_MERGE} `python -m verl.model_merger merge --backend fsdp --local_dir FOLDER --target_dir DIR`. {THEN_PASS}",
    ),
    r".*_model_states\.pt": ("DeepSpeed's partitions of the weights", "Download the checkpoint, and pass its folder."),
    r"(?!optimizer)([^/]*[^/\d]/|pytorch_model_fsdp_0/)?[^/]*\.distcp": (
        "a distributed checkpoint that is on the hub, lacks its index or has no model in it",
        f"{GATHER_NODES} If the model was saved apart, put it in that folder too.",
    ),
    r"([^/]+/)?[^/]*\d/[^/]*\.distcp": (
        "the checkpoints of a run",
        "Pass one of them, or give the whole folder to `qkconvert rescue`.",
    ),
    r"(?!optim|rng)[^/]*rank[-_]?\d+[^/]*(/model[^/]*)?\.(pt|pth|bin|safetensors)": (
        "shards, one for each rank",
        f"{_MERGE} your trainer's export script. {THEN_PASS}",
    ),
    r"consolidated[^/]*\.(pth|safetensors)": (
        "weights in Meta's or Mistral's own format",
        "Pass the same model in transformers' format, which has model.safetensors or its shards.",
    ),
    r"(pytorch_)?model-\d+-of-\d+\.(safetensors|bin)": ("shards without their index", RESTORE),
    r"(?!optim|value_head)[^/]+\.safetensors": (
        "weights under a name that transformers doesn't look for",
        "If they are the whole model's, rename the file to model.safetensors, or its index to "
        "model.safetensors.index.json.",
    ),
}


def refuse_other_layouts(location: Location) -> None:
    """Call when the weights weren't found. Returns if nothing in the folder says why."""
    for pattern, (content, remedy) in _LAYOUTS.items():
        if file := next((file for file in location.sizes if re.fullmatch(pattern, file)), None):
            raise InputError(f"{location.name} holds {content} ({file}).", remedy)
    inner = [file.partition("/")[0] for file in location.sizes if re.fullmatch(r"[^/]+/(adapter_)?config\.json", file)]
    if inner and "config.json" not in location.sizes:
        cause = f"{location.name} has no config.json, but these folders in it hold models: {', '.join(inner[:8])}."
        raise InputError(cause, "Download one of them, and pass that." if location.repo else "Pass one of them.")
