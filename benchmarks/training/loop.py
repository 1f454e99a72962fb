"""A plain training loop, and the peak logit after it."""

import math
import tempfile

import torch
from transformers import get_cosine_schedule_with_warmup

import qkconvert

MOST_WARM_UP = 20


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


def peak_logit(model, tokenizer, text_path, tokens=None):
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        return math.nan
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        layers = qkconvert.inspect(folder, data=text_path, tokens=tokens).layers
    return max(max(layer.peak_logit) for layer in layers)
