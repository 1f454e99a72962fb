"""Look into a run's checkpoints, and keep those from before a rescue."""

import itertools
import os
from pathlib import Path
from typing import Any

from transformers.trainer_utils import sort_checkpoints

from ..checkpoint.inventory import Inventory
from ..checkpoint.weights import stored_weights
from ..errors import InputError
from ..location import locate
from ..logits import RESCUE_CEILING

BEFORE_RESCUE = "_before-rescue"  # in output_dir. save_total_limit doesn't look there, and push_to_hub skips "_*"


def stored_names(folder: Path) -> set[str]:
    """The names of a checkpoint's weights. There are none for an adapter, or for a folder that can't be read."""
    if not folder.is_dir():
        return set()
    try:
        return set(stored_weights(Inventory(locate(folder)), name_of=str).tensors)
    except InputError:
        return set()


class EarlierCheckpoints:
    """Moves aside what `save_total_limit` would delete of a run as it was before its first rescue.

    A move is whole or undone, and costs no disk. A link would be no backup, since the Trainer rewrites files in place.
    """

    def __init__(self, args: Any) -> None:
        self._args, self._limit = args, args.save_total_limit
        self._spared: set[Path] = set()

    def spare(self, state: Any, best: str | None = None) -> None:
        """After later rescues only the `best` is added, so that a run that is rescued often doesn't fill its disk."""
        first_rescue = next((entry["step"] for entry in state.log_history if RESCUE_CEILING in entry), None)
        if first_rescue is None or not (self._limit and self._args.should_save):
            return
        for folder in self._oldest_first():
            if int(folder.name.rpartition("-")[2]) < first_rescue or (best and folder == Path(best)):
                self._spared.add(folder)
        if self._spared:
            self.hold()

    def hold(self) -> None:
        """Keep the Trainer from deleting any, until `after_save` finds none left to spare."""
        self._args.save_total_limit = None

    def after_save(self) -> None:
        if self._spared:
            for folder in self._spared.intersection(self._oldest_first()[: -self._limit]):
                set_aside(folder)
        self._spared = {folder for folder in self._spared if folder.exists()}
        if not self._spared:
            self.release()

    def release(self) -> None:
        """Leave the tidying to the Trainer again."""
        self._args.save_total_limit = self._limit

    def _oldest_first(self) -> list[Path]:
        return list(map(Path, sort_checkpoints(self._args.output_dir)))


def set_aside(checkpoint: Path) -> None:
    """A run that was rolled back may come to the same step again, so nothing there is ever replaced."""
    kept = checkpoint.parent / BEFORE_RESCUE
    kept.mkdir(exist_ok=True)
    names = itertools.chain([checkpoint.name], (f"{checkpoint.name}.{count}" for count in itertools.count(2)))
    checkpoint.rename(next(kept / name for name in names if not os.path.lexists(kept / name)))


def forget_best(state: Any) -> None:
    """`load_best_model_at_end` would put the old q and k under the new norms."""
    state.best_metric = state.best_global_step = state.best_model_checkpoint = None
