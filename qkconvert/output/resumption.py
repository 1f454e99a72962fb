"""What was carried from a training checkpoint, and how to resume, in words."""

import os
from pathlib import Path

from ..results.record import Report
from ..results.resumption import Resumption
from .manifest import MODEL_ALONE
from .tables import Rows


def resume_rows(resume: Resumption | None) -> Rows:
    if resume is None:
        return []
    label = f"Carried from step {resume.step:,}" if resume.step else "Carried"
    rows = [(label, ", ".join(resume.carried) or "nothing: the output is the model alone")]
    return rows + [("Lost", f"{lost.what}: {lost.cause}") for lost in resume.lost]


def resume_instructions(resume: Resumption) -> list[str]:
    heading = "To continue training:" if resume.resumes else "To start a new run from it, with a warm-up:"
    return ["", heading, "", *(f"    {line}" for line in resume.script)]


def what_it_is(out: str | os.PathLike[str], report: Report) -> str:
    """A sentence for an output that is not safe to upload whole."""
    if not (report.resume and report.resume.resumes):
        return ""
    return f"It is a checkpoint, with the run's state and logs. To upload the model, take {Path(out, MODEL_ALONE)}. "
