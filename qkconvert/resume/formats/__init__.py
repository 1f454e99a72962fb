"""The ways in which training state is saved. A format knows where the tensors lie, and nothing of optimizers."""

from pathlib import Path
from typing import Protocol

from ...checkpoint.training_state import TrainingState


class Format(Protocol):
    """The training state of one checkpoint, with a way in and a way out."""

    def read(self) -> TrainingState:
        """Return the source's state, with its tensors still on disk, or raise `CannotCarry`."""

    def write(self, state: TrainingState, folder: Path) -> None:
        """Save the converted model's state in `folder`, as the source's was saved. Call `read` first."""
