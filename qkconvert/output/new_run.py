"""The folder in which a rescued run goes on: its first checkpoint, and the model that its script names."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

from ..checkpoint.run import Run, SavedStep
from .manifest import MODEL_ALONE

_MODEL_LINK = "model"


@dataclass(frozen=True)
class NewRun:
    path: Path
    place: PurePath  # of the checkpoint, within that

    @classmethod
    def mirroring(cls, path: Path, run: Run, saved: SavedStep) -> "NewRun":
        """The checkpoint keeps its name and its place, since a script may go by either."""
        if saved.inventory.parts.saved_by == "trainer":  # it looks only for this name, and only in its output_dir
            return cls(
                path, PurePath(saved.name if saved.name.startswith("checkpoint-") else f"checkpoint-{saved.step}")
            )
        if saved.name in (_MODEL_LINK, MODEL_ALONE):
            return cls(path, PurePath(f"checkpoint-{saved.step}"))
        return cls(path, PurePath(saved.name) if run.named else saved.path.relative_to(run.path))

    @property
    def checkpoint(self) -> Path:
        return self.path / self.place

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
