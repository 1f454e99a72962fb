"""Catch the batch of the Trainer's next pass, which a callback isn't handed."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from .parts import decoder, device_of, is_sharded, unwrapped
from .replay import Call


class NextCall:
    """The first call with gradients that is given the model's own inputs.

    That is usually the outermost. But a trainer may call the decoder alone, or pass other things through the wrapper.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._call: Call | None = None
        self._hooks = [model.register_forward_pre_hook(self._at_outermost, with_kwargs=True, prepend=True)]
        for inner in {unwrapped(model), decoder(model)} - {model}:
            self._hooks.append(inner.register_forward_pre_hook(self._at_inner, with_kwargs=True, prepend=True))

    @property
    def call(self) -> Call | None:
        """As it was made, if there has been one."""
        return self._call

    def take(self) -> Call | None:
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
            self._call = Call(module, args, dict(kwargs), _autocast_in_force(module))
            self._remove_hooks()  # before any compiled code runs

    def _at_inner(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            self._at_outermost(module, args, kwargs)

    def _through_the_root(self, call: Call) -> Call:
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
