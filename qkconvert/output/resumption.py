"""What was carried from a training checkpoint, and how to resume, in words."""

from ..results.resumption import Resumption
from .tables import Rows


def resume_rows(resume: Resumption | None) -> Rows:
    if resume is None:
        return []
    return [
        (f"Carried from step {resume.step:,}" if resume.step else "Carried", ", ".join(resume.carried) or "nothing")
    ]


def resume_instructions(resume: Resumption) -> list[str]:
    return ["", "To continue training:", "", *(f"    {line}" for line in resume.script)]
