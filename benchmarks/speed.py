"""Time and peak memory of a whole conversion, against the floor and another converter, in one run.

    python benchmarks/speed.py SOURCE [--tokens 32768] [--no-floor] [--rival "COMMAND {source} {out}"]

The floor is one plain fp32 forward pass over as many tokens, plus one copy of the files.
Peak memory is resident memory, mapped pages included. Linux only.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time

FLOOR = """
import shutil, sys, time, torch, transformers
source, out, tokens = sys.argv[1:]
model = transformers.AutoModel.from_pretrained(source, dtype=torch.float32)
started = time.monotonic()
with torch.no_grad():
    for ids in torch.randint(model.config.vocab_size, (int(tokens) // 512, 512)).split(4):
        model(ids, use_cache=False)
shutil.copytree(source, out)
print(time.monotonic() - started)
"""


def measure(command):
    """Seconds, peak gigabytes and stdout."""
    with tempfile.TemporaryDirectory() as scratch:
        started = time.monotonic()
        process = subprocess.Popen(
            [part.replace("{out}", f"{scratch}/out") for part in command], stdout=subprocess.PIPE
        )
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 3):  # random weights may well fail the self-check
            raise SystemExit(f"{command[:3]} failed")
        return time.monotonic() - started, usage.ru_maxrss * 1024 / 1e9, stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--tokens", default="32768")
    parser.add_argument("--no-floor", action="store_true", help="the floor holds the whole model in memory")
    parser.add_argument("--rival", help="give it the same number of tokens")
    options = parser.parse_args()

    flags = ["--out", "{out}", "--tokens", options.tokens, "--seq-len", "512", "--device", "cpu"]
    seconds, peak, _ = measure([sys.executable, "-m", "qkconvert", options.source, *flags])
    print(f"qkconvert: {seconds:.0f} s, {peak:.2f} GB", flush=True)
    if not options.no_floor:
        floor = float(measure([sys.executable, "-c", FLOOR, options.source, "{out}", options.tokens])[2])
        print(f"floor: {floor:.0f} s; qkconvert takes {seconds / floor:.2f} times that", flush=True)
    if options.rival:
        rival, peak, _ = measure([part.replace("{source}", options.source) for part in shlex.split(options.rival)])
        print(f"rival: {rival:.0f} s, {peak:.2f} GB; qkconvert takes {seconds / rival:.2f} times its time")


if __name__ == "__main__":
    main()
