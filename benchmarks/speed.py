"""Time and peak memory of a whole default conversion, against an earlier commit's, in one run.

    python benchmarks/speed.py SOURCE --out DIR [--before 9961d89] [--device cpu]

The outputs stay in DIR, for fidelity.py. Peak memory is resident memory, mapped pages included. Linux only.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def measure(code, source, out, *flags):
    """Seconds on the clock, seconds of CPU, and peak gigabytes. `python -m` takes the package in `code`."""
    command = [sys.executable, "-m", "qkconvert", source, "--out", out, "--json", *flags]
    plan = json.loads(subprocess.run([*command, "--dry-run"], cwd=code, capture_output=True, check=True).stdout)
    started = time.monotonic()
    process = subprocess.Popen(command, cwd=code, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):  # random weights may well fail the self-check
        raise SystemExit(f"The conversion to {out} failed.")
    clock, cpu, peak = time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    memory = f"{peak / 1e9:.2f} GB, planned {plan['memory_bytes'] / 1e9:.2f}"
    print(f"{out.name}: {plan['text']['tokens']:,} tokens, {clock:.0f} s, {cpu:.0f} s of CPU, {memory}", flush=True)
    return clock, cpu, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--before", default="9961d89")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    out, source = options.out.resolve(), options.source
    source = Path(source).resolve() if Path(source).exists() else source
    archive = subprocess.run(["git", "archive", options.before], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(out / "code", filter="data")
    before = measure(out / "code", source, out / "before", "--device", options.device)
    now = measure(ROOT, source, out / "now", "--device", options.device)
    clock, cpu, peak = (new / old for new, old in zip(now, before, strict=True))
    print(f"now over before: {clock:.2f} on the clock, {cpu:.2f} of CPU, {peak:.2f} of memory")


if __name__ == "__main__":
    main()
