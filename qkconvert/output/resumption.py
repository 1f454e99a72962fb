"""What was carried from a training checkpoint, and how to resume, in words."""

from ..results.resumption import Resumption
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
