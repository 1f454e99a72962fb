"""What the training benchmarks share: the text, the loop and the two measurements."""

import itertools
import json
import math
import statistics
import tempfile

import torch
from transformers import get_cosine_schedule_with_warmup

import qkconvert

MOST_WARM_UP = 20


def read_texts(path):
    """Texts to train on, and the start of every twentieth row to hold out."""
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    texts = [row.get("text") or "\n".join(turn["content"] for turn in row["messages"]) for row in rows]
    return [text for index, text in enumerate(texts) if index % 20], [text[:1000] for text in texts[::20]]


def token_ids(tokenizer, texts):
    return torch.tensor(list(itertools.chain(*tokenizer(texts, verbose=False).input_ids)))


def train(model, windows, *, batch, steps, rate, seed):
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.train().parameters(), rate, betas=(0.9, 0.95), weight_decay=0, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, min(MOST_WARM_UP, steps // 4), steps)
    for _ in range(steps):
        ids = windows[torch.randint(len(windows), (batch,), generator=generator)]
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@torch.no_grad()
def held_out_loss(model, batches):
    return statistics.mean(model.eval()(ids, labels=ids).loss.item() for ids in batches)


def peak_logit(model, tokenizer, text_path, tokens=None):
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        return math.nan
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        layers = qkconvert.inspect(folder, data=text_path, tokens=tokens).layers
    return max(max(layer.peak_logit) for layer in layers)
