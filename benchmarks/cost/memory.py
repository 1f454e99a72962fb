"""Peak resident memory of one `qkconvert` command, mapped pages included, beside its plan's estimate. Linux only."""

import json
import os
import subprocess
import sys


def measure(source, out, *flags):
    """Prints both, and returns the peak in bytes."""
    command = [sys.executable, "-m", "qkconvert", source, "--out", out, "--json", "--no-bias", *flags]
    plan = json.loads(subprocess.run([*command, "--dry-run"], capture_output=True, check=True).stdout)
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):  # random weights may well fail the self-check
        raise SystemExit(f"The conversion to {out} failed.")
    peak = usage.ru_maxrss * 1024
    print(f"{out.name}: {peak / 1e9:.2f} GB, planned {plan['memory_bytes'] / 1e9:.2f}", flush=True)
    return peak
