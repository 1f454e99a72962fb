"""KL on documents packed with EOS between them, as in training, against the same documents joined by newlines.

python -m benchmarks.fidelity.packing ROWS.jsonl SOURCE CONVERTED...
"""

import random
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import common
from benchmarks.common import read_texts

WINDOWS, LENGTH, DOCUMENT_TOKENS = 8, 512, (20, 160)


def windows_of(tokenizer, texts, separator):
    rng, start, ids = random.Random(0), tokenizer("").input_ids, []
    for text in rng.sample(texts, len(texts)):
        ids += tokenizer(text, add_special_tokens=False).input_ids[: rng.randint(*DOCUMENT_TOKENS)] + separator
    return [torch.tensor([start + ids[i * LENGTH : (i + 1) * LENGTH]]) for i in range(WINDOWS)]


@torch.no_grad()
def main(rows, source, *converted):
    tokenizer, texts = AutoTokenizer.from_pretrained(source), read_texts(Path(rows))[1]
    newline = tokenizer("\n", add_special_tokens=False).input_ids
    separators = {"newlines": newline, "packed": [tokenizer.eos_token_id, *tokenizer("").input_ids]}
    original, *models = (AutoModelForCausalLM.from_pretrained(x, dtype=torch.float32) for x in (source, *converted))
    kl = torch.zeros(len(models), len(separators))
    for column, separator in enumerate(separators.values()):
        for ids in windows_of(tokenizer, texts, separator):
            wanted = original(ids).logits
            for row, model in enumerate(models):
                given = model(ids).logits
                kl[row, column] += common.kl(wanted, given).mean() / WINDOWS
    for name, (joined, packed) in zip(converted, kl, strict=True):
        print(f"{name}: newlines {joined:.4f}, packed {packed:.4f}, ratio {packed / joined:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 3 else sys.exit(__doc__)
