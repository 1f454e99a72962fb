"""The check before any heavy work: will the job fit, and what should the user know first?"""

import math
import shutil
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.folder import Checkpoint
from ..devices import free_memory
from ..engine.states import BATCH_TOKENS
from ..errors import InputError
from ..families.runtimes import runtime_problems
from ..families.table import FAMILIES, foreign_keys, translate
from ..names import attention_name, layer_prefix
from ..results.plan import Plan
from ..text.selection import Corpus
from ..text.windows import count_tokens
from .destination import partial_folder
from .tables import gigabytes

_SAMPLE_TOKENS = 48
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
    location, weights = checkpoint.location, checkpoint.weights
    download = sum(location.sizes[file] for file in weights.files if not location.is_fetched(file))
    out_disk, cache_disk = _existing_parent(out), _existing_parent(location.folder)
    disk = weight_bytes(checkpoint) + scratch_bytes - _bytes_in(partial_folder(out))
    if out_disk.stat().st_dev == cache_disk.stat().st_dev:
        disk += download
    else:
        _require(download, shutil.disk_usage(cache_disk).free, f"disk in {cache_disk}", "point HF_HOME elsewhere")
    plan = Plan(
        source=checkpoint.name,
        out=str(out),
        architecture=fields["architectures"][0],
        layers=checkpoint.config.num_hidden_layers,
        dtype=str(checkpoint.dtype).removeprefix("torch."),
        device=str(device),
        text=corpus.used(),
        sample=checkpoint.tokenizer.decode(corpus.held_out[0].ids[:_SAMPLE_TOKENS]),
        download_bytes=download,
        disk_bytes=max(disk, 0),
        disk_free_bytes=shutil.disk_usage(out_disk).free,
        memory_bytes=memory_bytes,
        memory_free_bytes=free_memory(device),
        runtime_problems=runtime_problems(fields, attention_name(0, "o_proj.bias") in weights),
        warnings=warnings,
    )
    _require(plan.disk_bytes, plan.disk_free_bytes, f"disk in {out_disk}", "put --out on a larger disk")
    _require(plan.memory_bytes, plan.memory_free_bytes, f"memory on {device}", "choose another --device")
    return plan


def weight_bytes(checkpoint: Checkpoint) -> int:
    return sum(entry.nbytes for entry in checkpoint.weights.entries.values())


def layer_memory(checkpoint: Checkpoint, corpus: Corpus) -> int:
    """An estimate for the layer loop in fp32: a layer, the fit's matrices, and the largest batch in the MLP."""
    config, entries = checkpoint.config, checkpoint.weights.entries.items()
    layer = sum(math.prod(entry.shape) for name, entry in entries if name.startswith(layer_prefix(0)))
    tokens = max(BATCH_TOKENS, *(len(window.ids) for window in corpus.windows + corpus.held_out))
    return 4 * (layer + 10 * config.hidden_size**2 + tokens * (3 * config.intermediate_size + 6 * config.hidden_size))


def stream_bytes(checkpoint: Checkpoint, corpus: Corpus) -> int:
    """The hidden states on both sides of a layer."""
    return 2 * 4 * checkpoint.config.hidden_size * (count_tokens(corpus.windows) + 2 * count_tokens(corpus.held_out))


def source_warnings(source: Checkpoint) -> list[str]:
    warnings = []
    if keys := foreign_keys(source.raw_config, translate(source.config)).keys() - _NOTES:
        warnings.append(f"These config keys are carried over, but were not exercised: {', '.join(sorted(keys))}.")
    if source.raw_config.get("auto_map"):
        family = FAMILIES[source.config.model_type].title
        warnings.append(f"The source's own code (auto_map) was not run: it is converted as a stock {family}.")
    if (ids := max(source.tokenizer.get_vocab().values()) + 1) > (rows := source.config.vocab_size):
        warnings.append(
            f"With its added tokens the tokenizer has {ids:,} ids, but the embedding has only {rows:,} rows."
        )
    if getattr(source.config, "router_jitter_noise", 0):
        warnings.append("Qwen3-MoE has no router_jitter_noise, so training will go on without it.")
    if extra := sorted(name for name in source.weights.entries if not name.startswith(("model.", "lm_head."))):
        warnings.append(f"These tensors are no part of the language model, and are copied: {', '.join(extra[:8])}.")
    return warnings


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
