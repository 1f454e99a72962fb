"""End every process that a command has left behind, even if the launcher itself is killed.

Run as a module, it waits for the launcher's end, which closes its input.
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from .journal import VARIABLE, Journal

_GRACE_S = 10


def sweep(journal: Journal) -> None:
    """They are known by the variable that they inherit, since torchrun's workers leave the process group."""
    for end in (psutil.Process.terminate, psutil.Process.kill):
        found = psutil.process_iter(["environ"])
        left = [each for each in found if (each.info["environ"] or {}).get(VARIABLE) == journal.as_variable()]
        for process in left:
            with suppress(psutil.Error):
                end(process)
        if not psutil.wait_procs(left, _GRACE_S)[1]:
            return


if __name__ == "__main__":
    watched = Journal(**json.loads(sys.argv[1]))
    sys.stdin.read()
    sweep(watched)
    shutil.rmtree(Path(watched.path).parent, ignore_errors=True)
