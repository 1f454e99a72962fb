"""A short full fine-tune of each model on the same batches: held-out loss and peak attention logit, before and after.

python -m benchmarks.training.finetune ROWS.jsonl SOURCE CONVERTED... [--rates 1e-4 3e-3] [--steps 40]
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import held_out_loss, read_texts, token_ids
from benchmarks.training.loop import peak_logit, train

BATCH, LENGTH, HELD_OUT_BATCHES = 2, 256, 8


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 3e-3])
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.models[0])
    train_texts, held_texts = read_texts(options.rows)
    windows = token_ids(tokenizer, train_texts).unfold(0, LENGTH, 1)
    held_out = token_ids(tokenizer, held_texts).unfold(0, LENGTH, 4 * LENGTH).split(BATCH)[:HELD_OUT_BATCHES]
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "held-out.txt")
        text.write_text("\n\n".join(held_texts), "utf-8")
        for name in options.models:
            for rate in (0, *options.rates):
                model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
                if rate:
                    train(model, windows, batch=BATCH, steps=options.steps, rate=rate, seed=0)
                loss, peak = held_out_loss(model, held_out), peak_logit(model, tokenizer, text, tokens=1024)
                when = f"after training at {rate:g}" if rate else "at the start"
                print(f"{name}, {when}: loss {loss:.3f}, peak logit {peak:,.0f}", flush=True)


if __name__ == "__main__":
    main()
