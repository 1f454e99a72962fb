"""The check before any heavy work: will the job fit, and what should the user know first?"""

import functools
import math
import shutil
import time
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.export_features import export_features_of
from ..data.selection import Corpus
from ..data.windows import count_tokens
from ..devices import fast_matmuls, free_memory
from ..engine.activations import batch_tokens
from ..engine.look_ahead import early_layers
from ..engine.stores import resident_bytes
from ..errors import InputError
from ..families.architecture import Architecture, expert_parts
from ..families.runtimes import runtime_problems
from ..families.translation import foreign_keys, needs_our_class
from ..lazy import total_bytes
from ..results.plan import Plan
from .destination import partial_folder
from .tables import gigabytes

_LIBRARY_BYTES = 450e6  # torch and transformers once they are imported, or a GPU's context
_READOUT_BYTES = 150e6  # a few blocks of logits
_SAMPLE_TOKENS = 48
_OVERHEAD = 1.7  # attention, norms and the fit's small steps, over the large matrix products
_BYTES_PER_SECOND = 500e6
_PASSES_OVER_THE_FILES = 3  # the layers are read twice and written once
_DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_NOTES = {"transformers.js_config", "unsloth_fixed", "unsloth_version"}  # config keys that no model code reads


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


def conversion_seconds(checkpoint: Checkpoint, corpus: Corpus, device: torch.device) -> float:
    """For one pass, without downloading or healing."""
    architecture = checkpoint.architecture
    depth, width = architecture.depth, architecture.text.hidden_size
    layers = depth * _weights_per_token(architecture)
    fit = depth * width * (width // 2 + sum(architecture.head_counts) * architecture.head_dim)
    head = width * architecture.text.vocab_size if architecture.head else 0

    calibration, checked = count_tokens(corpus.windows), 2 * count_tokens(corpus.held_out)
    calibration -= count_tokens(corpus.windows[: corpus.early_only]) * (depth - early_layers(depth)) // depth
    exact = (calibration * fit + checked * (layers + head)) / _products_per_second(device, fast=False)
    rounded = calibration * layers / _products_per_second(device, fast=True)
    return _OVERHEAD * (exact + rounded) + _PASSES_OVER_THE_FILES * total_bytes(checkpoint.tensors) / _BYTES_PER_SECOND


def _weights_per_token(architecture: Architecture) -> float:
    """In one layer. A token meets only a few of the experts."""
    total = 0.0
    for name, parameter in architecture.layers_of(architecture.skeleton)[-1].named_parameters():
        is_experts = bool(expert_parts(name, experts=1))
        total += parameter.numel() * (architecture.text.num_experts_per_tok / len(parameter) if is_experts else 1)
    return total


@functools.cache
def _products_per_second(device: torch.device, fast: bool) -> float:
    size = 768 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device)
    started = 0.0
    with fast_matmuls(device, wanted=fast):
        for repeat in range(5):
            if repeat == 1:  # the first one warms the device up
                started = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
    return 4 * size**3 / (time.perf_counter() - started)


def source_warnings(source: Checkpoint) -> list[str]:
    architecture, tensors = source.architecture, source.tensors
    warnings = source.warnings + _dtype_warning(source)
    if not architecture.is_target and (keys := foreign_keys(architecture, source.raw_config).keys() - _NOTES):
        warnings.append(f"These config keys are carried over, but were not exercised: {', '.join(sorted(keys))}.")
    if needs_our_class(architecture):
        warnings.append(
            f"No stock class with QK-norm is the same as {architecture.family.title}, so the output has its own "
            "modeling file. Load it with trust_remote_code=True, or after `import qkconvert.modeling`."
        )
    if (ids := max(source.tokenizer.get_vocab().values()) + 1) > (rows := architecture.text.vocab_size):
        warnings.append(
            f"With its added tokens the tokenizer has {ids:,} ids, but the embedding has only {rows:,} rows."
        )
    if extra := sorted(name for name in tensors if not architecture.owns(name)):
        warnings.append(f"These tensors are no part of the model, and are copied: {', '.join(extra[:8])}.")
    return warnings


def _dtype_warning(source: Checkpoint) -> list[str]:
    stated, stored = source.stated_dtype, source.default_dtype_name
    if stated == stored or stated not in _DTYPE_BYTES:
        return []
    memory = ", at twice the memory" if source.dtype.itemsize == 2 * _DTYPE_BYTES[stated] else ""
    return [
        f"The config says {stated}, but the weights are stored in {stored}. The output says {stored}, so it loads in "
        f'that by default{memory}. To load it as the source loads, pass dtype="{stated}".'
    ]
