"""See the q and k that each layer hands to its attention function, after any norm and RoPE.

A layer looks that function up by a name in its config. For one pass, each layer gets a copy of its config that names
ours. The masks are still made for the run's own kernel, which ours goes on to call.
"""

import copy
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..engine.attention import AttentionInputs
from ..live.internals import attention_kernel, set_attention_kernel
from .masks import BatchMask, visibility

_KERNEL = "qkconvert_watch"


def _attend(attention: Any, *args: Any, **options: Any) -> Any:
    return attention.config.qkconvert_listener(*args, **options)


AttentionInterface.register(_KERNEL, _attend)


class Listener:
    """The peak logits of one pass through a decoder. A fault in working them out is kept, and the pass goes on."""

    def __init__(self, decoder: nn.Module) -> None:
        self._layer_of: dict[Any, int] = {}
        for module in filter(_is_attention, decoder.modules()):
            layer = getattr(module, "layer_idx", None)
            self._layer_of[module] = len(self._layer_of) if layer is None else layer
        self.layers = sorted(set(self._layer_of.values()))
        self.peaks: dict[int, Tensor] = {}  # raw and centered
        self.fault: Exception | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        configs = {attention: attention.config for attention in self._layer_of}
        try:
            for attention, config in configs.items():
                attention.config = copy.copy(config)
                attention.config.qkconvert_listener = partial(self._hear, attention, config)
                set_attention_kernel(attention.config, _KERNEL)
            yield
        finally:
            for attention, config in configs.items():
                attention.config = config

    def _hear(
        self, attention: Any, config: PreTrainedConfig, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any
    ) -> Any:
        ours, attention.config = attention.config, config  # the run's kernel reads its own name there
        try:
            self._note(attention, q, k, rest[0] if rest else options.get("attention_mask"), options)
            with torch.compiler.set_stance("default"):  # uncompiled, flex attention would hold every logit at once
                return _own_kernel(attention)(attention, q, k, v, *rest, **options)
        finally:
            attention.config = ours

    def _note(self, attention: Any, q: Tensor, k: Tensor, mask: Any, options: Mapping[str, Any]) -> None:
        try:
            if k.shape[2] >= q.shape[2]:
                layer = self._layer_of[attention]
                now = _peaks(attention, q, k, mask, options)
                self.peaks[layer] = now.maximum(self.peaks.get(layer, now))
        except Exception as fault:  # a sharded pass that stopped here would leave the other processes waiting
            self.fault = fault


def _is_attention(module: nn.Module) -> bool:
    return "config" in vars(module) and "Attention" in type(module).__name__


def _own_kernel(attention: Any) -> Callable:
    """The function that the layer would have called. Each modeling file has an eager one of its own."""
    files = (sys.modules[cls.__module__] for cls in type(attention).__mro__)
    eager = next((file.eager_attention_forward for file in files if hasattr(file, "eager_attention_forward")), None)
    return ALL_ATTENTION_FUNCTIONS.get_interface(attention_kernel(attention.config), eager)


def _peaks(attention: Any, q: Tensor, k: Tensor, mask: Any, options: Mapping[str, Any]) -> Tensor:
    """The largest logit in size, and the largest once each query's logits are centered, which softmax can't feel."""
    batch_mask = BatchMask(visibility(attention, q, k, mask, options), queries=q.shape[2])
    scaling = options.get("scaling") or q.shape[-1] ** -0.5
    with torch.autocast(q.device.type, enabled=False):  # beside an offset of thousands, bf16 counts in 16s
        ranges = AttentionInputs(q.float(), k.float(), scaling, batch_mask).logit_ranges()
    if softcap := options.get("softcap"):
        ranges = (ranges / softcap).tanh() * softcap
    low, high = ranges
    peaks = torch.stack([ranges.abs().max(), (high - low).max() / 2])
    return peaks.nan_to_num(nan=math.inf, posinf=math.inf)
