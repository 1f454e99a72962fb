"""Which device to compute on, and in what precision."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch

from .compat import full_precision_matmuls
from .errors import InputError, first_line


def choose_device(name: str | torch.device | None) -> torch.device:
    if name is None or name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # each backend fails in its own way
        cause = f"Can't compute on the device '{name}': {first_line(error)}."
        raise InputError(cause, "Give --device one that this machine has, such as cpu or cuda:0.") from error
    return device


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bf16. Emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu" and hasattr(torch.cpu, "get_capabilities"):
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return False


def fast_matmuls(device: torch.device, wanted: bool = True) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=wanted and has_fast_bf16(device))


@contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """Set aside a training script's autocast, TF32, default dtype and default device."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":  # only then, since a default device slows every call
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(full_precision_matmuls())
        # torch drops its cached casts of weights only when the outermost autocast ends, so they would go stale in
        # this one. Any autocast inside inherits the setting. The caller's casts may be of weights that we change.
        stack.callback(torch.clear_autocast_cache)
        for kind in {"cpu", device.type}:
            stack.enter_context(torch.autocast(kind, enabled=False, cache_enabled=False))
        yield


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available


class _Heap:
    """Returns freed memory to the system. glibc keeps the holes between tensors, which can come to gigabytes."""

    _SLACK = 2**28  # returning memory costs page faults later, so it waits for this much growth

    def __init__(self) -> None:
        self._trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None
        self._lowest = 0

    def __call__(self) -> None:
        resident = psutil.Process().memory_info().rss
        self._lowest = min(self._lowest, resident)
        if self._trim and resident > self._lowest + self._SLACK:
            self._trim(0)
            self._lowest = psutil.Process().memory_info().rss


return_freed_memory = _Heap()
