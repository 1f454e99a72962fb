"""Real DeepSpeed trains, its checkpoint is converted, and it resumes. resumed_deepspeed.py has the runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from resumed_deepspeed import RUNS

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def launch(folder, ranks, *names):
    tests = Path(__file__).parent
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    environment = os.environ | {"PYTHONPATH": str(tests.parent)}
    command = [*torchrun, tests / "resumed_deepspeed.py", folder, *names]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr[-6000:]
    return folder


def is_untouched(name, run):
    return not re.search(r"\.[qk]_(proj|norm)", name)


def assert_rescued(work):
    """Returns the most by which a loss of the rescued run is above the untouched run's."""
    run, seen = RUNS[work.name], torch.load(work / "seen.pt")
    before, after = seen["before"], seen["after"]
    assert after["rates"] == before["rates"]
    gap = max(new - old for old, new in zip(before["losses"], after["losses"], strict=True))
    assert gap < 0.05

    saved = tiny.load(work / "out", dtype="auto")
    assert saved.dtype == DTYPES[run.precision]
    assert {tensor.dtype for tensor in tiny.tensors(work / "out").values()} == {saved.dtype}
    assert any("q_norm" in name for name in after["state"])
    for name, weight in saved.named_parameters():
        state = after["state"][name]
        assert torch.equal(state["weight"], weight), name
        assert torch.equal(state.get("master", weight).to(weight.dtype), weight), name
        if name in before["state"] and is_untouched(name, run):
            torch.testing.assert_close(state, before["state"][name], rtol=0, atol=0)
        elif "master" in state and "q_proj.weight" in name and run.precision != "fp32" and not run.has_qk_norm:
            assert not torch.equal(state["master"], weight.float())  # it was never rounded
        elif "master" in state and "_norm" in name:
            assert state["exp_avg_sq"].mean() > 0
    return gap


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("deepspeed"), 2, "zero3-bf16", "zero2-fp16")


@pytest.mark.parametrize("name", ["zero3-bf16", "zero2-fp16"])
def test_a_run_is_rescued(runs, name):
    assert_rescued(runs / name)
