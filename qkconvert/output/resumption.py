"""What was carried from a training checkpoint, and how to resume, in words."""

import json
import os
from pathlib import Path

from ..results.record import Report
from ..results.resumption import FrameworkSettings, Resumption
from .manifest import MODEL_ALONE

_NEEDS_LAUNCHER = "# Leave the model as it is, to keep the reference, and put `qkconvert watch --rescue --` first."


def resume_instructions(resume: Resumption, settings: FrameworkSettings | None = None) -> list[str]:
    """In a framework's own keys where there are any, and in Python where that may be what the user has."""
    heading = "To continue training:" if resume.resumes else "To start a new run from it, with a warm-up:"
    if settings is None:
        return _block(heading, resume.script)
    lines = [f"{key}: {_as_yaml(value)}" for key, value in settings.changes.items()]
    lines += [f"# Delete these, if you have them: {', '.join(settings.deleted)}"] if settings.deleted else []
    lines.append(
        _NEEDS_LAUNCHER
        if settings.needs_launcher
        else "# To see the logits, put `qkconvert watch --` before your command."
    )
    instructions = _block(f"To continue in {settings.framework}, set these keys or flags, and keep the rest:", lines)
    return instructions + (_block("Or, in a script of your own:", resume.script) if settings.may_be_a_script else [])


def _as_yaml(value: str | bool | float) -> str:
    """YAML reads 1e-05 as a word."""
    return f"{value:.2e}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _block(heading: str, lines: list[str]) -> list[str]:
    return ["", heading, "", *(f"    {line}" for line in lines)]


def what_it_is(out: str | os.PathLike[str], report: Report) -> str:
    """A sentence for an output that is not safe to upload whole."""
    if not (report.resume and report.resume.resumes):
        return ""
    return f"It is a checkpoint, with the run's state and logs. To upload the model, take {Path(out, MODEL_ALONE)}. "
