"""Everything said on stderr while work is under way. Text is never read as markup."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

_LOG_INTERVAL_S = 10
_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a checkpoint can't drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def say(text: str, style: str | None = None) -> None:
    _console.print(printable(text), style=style)


def warn(text: str) -> None:
    say(f"Warning: {text}", style="yellow")


@contextmanager
def progress(title: str, total: int, done: int = 0, visible: bool = True) -> Iterator[Callable[..., None]]:
    """Yield `advance(detail="")`. A terminal gets a bar, and a log an occasional line; both give the time left."""
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    can_redraw = find_spec("ipywidgets") is not None if _console.is_jupyter else _console.is_terminal
    live = visible and total > done and can_redraw
    started = logged = time.monotonic()
    count = done

    def advance(detail: str = "") -> None:
        nonlocal count, logged
        count, now = count + 1, time.monotonic()
        left = timedelta(seconds=round((now - started) / (count - done) * (total - count)))
        status = f"{detail}  {left} left".strip()
        bar.update(task, completed=count, description=status)
        if visible and not live and (now - logged > _LOG_INTERVAL_S or count in (done + 1, total)):
            logged = now
            say(f"{title} {count}/{total}  {status}")

    with Progress(*columns, console=_console, disable=not live, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield advance
