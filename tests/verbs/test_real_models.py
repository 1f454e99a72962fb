"""Every trained model that is small enough for a CPU passes with no flags, in one pass. These need the hub."""

import json
import os
import subprocess
import sys

import pytest

MODELS = ["SmolLM2-135M", *(f"SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")), "SmolVLM-256M-Instruct"]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_it_passes_with_no_flags_and_no_added_bias(model, out):
    online = {name: value for name, value in os.environ.items() if name not in ("HF_HUB_OFFLINE", "OMP_NUM_THREADS")}
    command = [sys.executable, "-m", "qkconvert", f"HuggingFaceTB/{model}", "--out", out, "--json"]
    report = json.loads(subprocess.run(command, env=online, stdout=subprocess.PIPE, check=True).stdout)
    print(model, report["kl"], report["fidelity"]["long_range"])
    assert (report["passed"], report["added_bias"], report["cooling"]) == (True, None, None)
