"""Print a result to stdout."""

import json
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..files import read_json
from ..progress import printable
from ..results.inspection import Inspection
from ..results.plan import Plan
from ..results.record import RECORD_FILE, Report, short
from ..results.verification import Verification
from .resumption import resume_instructions, resume_rows
from .tables import Rows, cap_rows, fidelity_rows, plan_rows


def show(result: Plan | Report | Verification | Inspection, as_json: bool, out: Path | None = None) -> None:
    if as_json:  # a report is printed as it was saved, with its list of files
        saved = read_json(out / RECORD_FILE) if out and isinstance(result, Report) else None
        if saved and isinstance(result, Report) and result.resume:  # its lines need the real path
            saved["resume"] = result.resume.model_dump(mode="json")
        print(json.dumps(saved or result.model_dump(mode="json"), indent=2))
        return
    table = Table(
        Column(style="bold", no_wrap=True), Column(overflow="fold"), show_header=False, box=None, pad_edge=False
    )
    for label, value in _rows(result):
        table.add_row(Text(printable(label)), Text(printable(value)))
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # a log or a pipe gets each row on one line
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
    if isinstance(result, Report) and result.resume:  # outside the table, which would fold them
        print(*map(printable, resume_instructions(result.resume)), sep="\n")


def _rows(result: Plan | Report | Verification | Inspection) -> Rows:
    if isinstance(result, Plan):
        return plan_rows(result)
    if isinstance(result, Inspection):
        peaks = (f"{short(max(map(max, m.peak_logit)))} at {m.step or m.model}" for m in result.history)
        history = [("Peak logit", ", ".join(peaks))] if result.history else []
        return [("Verdict", result.verdict), *history, *cap_rows(result)]
    if isinstance(result, Report):
        return fidelity_rows(result) + resume_rows(result.resume)
    return [
        *fidelity_rows(result),
        ("Source's own bf16 noise", f"{result.bf16_noise_kl:.4f}"),
        ("KL by kind", ", ".join(f"{kind} {kl:.4f}" for kind, kl in result.kl_by_kind.items())),
        ("KL by position", ", ".join(f"{span}: {kl:.4f}" for span, kl in result.kl_by_position.items())),
        *(("Worst tokens" * (i == 0), f"{t.kl:.3f} after {t.context!r}") for i, t in enumerate(result.worst_tokens)),
        ("Tokenizer", f"differs in {result.tokenizer_difference}" if result.tokenizer_difference else "the same"),
        ("Other tensors", f"{len(result.changed_tensors)} changed" if result.changed_tensors else "unchanged"),
    ]
