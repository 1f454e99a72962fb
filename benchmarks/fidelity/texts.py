"""How close are converted models to their source, on each text? It uses transformers alone, in fp32.

    python -m benchmarks.fidelity.texts SOURCE CONVERTED... --texts FILE... [--windows 4] [--length 512]

Windows are evenly spaced. The perplexity ratio is the converted model's over the source's.
"""

import argparse
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import common

ROWS_AT_ONCE = 1024


def windows_of(tokenizer, text, count, length):
    start = tokenizer("").input_ids[:1]
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    firsts = (index * (len(ids) // count) for index in range(count))
    return [torch.tensor(start + ids[first : first + length - len(start)]) for first in firsts]


def compare(source_logits, logits, ids):
    """For each token: KL, whether the top token is the same, and the rise in loss."""
    parts = (tensor.split(ROWS_AT_ONCE) for tensor in (source_logits[:-1], logits[:-1], ids[1:]))
    for a, b, following in zip(*parts, strict=True):
        rise = cross_entropy(b, following, reduction="none") - cross_entropy(a, following, reduction="none")
        yield torch.stack([common.kl(a, b), a.argmax(-1) == b.argmax(-1), rise], 1)


@torch.no_grad()
def main(source, converted, texts, windows, length):
    tokenizer = AutoTokenizer.from_pretrained(source)
    original, *models = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, trust_remote_code=name != source)
        for name in (source, *converted)
    )
    print("| model | text | KL | KL in the last quarter | same top token | perplexity ratio |")
    for text in texts:
        results = [[] for _ in models]
        for ids in windows_of(tokenizer, text.read_text("utf-8"), windows, length):
            wanted = original(ids[None], use_cache=False).logits[0]
            for model, result in zip(models, results, strict=True):
                result.append(torch.cat(list(compare(wanted, model(ids[None], use_cache=False).logits[0], ids))))
        for name, result in zip(converted, results, strict=True):
            (kl, same, rise), tail = torch.cat(result).mean(0), torch.cat([r[-length // 4 :, 0] for r in result]).mean()
            print(f"| {name} | {text.name} | {kl:.4f} | {tail:.4f} | {same:.1%} | {rise.exp():.3f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("source")
    parser.add_argument("converted", nargs="+")
    parser.add_argument("--texts", type=Path, nargs="+", required=True)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    main(**vars(parser.parse_args()))
