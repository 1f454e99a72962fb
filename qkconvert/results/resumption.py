"""What became of a training checkpoint's state."""

from typing import Literal

from .base import Result

SavedBy = Literal["trainer", "accelerate", "script"]


class Resumption(Result):
    """What was carried over from a training run's checkpoint."""

    saved_by: SavedBy
    step: int | None  # only transformers' Trainer records it
    carried: list[str]
    script: list[str]  # the lines that the training script now needs
