"""What a callback needs from transformers' Trainer, and isn't handed: the Trainer itself, its batch, its trackers."""

import copy
import inspect
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PrinterCallback, ProgressCallback, Trainer

from .parts import decoder, unwrapped
from .replay import Call


class Training(NamedTuple):
    trainer: Any
    resumed_from: Path | None


def calling_training() -> Training | None:
    """The `Trainer.train` that we are called from. A callback is told neither its Trainer nor the checkpoint."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if "resume_from_checkpoint" in frame.f_code.co_varnames and isinstance(frame.f_locals.get("self"), Trainer):
            folder = frame.f_locals["resume_from_checkpoint"]
            return Training(frame.f_locals["self"], Path(folder) if folder else None)
    return None


def log(trainer: Any, figures: dict[str, float], headline: str) -> None:
    """As `Trainer.log`, which would cancel this step's own log of the loss, and in TRL cut its averages short."""
    state, handler = trainer.state, copy.copy(trainer.callback_handler)
    state.log_history.append(figures | {"epoch": state.epoch, "step": state.global_step})
    for callback in trainer.callback_handler.callbacks:
        prints = isinstance(callback, PrinterCallback | ProgressCallback)
        shown = {headline: figures[headline]} if prints else figures
        handler.callbacks = [callback]
        handler.on_log(trainer.args, state, copy.copy(trainer.control), shown | {"epoch": state.epoch})


class NextCall:
    """Catches the arguments of the next training pass. Its hooks are gone before any compiled code runs."""

    def __init__(self, model: nn.Module) -> None:
        self.call: Call | None = None
        entrances = {model, unwrapped(model), decoder(model)}  # a fused loss calls the decoder alone
        self._hooks = [
            module.register_forward_pre_hook(self._catch, with_kwargs=True, prepend=True) for module in entrances
        ]

    @torch.compiler.disable
    def _catch(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():  # not sampling, nor a reference model's pass
            self.call = Call(module, args, dict(kwargs))
            self.cancel()

    def cancel(self) -> None:
        for hook in self._hooks:
            hook.remove()
