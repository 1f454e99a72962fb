"""What a staged run is doing, recorded in the open, so that a later run can tell whether to carry on from it."""

from typing import Any

from .. import __version__
from ..results.base import Result

FORMAT_VERSION = 2  # version 1 kept only a digest


class Job(Result):
    format_version: int = FORMAT_VERSION
    release: str = __version__
    heals: bool  # healing takes hours and saves its own text and recipe, so it outlives an upgrade
    models: dict[str, Any]
    asked: dict[str, Any]  # what the user gave
    resolved: dict[str, Any]  # what this release made of that

    def change_from(self, saved: "Job") -> str | None:
        """What makes the saved progress void, if anything."""
        if self.heals != saved.heals:
            return "the command"
        if self.release != saved.release and not self.heals:
            return "qkconvert's version"
        mine, theirs = (job.model_dump(mode="json") for job in (self, saved))
        for part in ("models", "resolved" if self.release == saved.release else "asked"):
            for key in mine[part] | theirs[part]:
                if mine[part].get(key) != theirs[part].get(key):
                    return f"the {key}"
        return None
