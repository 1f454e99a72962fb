"""A good model with a few exploded heads: what a cap costs it, against fresh norms.

    python -m benchmarks.fidelity.cooling TEXT MODEL [--cap 100] [--seed 0]

Three query heads and two key heads, chosen by the seed, are made 20 to 100 times too long.
"""

import argparse
import copy
import math
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qkconvert
from benchmarks.common import held_out_loss

WINDOWS, LENGTH = 4, 512


@torch.no_grad()
def explode_logits(model, rng):
    for side, index in zip("qqqkk", rng.sample(range(len(model.model.layers)), 5), strict=True):
        attention = model.model.layers[index].self_attn
        heads = getattr(attention, f"{side}_proj").weight.unflatten(0, (-1, attention.head_dim))
        head, times = rng.randrange(len(heads)), rng.randint(20, 100)
        heads[head] *= times
        print(f"layer {index}, {side} head {head}: {times} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("model")
    parser.add_argument("--cap", default="100")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(tokenizer(options.text.read_text("utf-8"), verbose=False).input_ids)
    windows = [part[None, :LENGTH] for part in ids.chunk(WINDOWS)]
    diverged = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    print(f"healthy: loss {held_out_loss(diverged, windows):.3f}")
    explode_logits(diverged, random.Random(options.seed))
    print(f"exploded: loss {(before := held_out_loss(diverged, windows)):.3f}", flush=True)
    for flags in ({"max_logit": options.cap}, {"init": "ones", "tokens": 64}):
        report = qkconvert.patch(model := copy.deepcopy(diverged), tokenizer, **flags)
        loss, cooled = held_out_loss(model, windows), report.cooling and report.cooling.layers
        print(f"{flags}: loss {loss:.3f}, {math.exp(loss - before):.3f} times the exploded model's perplexity")
        print(f"  ceiling {report.ceiling:.1f}; cooled {cooled}", flush=True)


if __name__ == "__main__":
    main()
