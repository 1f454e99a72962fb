"""The ways in which training state is saved. A format knows where the tensors lie, and nothing of optimizers.

saves.py takes every state_dict in a torch.save file or a distributed checkpoint. A `Format` has files of its own.
"""

from pathlib import Path
from typing import Protocol

from ...checkpoint.training_state import TrainingState
from ...results.resumption import Part


class Format(Protocol):
    """A trainer's own files for its optimizers, with a way in and a way out. Call `read` first."""

    def read(self) -> TrainingState:
        """Return the source's state, with its tensors still on disk, or raise `CannotCarry` or `InputError`."""

    def write(self, state: TrainingState, folder: Path) -> None:
        """Save the converted model's state in `folder`, as the source's was saved."""

    def parts(self) -> set[Part]:
        """What its files carry beside the optimizers, such as the schedule."""

    @property
    def step(self) -> int | None:
        """The step that its files state, if any."""

    @property
    def disk_bytes(self) -> int:
        """What `write` needs."""
