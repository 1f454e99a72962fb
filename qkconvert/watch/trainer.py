"""What a callback needs from transformers' Trainer, and isn't handed: its trackers, and where it resumes from."""

import copy
import inspect
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PrinterCallback, ProgressCallback, Trainer


class Training(NamedTuple):
    trainer: Any
    resumed_from: Path | None


def calling_training() -> Training | None:
    """The `Trainer.train` that we are called from. Only the stack tells, since no event is given either of these."""
    frame = inspect.currentframe()
    while frame is not None:
        if "resume_from_checkpoint" in frame.f_code.co_varnames and isinstance(frame.f_locals.get("self"), Trainer):
            folder = frame.f_locals["resume_from_checkpoint"]
            return Training(frame.f_locals["self"], Path(folder) if folder else None)
        frame = frame.f_back
    return None


def log(trainer: Any, figures: dict[str, float]) -> None:
    """Send figures to the history and the trackers, and print only the first.

    `Trainer.log` would cancel this step's own log of the loss, and in TRL cut its averages short.
    """
    state = trainer.state
    state.log_history.append(figures | {"epoch": state.epoch, "step": state.global_step})
    headline = dict(list(figures.items())[:1])
    handler = copy.copy(trainer.callback_handler)
    for callback in trainer.callback_handler.callbacks:
        shown = headline if isinstance(callback, PrinterCallback | ProgressCallback) else figures
        handler.callbacks = [callback]
        handler.on_log(trainer.args, state, copy.copy(trainer.control), shown | {"epoch": state.epoch})
