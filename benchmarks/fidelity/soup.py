"""The perplexity of an even average of two models' weights, with transformers alone.

python -m benchmarks.fidelity.soup TEXT A B [A B ...]
"""

import math
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS, LENGTH = 4, 512


@torch.no_grad()
def soup_perplexity(text, one, other):
    model, others = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (one, other))
    for own, theirs in zip(model.parameters(), others.parameters(), strict=True):
        own.lerp_(theirs, 0.5)
    ids = AutoTokenizer.from_pretrained(one)(text[: 20 * WINDOWS * LENGTH], return_tensors="pt").input_ids
    windows = ids[0, : WINDOWS * LENGTH].view(WINDOWS, 1, LENGTH)
    return math.exp(sum(model(window, labels=window).loss.item() for window in windows) / WINDOWS)


if __name__ == "__main__":
    text, models = Path(sys.argv[1]).read_text("utf-8"), sys.argv[2:]
    for one, other in zip(models[::2], models[1::2], strict=True):
        print(f"{one} + {other}: {soup_perplexity(text, one, other):.2f}", flush=True)
