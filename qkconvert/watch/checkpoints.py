"""Look into a run's checkpoints, and keep those from before a rescue."""

import os
import shutil
from pathlib import Path
from typing import Any

from transformers.trainer_utils import sort_checkpoints

from ..checkpoint.location import locate
from ..checkpoint.weights import Weights
from ..errors import InputError
from .trigger import RESCUE_CEILING

BEFORE_RESCUE = "before-rescue"  # a folder in output_dir, where save_total_limit doesn't look


def stored_names(folder: Path) -> set[str]:
    """The names of a checkpoint's weights. There are none for an adapter, or for a folder that can't be read."""
    if not folder.is_dir():
        return set()
    try:
        return set(Weights(locate(folder), name_of=str).entries)
    except InputError:
        return set()


def keep_checkpoints(args: Any, state: Any) -> None:
    """Put the checkpoints out of reach of `save_total_limit`. They stay where they are too, for a restart to find.

    After the first rescue only the best is added, so that a run that is rescued often doesn't fill its disk.
    """
    if not (args.save_total_limit and args.should_save):
        return
    kept = Path(args.output_dir, BEFORE_RESCUE)
    was_rescued = any(RESCUE_CEILING in entry for entry in state.log_history)
    folders = [state.best_model_checkpoint] if was_rescued else sort_checkpoints(args.output_dir)
    for folder in map(Path, filter(None, folders)):
        if folder.is_dir() and not (kept / folder.name).exists():
            shutil.copytree(folder, kept / folder.name, copy_function=_link_or_copy)


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # a mounted bucket has no hard links
        shutil.copy2(source, destination)


def forget_best(state: Any) -> None:
    """`load_best_model_at_end` would put the old q and k under the new norms."""
    state.best_metric = state.best_global_step = state.best_model_checkpoint = None
