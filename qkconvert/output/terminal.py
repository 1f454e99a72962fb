"""Print a result to stdout."""

import json
import sys
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..files import read_json
from ..progress import printable, say
from ..results.inspection import Inspection
from ..results.plan import Plan
from ..results.record import RECORD_FILE, Checked, Report
from ..results.rescue import Rescue
from ..results.reversion import Reversion
from ..results.verification import Verification
from .resumption import resume_instructions, resume_rows
from .reversion import reversion_rows, reversion_verdict
from .tables import Rows, fidelity_rows, inspection_rows, plan_rows, verdict_line, verification_rows

Shown = Plan | Report | Reversion | Verification | Inspection


def show(result: Shown, as_json: bool, out: Path | None = None) -> None:
    """The last line says whether the check passed."""
    if isinstance(result, Rescue):
        _show_rescue(result, as_json)
        return
    if as_json:  # a report is printed as it was saved, with its list of files
        saved = read_json(out / RECORD_FILE) if out and isinstance(result, Report | Reversion) else None
        if saved and isinstance(result, Report) and result.resume:  # its lines need the real path
            saved["resume"] = result.resume.model_dump(mode="json")
        print(json.dumps(saved or result.model_dump(mode="json"), indent=2), flush=True)
    else:
        _print_table(result)
    if not isinstance(result, Checked | Reversion):
        return
    for failure in result.failures():
        say(f"Failed: {failure}", style="red")
    if result.passed is not False and not as_json:
        print(f"\n{reversion_verdict(result) if isinstance(result, Reversion) else verdict_line(result)}")


def _show_rescue(result: Rescue, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.model_dump(mode="json"), indent=2), flush=True)
        say(result.verdict)
    else:
        _print_table(result)
        print(f"\n{printable(result.verdict)}")


def _print_table(result: Shown) -> None:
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
        settings = result.settings if isinstance(result, Rescue) else None
        print(*map(printable, resume_instructions(result.resume, settings)), sep="\n")
    sys.stdout.flush()  # or a log would have what follows on stderr first


def _rows(result: Shown) -> Rows:
    if isinstance(result, Plan):
        return plan_rows(result)
    if isinstance(result, Reversion):
        return reversion_rows(result)
    if isinstance(result, Inspection):
        return inspection_rows(result)
    if isinstance(result, Report):
        return fidelity_rows(result) + resume_rows(result.resume)
    return verification_rows(result)
