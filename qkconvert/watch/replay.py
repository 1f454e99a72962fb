"""Run a batch through the model once more, to measure its attention logits.

Listening to the training pass itself would be cheaper, but a compiled one would skip the listener or be compiled anew.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from ..compat import recomputes_activations
from ..live.swapping import evaluating
from .listening import Listener
from .parts import decoder, device_of, is_sharded, is_true_anywhere, largest_of_all_processes, unwrapped

_UNSEEN = -1.0  # no peak is negative


class ModelCall(NamedTuple):
    """One forward pass."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    autocast: torch.autocast | None = None  # that it was made under


class Peak(NamedTuple):
    raw: float
    centered: float


class Measurement(NamedTuple):
    peaks: dict[int, Peak]  # for each layer that has softmax attention, over the batches of all processes
    fault: Exception | None  # what went wrong in this process


def measure(model: nn.Module, call: ModelCall | None) -> Measurement:
    """Every process must call this together. Whatever fails in one, they all reach the same collectives."""
    listener = Listener(decoder(model))
    sharded = is_sharded(model)
    if sharded and is_true_anywhere(call is None, device_of(model)):  # a sharded pass needs every process
        call = None
    if call:
        try:
            _replay(call, listener, sharded)
        except Exception as fault:
            listener.fault = fault

    values = torch.full((len(listener.layers), 2), _UNSEEN, dtype=torch.float32, device=device_of(model))
    for row, layer in zip(values, listener.layers, strict=True):
        if layer in listener.peaks and not listener.fault:
            row.copy_(listener.peaks[layer])
    peaks = map(Peak._make, largest_of_all_processes(values).tolist())
    seen = {layer: peak for layer, peak in zip(listener.layers, peaks, strict=True) if peak.raw != _UNSEEN}
    return Measurement(seen, listener.fault)


def _replay(call: ModelCall, listener: Listener, sharded: bool) -> None:
    model = _without_replication(call.module)
    with ExitStack() as stack:
        stack.enter_context(_masking_as_in_training(model))
        stack.enter_context(evaluating(model))
        if unwrapped(model) is not decoder(model):
            unwrapped(model).training = True  # out of training, a fused loss would hold all of its logits
        if call.autocast:
            stack.enter_context(call.autocast)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_resharding(model) if sharded else _skipping_the_head(model))
        stack.enter_context(listener.listening())
        model(*call.args, **call.kwargs)


def _without_replication(model: nn.Module) -> nn.Module:
    """A pass through DDP would change when it next synchronizes."""
    for module in model.modules():
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            return module.module
    return model


@contextmanager
def _masking_as_in_training(model: nn.Module) -> Iterator[None]:
    """Activation checkpointing turns the KV cache off, and only without a cache are packed documents kept apart."""

    def without_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"use_cache": False}

    with ExitStack() as stack:
        if model.training and recomputes_activations(model):
            stack.enter_context(decoder(model).register_forward_pre_hook(without_cache, with_kwargs=True))
        yield


class _DecoderDone(Exception):
    pass


@contextmanager
def _skipping_the_head(model: nn.Module) -> Iterator[None]:
    """The vocabulary's logits can cost as much as the layers."""

    def stop(*_: Any) -> None:
        raise _DecoderDone

    with decoder(model).register_forward_hook(stop), suppress(_DecoderDone):
        yield


@contextmanager
def _resharding(model: nn.Module) -> Iterator[None]:
    """Only a backward pass would put FSDP's gathered weights away."""
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    try:
        yield
    except Exception:
        if units and hasattr(units[0], "reset_iter_state"):  # older versions of torch lack it
            units[0].reset_iter_state()
        raise
    finally:
        for unit in units:
            unit.reshard()


class NextCall:
    """The first call with gradients that is given the model's own inputs.

    That is usually the outermost. But a trainer may call the decoder alone, or pass other things through the wrapper.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._call: ModelCall | None = None
        self._hooks = [model.register_forward_pre_hook(self._at_outermost, with_kwargs=True, prepend=True)]
        for inner in {unwrapped(model), decoder(model)} - {model}:
            self._hooks.append(inner.register_forward_pre_hook(self._at_inner, with_kwargs=True, prepend=True))

    @property
    def call(self) -> ModelCall | None:
        """As it was made, if there has been one."""
        return self._call

    def take(self) -> ModelCall | None:
        """Return the call, if there has been one, and stop waiting for it."""
        self._remove_hooks()
        call = self._call
        if call and call.module is decoder(self._model) and is_sharded(self._model):
            return self._through_the_root(call)
        return call

    @torch.compiler.disable
    def _at_outermost(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        has_inputs = any(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
        is_redirected = any(isinstance(value, nn.Module) for value in args)  # as TRL runs a loss inside the wrapper
        if has_inputs and not is_redirected and torch.is_grad_enabled():  # not sampling, nor a reference model's pass
            self._call = ModelCall(module, args, dict(kwargs), _autocast_in_force(module))
            self._remove_hooks()  # before any compiled code runs

    def _at_inner(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            self._at_outermost(module, args, kwargs)

    def _through_the_root(self, call: ModelCall) -> ModelCall:
        """The root gathers weights that the decoder needs. Its head has to run, but on one token only."""
        kwargs = dict(call.kwargs)
        if "logits_to_keep" in inspect.signature(unwrapped(self._model).forward).parameters:
            kwargs["logits_to_keep"] = 1
        return call._replace(module=self._model, kwargs=kwargs)

    def _remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _autocast_in_force(module: nn.Module) -> torch.autocast | None:
    device = device_of(module).type
    return torch.autocast(device, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
