"""The names of a checkpoint's weights, in each form that the Trainer resumes from."""

from pathlib import Path

import torch
from safetensors import safe_open
from torch.distributed.checkpoint import FileSystemReader

from ..files import read_json


def stored_names(folder: Path) -> set[str]:
    """Empty for an adapter, for DeepSpeed's partitions, and for a folder that isn't there."""
    for file in folder.glob("model.safetensors"):
        with safe_open(file, "pt") as tensors:
            return set(tensors.keys())
    for index in folder.glob("*model.*.index.json"):
        return set(read_json(index).get("weight_map", ()))
    for file in folder.glob("pytorch_model*.bin"):
        return set(torch.load(file, map_location="meta", weights_only=True))
    for file in folder.glob("pytorch_model_fsdp_0/.metadata"):
        return set(FileSystemReader(file.parent).read_metadata().state_dict_metadata)
    return set()
