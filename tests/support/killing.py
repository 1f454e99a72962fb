"""Run a verb in a child process that is killed without warning."""

import multiprocessing
import os
import signal
import sys

import qkconvert
from qkconvert.engine import walk

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["qkconvert.verbs.convert", "qkconvert.verbs.heal", "transformers.models.llama.modeling_llama"]
)
_PACKAGE = os.path.dirname(qkconvert.__file__)  # noqa: PTH120


def _child(calls, kill_at, verb, arguments, options):
    def count(frame, event, argument):
        if frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_code.co_name[0] != "<":
            calls.value += 1
            if calls.value == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    walk.SECONDS_PER_BYTE_SAVED = 0  # or the clock would decide the count
    function = getattr(qkconvert, verb)
    sys.settrace(count)
    function(*arguments, **options)


def run(verb, *arguments, kill_at=None, **options):
    """Time is counted in calls of the package's functions, so that a seed names a moment. Returns that count."""
    calls = _CONTEXT.RawValue("q", 0)
    process = _CONTEXT.Process(target=_child, args=(calls, kill_at, verb, arguments, options))
    process.start()
    process.join()
    assert process.exitcode == (-signal.SIGKILL if kill_at else 0)
    return calls.value
