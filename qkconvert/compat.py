"""Every difference between the versions of the libraries that pyproject.toml admits.

Each is told by what the library has, never by its number. CI runs tests/test_compat.py at both ends of the range.
The files in modeling/ can't import this one, so they use only what all versions share.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
from safetensors import safe_open
from torch import Tensor, nn

_CAN_READ_UNMAPPED = "backend" in inspect.signature(safe_open).parameters  # safetensors 0.8


def open_safetensors(path: Path) -> safe_open:
    """Read, not mapped, where the library can: the pages of a mapped file count as memory in use."""
    return safe_open(path, "pt", backend="pread") if _CAN_READ_UNMAPPED else safe_open(path, "pt")


def read_tensor(file: safe_open, name: str) -> Tensor:
    """In memory of its own. A mapped one may lie unaligned, and some CPUs then round otherwise."""
    return file.get_tensor(name) if _CAN_READ_UNMAPPED else file.get_tensor(name).clone()


def read_safetensors(path: Path) -> dict[str, Tensor]:
    with open_safetensors(path) as file:
        return {name: read_tensor(file, name) for name in file.keys()}  # noqa: SIM118 - not a dict


def config_for_any_version(raw: dict[str, Any]) -> dict[str, Any]:
    """Later versions save an image tower's RoPE as "axial", which earlier ones refuse. All read "default" as that."""
    match raw:
        case {"vision_config": {"rope_parameters": {"rope_type": "axial"} as rope} as tower}:
            return raw | {"vision_config": {**tower, "rope_parameters": {**rope, "rope_type": "default"}}}
    return raw


def one_rotation(embeddings: Sequence[Tensor], config: Any) -> list[Tensor]:
    """RoPE's cos and sin as [windows, tokens, channels]. Qwen2-VL once handed its layers one for each of three axes."""
    if embeddings[0].ndim == 3:
        return list(embeddings)
    sections = 2 * list(config.rope_parameters["mrope_section"])
    return [torch.cat([axes[i % 3] for i, axes in enumerate(part.split(sections, -1))], -1) for part in embeddings]


def next_states(decoder: nn.Module, ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
    """One step of generating: the last hidden states and the KV cache, which transformers has renamed."""
    from transformers.modeling_outputs import BaseModelOutputWithPast

    name = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"
    output = decoder(input_ids=ids, use_cache=True, **{name: cache})
    return output.last_hidden_state, output[name]


def recompute_activations(model: Any, **options: Any) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(options)


def recomputes_activations(model: nn.Module) -> bool:
    """transformers has renamed its property for this, but not the flag behind it."""
    return any(getattr(module, "gradient_checkpointing", False) for module in model.modules())


def experts_kernel_on(device: torch.device) -> str | None:
    """None leaves the choice to transformers, which under torch 2.8 takes a kernel that the CPU lacks."""
    return "eager" if device.type == "cpu" and not hasattr(nn.functional, "grouped_mm") else None


def listing_kept_by_hub_client(repo: str, commit: str) -> dict[str, int] | None:
    """The size of each of a repository's files, which `hf download` notes from huggingface_hub 2 on."""
    if hasattr(hub, "get_cached_repo_tree"):
        with suppress(hub.errors.CachedRepoTreeNotFoundError):
            return {file.path: file.size for file in hub.get_cached_repo_tree(repo, revision=commit)}
    return None


@contextmanager
def full_precision_matmuls() -> Iterator[None]:
    """Turn TF32 off. torch 2.9 adds a setting for each backend to the older one, and raises if they disagree."""
    backends: list[Any] = []
    if hasattr(torch.backends.mkldnn, "matmul"):
        backends = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"  # now the older one can be read
    older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = "none"  # which follows torch.backends.fp32_precision
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision
