"""How close does `revert` come, before and after training, and does the result merge with the source's relatives?

    python -m benchmarks.fidelity.revert ROWS.jsonl TEXT --work DIR [--cases untrained lora full soup]
        [--trained FOLDER...]

The source is SmolLM2-135M. Fine-tunes take 30 steps of 2 x 256 tokens from ROWS. Every figure comes from transformers
alone, on TEXT. `--trained` adds folders of your own, such as the end of a rescued run. Models are kept in DIR.
"""

import argparse
import math
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qkconvert
from benchmarks import common
from benchmarks.common import held_out_loss, read_texts, token_ids
from benchmarks.training.loop import train

SOURCE, SIBLING = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = ("untrained", "lora", "full", "soup")
RATES = {"lora": 1e-3, "full": 1e-4}
STEPS, BATCH, LENGTH = 30, 2, 256
JUDGED_WINDOWS, JUDGED_LENGTH = 4, 512


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def kept(verb, model, out, **options):
    if not out.exists():
        verb(model, out, **options)
    return out


def fine_tune(converted, out, rows):
    """Saves as a trainer does: an adapter, or a whole model with no qkconvert.json."""
    model, tokenizer = load(converted), AutoTokenizer.from_pretrained(converted)
    if out.name == "lora":
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=16, target_modules="all-linear", modules_to_save=["q_norm", "k_norm"])
        model = peft.get_peft_model(model, settings)
    windows = token_ids(tokenizer, read_texts(rows)[0]).unfold(0, LENGTH, 1)
    train(model, windows, batch=BATCH, steps=STEPS, rate=RATES[out.name], seed=0)
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)


def judged_windows(folder, text, length=JUDGED_LENGTH):
    windows = token_ids(AutoTokenizer.from_pretrained(folder), [text]).unfold(0, length, length)
    return windows[:: len(windows) // JUDGED_WINDOWS][:JUDGED_WINDOWS, None]


@torch.no_grad()
def kl(one, other, text):
    models = load(one), load(other)
    total = 0
    for ids in judged_windows(other, text, min(JUDGED_LENGTH, models[1].config.max_position_embeddings)):
        total += common.kl(*(model(ids).logits for model in models)).mean().item()
    return total / JUDGED_WINDOWS


@torch.no_grad()
def soup_perplexity(folder, text):
    """Of the even average of its weights and the sibling's."""
    soup = load(folder)
    for own, siblings in zip(soup.parameters(), load(SIBLING).parameters(), strict=True):
        own.lerp_(siblings, 0.5)
    return math.exp(held_out_loss(soup, judged_windows(SOURCE, text)))


def report_trained(trained, work, text):
    reverted = kept(qkconvert.revert, trained, work / f"{trained.name}-reverted")
    print(f"{trained.name}: KL of the reverted model to the trained one {kl(trained, reverted, text):.4f}", flush=True)


def report(case, work, rows, text):
    converted = kept(qkconvert.convert, SOURCE, work / "converted")
    if case in RATES:
        report_trained(kept(fine_tune, converted, work / case, rows=rows), work, text)
        return
    reverted = kept(qkconvert.revert, converted, work / "reverted", like=SOURCE)
    if case == "untrained":
        print(f"untrained: {load(reverted).config.model_type}, KL to the source {kl(SOURCE, reverted, text):.4f}")
        return
    for name, folder in (("the source", SOURCE), ("the reverted model", reverted)):
        print(f"soup of {name} and the sibling: perplexity {soup_perplexity(folder, text):.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--cases", choices=CASES, nargs="*", default=CASES)
    parser.add_argument("--trained", type=Path, nargs="+", default=[])
    options = parser.parse_args()

    text = options.text.read_text("utf-8")
    for case in options.cases:
        report(case, options.work.resolve(), options.rows, text)
    for folder in options.trained:
        report_trained(folder, options.work, text)


if __name__ == "__main__":
    main()
