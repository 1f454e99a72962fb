"""Print a result to stdout: the few figures that decide it, the next step, and last of all its verdict."""

import json
import sys
from collections.abc import Sequence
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
from .resumption import resume_instructions
from .reversion import reversion_notes, reversion_rows
from .tables import (
    Rows,
    cap_rows,
    change_rows,
    choice_rows,
    fidelity_rows,
    history_rows,
    plan_rows,
    resume_rows,
    runtime_rows,
    sameness_row,
    summary_rows,
    verification_rows,
)

Shown = Plan | Report | Reversion | Verification | Inspection


def show(result: Shown, out: str, verbose: bool) -> None:
    if isinstance(result, Inspection) and result.history:
        _print_table(history_rows(result), has_header=True)
        print()
    _print_table(_all_rows(result) if verbose else _main_rows(result))
    if isinstance(result, Report | Reversion) and result.passed is not False:
        print(*map(printable, _next_step(result, out)), sep="\n")
    sys.stdout.flush()  # or a log would have what follows on stderr first
    if isinstance(result, Inspection):
        command = result.diagnosis and result.diagnosis.next_command
        print(printable(result.verdict + (f"\n\n    {command}" if command else "")))
    elif isinstance(result, Rescue):
        print(f"\n{printable(result.verdict)}")
    elif not isinstance(result, Plan):
        _say_failures(result)
        if result.passed is not False:
            print(f"\n{_verdict(result)}")


def show_json(result: Shown, out: Path) -> None:
    """A report is printed as it was saved, with its list of files."""
    is_saved = isinstance(result, Report | Reversion) and not isinstance(result, Rescue)
    content = read_json(out / RECORD_FILE) if is_saved else result.model_dump(mode="json")
    if isinstance(result, Report) and result.resume:  # its lines need the real path
        content["resume"] = result.resume.model_dump(mode="json")
    print(json.dumps(content, indent=2), flush=True)
    if isinstance(result, Rescue):
        say(result.verdict)
    elif isinstance(result, Checked | Reversion):
        _say_failures(result)


def _say_failures(result: Checked | Reversion) -> None:
    for failure in result.failures():
        say(f"Failed: {failure}", style="red")


def _verdict(result: Checked | Reversion) -> str:
    """For a result that didn't fail. It names the worst of the figures that are held to the limit."""
    fidelity = result.fidelity
    title = result.title if isinstance(result, Reversion) else fidelity.measure.title
    where = " at long range" if fidelity.worst_error > fidelity.error else ""
    error = f"{title} is {fidelity.worst_error:.4f}{where}"
    if result.max_kl is None:
        return f"Not judged: {error}, and there is no limit unless you give --max-kl one."
    return f"Passed: {error}, within the limit of {result.max_kl:g}."


def _next_step(result: Report | Reversion, out: str) -> list[str]:
    if isinstance(result, Reversion):
        return ["", f"Serve or export {out} as you would its source."]
    if result.resume:
        return resume_instructions(result.resume, result.settings if isinstance(result, Rescue) else None)
    return ["", f"Load {out} with from_pretrained and an Auto class, such as AutoModelForCausalLM, and train on."]


def _main_rows(result: Shown) -> Rows:
    if isinstance(result, Plan):
        return plan_rows(result)
    if isinstance(result, Inspection):
        return cap_rows(result) if result.recommended_cap else []
    if isinstance(result, Rescue):
        return choice_rows(result.diagnosis, result.learning_rate)
    if isinstance(result, Reversion):
        return [sameness_row(result.fidelity, "normed model"), *reversion_notes(result)]
    rows = summary_rows(result)
    return rows + (resume_rows(result.resume) if isinstance(result, Report) else change_rows(result))


def _all_rows(result: Shown) -> Rows:
    if isinstance(result, Plan):
        return plan_rows(result) + runtime_rows(result)
    if isinstance(result, Inspection):
        return cap_rows(result)
    if isinstance(result, Reversion):
        return reversion_rows(result)
    if isinstance(result, Verification):
        return verification_rows(result)
    choice = choice_rows(result.diagnosis, result.learning_rate) if isinstance(result, Rescue) else []
    return choice + fidelity_rows(result) + resume_rows(result.resume)


def _print_table(rows: Sequence[Sequence[str]], has_header: bool = False) -> None:
    if not rows:
        return
    titles = rows[0] if has_header else ["", ""]
    columns = [Column(title, overflow="fold", no_wrap=not index) for index, title in enumerate(titles)]
    table = Table(*columns, show_header=has_header, box=None, pad_edge=False)
    for label, *values in rows[has_header:]:
        table.add_row(Text(printable(label), "bold"), *(Text(printable(value)) for value in values))
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # a log or a pipe gets each row on one line
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
