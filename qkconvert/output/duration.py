"""Estimate how long a conversion will take, from its arithmetic and a moment's timing of the device."""

import functools
import time

import torch

from ..checkpoint.checkpoint import Checkpoint
from ..devices import fast_matmuls
from ..engine.look_ahead import early_layers
from ..families.architecture import Architecture, expert_parts
from ..lazy import total_bytes
from ..text.selection import Corpus
from ..text.windows import count_tokens

_OVERHEAD = 1.7  # attention, norms and the fit's small steps, over the large matrix products
_BYTES_PER_SECOND = 500e6
_PASSES_OVER_THE_FILES = 3  # the layers are read twice and written once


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
