"""The folder in which a rescued run goes on: its first checkpoint, and the model that its script names."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .manifest import MODEL_ALONE

_MODEL_LINK = "model"


@dataclass(frozen=True)
class NewRun:
    path: Path
    step: int

    @property
    def checkpoint(self) -> Path:
        return self.path / f"checkpoint-{self.step}"

    @property
    def model_files(self) -> Path:
        """save_total_limit will delete the checkpoint, and the script must still find its model on a later start."""
        return self.path / MODEL_ALONE

    @property
    def model(self) -> Path:
        """A link to those, which push_to_hub doesn't follow. A mounted bucket has no links."""
        link = self.path / _MODEL_LINK
        return link if link.is_symlink() else self.model_files

    def link_model(self) -> None:
        with suppress(OSError):
            (self.path / _MODEL_LINK).symlink_to(MODEL_ALONE, target_is_directory=True)
