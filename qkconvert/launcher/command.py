"""Run the user's command, and run it again each time that a sharded run stops for its rescue."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line
from ..options import EXIT_CHECK_FAILED, EXIT_RESTART
from ..progress import say
from . import sweeper
from .journal import STOPS, VARIABLE, Journal

MOST_RESTARTS = 3
_HOOK = Path(__file__).with_name("hook")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")
_PASSED_ON = (*_FROM_THE_KEYBOARD, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def watch(command: Sequence[str], every: int, rescue: bool) -> int:
    """Returns the exit code, which is negative if a signal ended the command."""
    if every < 1:
        raise InputError(f"--every can't be {every}.", "Give a number of optimizer steps, 1 or more.")
    with _journal(every, rescue) as journal:
        for restarts in range(MOST_RESTARTS + 1):
            stops = len(_stops(journal))
            code, was_signalled = _run(command, journal)
            sweeper.sweep(journal)
            # Not by the exit code, which a shell script around the training may have lost.
            if was_signalled or len(_stops(journal)) == stops or not journal.is_stopped():
                return _with_last_words(code, journal)
            checkpoint = journal.checkpoint_to_resume()
            if checkpoint is None or restarts == MOST_RESTARTS:
                break
            say(f"Starting the command again, from {checkpoint}.")
        say(f"The run was rescued, and must be started again. Have it resume from {journal.details('saved')[-1]}.")
        return EXIT_RESTART


def _stops(journal: Journal) -> list[str]:
    return journal.details(*STOPS)


@contextmanager
def _journal(every: int, rescue: bool) -> Iterator[Journal]:
    journal = Journal(str(Path(tempfile.mkdtemp(prefix="qkconvert-watch-"), "events")), every, rescue)
    command = [sys.executable, "-m", sweeper.__name__, journal.as_variable()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield journal


def _run(command: Sequence[str], journal: Journal) -> tuple[int, bool]:
    """Its exit code, and whether it was told to end."""
    path = os.pathsep.join(filter(None, [str(_HOOK), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {VARIABLE: journal.as_variable(), "PYTHONPATH": path}
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        cause = f"Can't start {command[0]}: {first_line(error)}."
        raise InputError(cause, "Put the command that you train with after --.") from error
    received = []

    def pass_on(number: int, frame: Any) -> None:
        received.append(number)
        if signal.Signals(number).name not in _FROM_THE_KEYBOARD or not _has_the_keyboard():  # or it has it already
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        return child.wait(), bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _has_the_keyboard() -> bool:
    with suppress(OSError), Path("/dev/tty").open() as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _with_last_words(code: int, journal: Journal) -> int:
    """A run that was to be guarded, and never was, must not look like a success."""
    if journal.details("measured"):
        if causes := journal.details("not armed"):
            say(f"The run was watched, but could not have been rescued. {causes[0]}.", style="yellow")
        return code
    if causes := journal.details("not attached", "not measured"):
        say(f"Nothing was watched: {causes[0]}.", style="red")
    elif not journal.details("attached"):
        say("Nothing was watched: the command started no transformers Trainer.", style="red")
    else:
        say(f"Nothing was measured: the run ended before a step that --every {journal.every} measures.", style="yellow")
        return code
    return EXIT_CHECK_FAILED if journal.rescue and code == 0 else code
