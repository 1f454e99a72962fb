"""Time and peak memory of a default conversion, against copying the model's files and against its size.

    python -m benchmarks.cost.speed SOURCE --out DIR [--device cpu]

The output stays in DIR, for fidelity.py. Peak memory is resident memory, mapped pages included. Linux only.
"""

import argparse
import os
import resource
import shutil
import tempfile
import time
from pathlib import Path

import torch

import qkconvert
from benchmarks.cost.phases import timed_phases


def seconds_to_copy(folder):
    with tempfile.TemporaryDirectory(dir=folder.parent) as copy:
        started = time.monotonic()
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        os.sync()  # a conversion flushes its files too
        return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()

    plan = qkconvert.convert(options.source, options.out, device=options.device, dry_run=True)
    with timed_phases(options.device) as phases:
        qkconvert.convert(options.source, options.out, device=options.device)
    seconds, peak = phases.total(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    size = sum(file.stat().st_size for file in options.out.glob("*.safetensors"))

    print(f"{seconds:.0f} s, planned {plan.seconds:.0f}: {seconds / seconds_to_copy(options.out):.0f} times a copy")
    print(", ".join(f"{phase} {part / seconds:.0%}" for phase, part in phases.most_common()))
    print(f"{peak / 1e9:.2f} GB, planned {plan.memory_bytes / 1e9:.2f}: {peak / size:.2f} times the weights' size")


if __name__ == "__main__":
    main()
