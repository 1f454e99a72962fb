"""Give a Trainer its LogitWatch, in a process under `qkconvert watch`."""

import itertools
import sys
from typing import Any

from ..launcher.journal import Journal, tell_launcher
from .callback import LogitWatch

_TRAININGS = itertools.count()


def attach(trainer: Any, resume_from_checkpoint: Any) -> Any:
    """Returns what to resume from. After a rescue that is the run's last save, whatever its settings say."""
    journal = Journal.inherited()
    assert journal
    arguments = [argument for argument in sys.argv if not argument.startswith(("--local_rank", "--local-rank"))]
    tell_launcher("attached", f"{next(_TRAININGS)} of {arguments}")
    own = [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, LogitWatch)]
    if own:
        own[0].rescue |= journal.rescue
    else:
        trainer.add_callback(LogitWatch(journal.every, journal.rescue))
    return journal.checkpoint_to_resume() or resume_from_checkpoint
