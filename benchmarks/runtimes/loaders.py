"""Does another library read a converted folder as this environment's transformers does?

    python -m benchmarks.runtimes.loaders {mlx-lm,transformers} PYTHON TEXT MODEL... [--length 512]

PYTHON belongs to an environment that has `mlx-lm` (on Linux also `mlx[cpu]`), or another release of transformers, such
as 4.57. It needs nothing of ours. Both sides run the same folder in fp32, so the KL between them should be zero.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import common

LOADERS = {
    "mlx-lm": """
import mlx.core as mx, mlx_lm as library
model, tokenizer = library.load(folder)
model.set_dtype(mx.float32)
logits = model(mx.array([ids]))
""",
    "transformers": """
import torch, transformers as library
model = library.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
tokenizer = library.AutoTokenizer.from_pretrained(folder)
logits = model(torch.tensor([ids])).logits.detach()
""",
}
PROGRAM = """
import json, sys, numpy
folder, text, ids, out = json.load(sys.stdin)
{}
numpy.save(out, numpy.asarray(logits))
print(library.__version__, "same" if tokenizer.encode(text)[: len(ids)] == ids else "other")
"""


@torch.no_grad()
def compare(library, python, text, folder, length):
    ids = AutoTokenizer.from_pretrained(folder).encode(text, verbose=False)[:length]
    with tempfile.TemporaryDirectory() as scratch:
        command, out = [python, "-c", PROGRAM.format(LOADERS[library])], f"{scratch}/logits.npy"
        done = subprocess.run(command, input=json.dumps([folder, text, ids, out]), capture_output=True, text=True)
        if done.returncode:
            return f"{library} fails: " + " ".join(done.stderr.splitlines()[-3:])
        theirs = torch.from_numpy(np.load(out))
    ours = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([ids])).logits
    version, tokens = done.stdout.split()[-2:]
    return f"{library} {version}, {tokens} token ids, KL {common.kl(ours, theirs).mean():.1e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", choices=LOADERS)
    parser.add_argument("python")
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--length", type=int, default=512)
    options = parser.parse_args()

    text = options.text.read_text("utf-8")[: 10 * options.length]
    for folder in options.models:
        print(f"{folder}: {compare(options.library, options.python, text, folder, options.length)}", flush=True)


if __name__ == "__main__":
    main()
