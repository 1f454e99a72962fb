"""Run a batch through the model once more, to see the q and k that each layer hands to its attention function.

Listening to the training pass itself would be cheaper, but a compiled one would skip the listener or be compiled anew.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import AttentionInterface

from .logits import peaks
from .masks import visibility
from .parts import decoder, largest_of_all_processes, unwrapped

_SHARDERS = ("torch.distributed.fsdp", "deepspeed", "torch_xla")


class Call(NamedTuple):
    """One forward pass."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class Peak(NamedTuple):
    raw: float
    centred: float


def layer_peaks(call: Call) -> dict[int, Peak]:
    """For each layer that has softmax attention, over the batches of all processes."""
    module = _without_replication(call.module)
    with _aside_from_training(module), _skipping_the_head(module), _listening(decoder(module)) as found:
        module(*call.args, **call.kwargs)
    if not found:
        return {}
    layers, device = sorted(found), next(iter(found.values())).device
    values = largest_of_all_processes(torch.stack([found[layer].to(device) for layer in layers]))
    return {layer: Peak(*pair) for layer, pair in zip(layers, values.tolist(), strict=True)}


def _without_replication(model: nn.Module) -> nn.Module:
    """A pass through DDP would change when it next synchronizes."""
    replicating = nn.DataParallel, nn.parallel.DistributedDataParallel
    return next((module.module for module in model.modules() if isinstance(module, replicating)), model)


class _DecoderDone(Exception):
    pass


@contextmanager
def _skipping_the_head(model: nn.Module) -> Iterator[None]:
    """The vocabulary's logits can cost as much as the layers. But a sharded pass must end, to keep its books."""

    def stop(*_: Any) -> None:
        raise _DecoderDone

    with ExitStack() as stack, suppress(_DecoderDone):
        if not any(cls.__module__.startswith(_SHARDERS) for module in model.modules() for cls in type(module).__mro__):
            stack.enter_context(decoder(model).register_forward_hook(stop))
        yield


@contextmanager
def _aside_from_training(model: nn.Module) -> Iterator[None]:
    """No gradients, no compiling, and no dropout, which would move the random state."""
    modes = {module: module.training for module in model.modules()}
    with_head = {unwrapped(model)} - {decoder(model)}  # out of training, a fused loss would hold all of its logits
    try:
        for module in modes.keys() - with_head:
            module.training = False
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.clear_autocast_cache()  # casts made without gradients must not serve the next step
        for module, training in modes.items():
            module.training = training
            if isinstance(module, FSDPModule):  # only a backward pass would put its gathered weights away
                module.reshard()


@contextmanager
def _listening(decoder: nn.Module) -> Iterator[dict[int, Tensor]]:
    """Layers look their attention function up on each pass, after any norm and RoPE. So the model needs no hooks."""
    found: dict[int, Tensor] = {}
    watched, look_up = set(decoder.modules()), AttentionInterface.get_interface

    def listen(attend: Callable, attention: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
        if attention in watched and k.shape[2] >= q.shape[2]:
            visible = visibility(attention, q, k, rest[0] if rest else options.get("attention_mask"), options)
            now = peaks(q, k, visible, options.get("scaling") or q.shape[-1] ** -0.5, options.get("softcap"))
            layer = getattr(attention, "layer_idx", None)
            layer = len(found) if layer is None else layer
            found[layer] = now.maximum(found.get(layer, now))
        with torch.compiler.set_stance("default"):  # uncompiled, flex attention would hold every logit at once
            return attend(attention, q, k, v, *rest, **options)

    AttentionInterface.get_interface = lambda *args, **kwargs: partial(listen, look_up(*args, **kwargs))
    try:
        yield found
    finally:
        AttentionInterface.get_interface = look_up
