"""Weights that we don't read: what they are, and how to make a model of them."""

import re

from ..errors import InputError
from ..families.names import is_foreign_attention, is_qk_projection
from ..families.refusals import UNQUANTIZED
from ..files import RESTORE
from ..location import Location
from .distributed import GATHER_NODES
from .pretrained import ENTRY_FILES, read_weights
from .saves.save import Save

THEN_PASS = "Then pass DIR, giving --config and --tokenizer the model that the run began from if DIR lacks those."
_MERGE = "Merge the shards into DIR with"
EXPORT = f"Export the model to DIR in transformers' format, with your trainer's own script. {THEN_PASS}"
_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_LAYOUTS = {  # a file's name: what it shows, and the remedy
    r"[^/]*\.(?i:gguf)": ("only GGUF weights", UNQUANTIZED),
    r"adapter_model\.(safetensors|bin)": ("an adapter's weights without its adapter_config.json", RESTORE),
    r"(.*/)?model_world_size_\d+_rank_\d+\.pt": (
        "FSDP's shards, one for each rank",
        f"{_MERGE} `python -m verl.model_merger merge --backend fsdp --local_dir {{folder}} --target_dir DIR`. "
        + THEN_PASS,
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
    r"(?!optim|rng)(.*/)?(?!optim|rng)[^/]*rank[-_]?\d+[^/]*(/model[^/]*)?\.(pt|pth|bin|safetensors)": (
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
            raise InputError(
                f"{location.name} holds {content} ({file}).", remedy.format(folder=(location.folder / file).parent)
            )
    inner = [file.partition("/")[0] for file in location.sizes if re.fullmatch(r"[^/]+/(adapter_)?config\.json", file)]
    if inner and "config.json" not in location.sizes:
        cause = f"{location.name} has no config.json, but these folders in it hold models: {', '.join(inner[:8])}."
        raise InputError(cause, "Download one of them, and pass that." if location.repo else "Pass one of them.")


def no_weights(location: Location) -> InputError:
    refuse_other_layouts(location)
    if location.repo and all(location.is_fetched(file) for file in location.sizes):
        return InputError(f"The weights of {location.name} are not cached.", "Run again when the hub can be reached.")
    cause = f"{location.name} has no weights"
    if unknown := [file for file in location.sizes if file.endswith(_TENSOR_SUFFIXES) and "/" in file]:
        known = "transformers' files, a state_dict from torch.save, a distributed checkpoint or DeepSpeed's"
        return InputError(f"{cause} as {known}. It has such files as {unknown[0]}.", EXPORT)
    return InputError(
        f"{cause}: none of {', '.join(ENTRY_FILES)} is there.", "Pass a folder that save_pretrained wrote."
    )


def holds_weights(location: Location, file: str) -> bool:
    """Whether a file of any format has, or lists, a model's q or k."""
    if file.endswith((".gguf", ".distcp", ".index.json", "_states.pt")) or file in ENTRY_FILES:
        return True
    if not file.endswith(_TENSOR_SUFFIXES):
        return False
    try:
        if file.endswith(".safetensors"):
            keys = [tensor.key for tensor in read_weights(location, file)]
        else:
            save = Save.read(location, file)
            keys = [key for place in save.state_dicts for key in save.tensors_at(place)]
    except InputError:
        return file.endswith(".safetensors")  # the other suffixes have many uses
    return any(is_qk_projection(key) or is_foreign_attention(key) for key in keys)
