"""The check before any heavy work: will the job fit, and what should the user know first?"""

import math
import shutil
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.export_features import export_features_of
from ..devices import free_memory
from ..engine.activations import batch_tokens
from ..engine.stores import resident_bytes
from ..errors import InputError
from ..families.runtimes import runtime_problems
from ..lazy import total_bytes
from ..results.plan import Plan
from ..text.selection import Corpus
from ..text.windows import count_tokens
from .destination import partial_folder
from .tables import gigabytes

_LIBRARY_BYTES = 450e6  # torch and transformers once they are imported, or a GPU's context
_READOUT_BYTES = 150e6  # a few blocks of logits
_SAMPLE_TOKENS = 48


def make_plan(
    checkpoint: Checkpoint,
    fields: dict[str, Any],
    corpus: Corpus,
    out: Path,
    device: torch.device,
    *,
    memory_bytes: int,
    scratch_bytes: int,
    warnings: list[str],
) -> Plan:
    """`fields` is the output's config. Raises if the disk or the memory is too small."""
    download = sum(where.sizes[file] for where, file in checkpoint.weight_files() if not where.is_fetched(file))
    out_disk, cache_disk = _existing_parent(out), _existing_parent(checkpoint.location.folder)
    disk = total_bytes(checkpoint.tensors) + scratch_bytes - _bytes_in(partial_folder(out))
    if out_disk.stat().st_dev == cache_disk.stat().st_dev:
        disk += download
    else:
        _require(download, shutil.disk_usage(cache_disk).free, f"disk in {cache_disk}", "point HF_HOME elsewhere")
    plan = Plan(
        source=checkpoint.name,
        out=str(out),
        architecture=fields["architectures"][0],
        layers=checkpoint.architecture.depth,
        dtype=checkpoint.dtype_name,
        device=str(device),
        text=corpus.used(),
        sample=checkpoint.tokenizer.decode(corpus.held_out[0].ids[:_SAMPLE_TOKENS]),
        download_bytes=download,
        disk_bytes=max(disk, 0),
        disk_free_bytes=shutil.disk_usage(out_disk).free,
        memory_bytes=memory_bytes,
        memory_free_bytes=free_memory(device),
        runtime_problems=runtime_problems(fields, export_features_of(checkpoint)),
        warnings=warnings,
    )
    _require(plan.disk_bytes, plan.disk_free_bytes, f"disk in {out_disk}", "put --out on a larger disk")
    _require(plan.memory_bytes, plan.memory_free_bytes, f"memory on {device}", "choose another --device")
    return plan


def layer_memory(checkpoint: Checkpoint, corpus: Corpus, device: torch.device) -> int:
    """An estimate in fp32: a layer, the hidden states, the readout, and the larger of the fit and an MLP."""
    config = checkpoint.architecture.text
    width = config.hidden_size
    tokens = max(batch_tokens(device), *(len(window.ids) for window in corpus.windows + corpus.held_out))
    layer = 4 * _first_layer_size(checkpoint, "")
    work = 4 * max(10 * width**2, tokens * (3 * config.intermediate_size + 6 * width))
    activations = sum(resident_bytes(size, device) for size in _activation_sizes(checkpoint, corpus))
    return int(_LIBRARY_BYTES + activations + layer + work + _READOUT_BYTES)


def conversion_scratch(checkpoint: Checkpoint, corpus: Corpus) -> int:
    """The hidden states, two saved copies of them, and every layer's new q and k."""
    attention = _first_layer_size(checkpoint, "self_attn.") * checkpoint.dtype.itemsize
    return 3 * sum(_activation_sizes(checkpoint, corpus)) + checkpoint.architecture.depth * attention // 2


def _first_layer_size(checkpoint: Checkpoint, part: str) -> int:
    path = checkpoint.architecture.layer_path(0) + part
    return sum(math.prod(entry.shape) for name, entry in checkpoint.weights.items() if name.startswith(path))


def _activation_sizes(checkpoint: Checkpoint, corpus: Corpus) -> list[int]:
    width = checkpoint.architecture.text.hidden_size
    return [4 * width * count_tokens(windows) for windows in (corpus.windows, *[corpus.held_out] * 3)]


def _require(needed: int, free: int, what: str, remedy: str) -> None:
    if needed > free:
        cause = f"This needs about {gigabytes(needed)} of {what}, and {gigabytes(free)} is free."
        raise InputError(cause, f"Free some, or {remedy}.")


def _existing_parent(path: Path) -> Path:
    return next(parent for parent in (path, *path.parents) if parent.exists())


def _bytes_in(folder: Path) -> int:
    """An interrupted run's files already take their share of the disk."""
    try:
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    except OSError:  # another run is at work there, which the lock will report
        return 0
