"""Split a conversion's time into phases, by timing the function that does each."""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from qkconvert.engine.activations import Activations
from qkconvert.engine.fitting import LayerFit
from qkconvert.engine.model import Model
from qkconvert.engine.overlap import Overlap
from qkconvert.engine.selfcheck import SelfCheck
from qkconvert.output import staging

# A call within another phase counts for the outer one.
PHASES = {
    "reading layers": [(Model, "layer")],
    "fitting": [(LayerFit, "fit")],
    "calibration pass": [(Activations, "advance")],
    "self-check": [(SelfCheck, "step"), (SelfCheck, "finish")],
    "waiting for the writer": [(Overlap, "finish")],
    "checksums and flush": [(staging, "_publish")],
}


@contextmanager
def timed_phases(device):
    """Yields the seconds by phase, which are complete once the block ends."""
    seconds, running = Counter(), []

    def now():
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return time.monotonic()

    def timed(phase, function):
        def call(*args, **kwargs):
            if running:
                return function(*args, **kwargs)
            running.append(now())
            try:
                return function(*args, **kwargs)
            finally:
                seconds[phase] += now() - running.pop()

        return call

    with ExitStack() as patches:
        for phase, functions in PHASES.items():
            for owner, name in functions:
                patches.enter_context(mock.patch.object(owner, name, timed(phase, getattr(owner, name))))
        started = now()
        yield seconds
        seconds["the rest"] = now() - started - seconds.total()
