"""Convert a one-layer model of every published config, or show why it is refused. Reports time and peak memory.

    python benchmarks/config_sweep.py MAKER NAME...

`python MAKER NAME FOLDER --layers 1` must write a checkpoint of that config. Its weights may be random: KL is ignored.
"""

import os
import subprocess
import sys
import tempfile
import time

LOAD = """
import sys, transformers
model, info = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
missing = [key for key in info["missing_keys"] if not key.endswith("o_proj.bias")]
assert not missing and not info["unexpected_keys"], info
print(type(model).__name__)
"""


def outcome(maker, name, scratch):
    source, out = f"{scratch}/source", f"{scratch}/out"
    subprocess.run([sys.executable, maker, name, source, "--layers", "1"], check=True, capture_output=True)
    command = [sys.executable, "-m", "qkconvert", source, "--out", out, "--tokens", "512", "--max-kl", "1e9"]
    started = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    stderr = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if code := os.waitstatus_to_exitcode(status):
        return f"{'refused' if code == 2 else 'CRASHED'}. {stderr.splitlines()[-1]}"
    cost = f"{time.monotonic() - started:.0f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"
    loaded = subprocess.run([sys.executable, "-c", LOAD, out], check=True, capture_output=True, text=True)
    return f"loads as {loaded.stdout.strip()} ({cost})"


def main(maker, *names):
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{name}: {outcome(maker, name, scratch)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
