"""Does a converted model train more steadily? After Wortsman et al. 2023, at a size that runs on a CPU.

    python benchmarks/stability.py ROWS.jsonl --work DIR [--seeds 3] [--rates 1e-3 3e-2 1e-1] [--jobs 2]

A byte-level Llama is trained from scratch, converted, and trained on at each rate, beside a model born with QK-norm.
Each run takes a minute or two on one core. Finished runs are kept in DIR, so the command can be stopped and extended.
"""

import argparse
import itertools
import json
import math
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, get_cosine_schedule_with_warmup

import qkconvert

VARIANTS = ("source", "ballast", "rms", "ones", "born")
SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128, "use_cache": False}
BATCH, LENGTH, WARM_UP = 16, 128, 20
FIRST_STEPS, FIRST_RATE, LATER_STEPS = 1200, 3e-3, 400


def byte_tokenizer():
    backend = Tokenizer(models.BPE({b: i for i, b in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def prepare_text(path, work):
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    texts = [row.get("text") or "\n".join(turn["content"] for turn in row["messages"]) for row in rows]
    parts = {"train": [t for i, t in enumerate(texts) if i % 20], "held-out": [t[:1000] for t in texts[::20]]}
    for name, part in parts.items():
        (work / f"{name}.txt").write_text("\n\n".join(part), "utf-8")
        torch.save(torch.tensor(list(itertools.chain(*byte_tokenizer()(part).input_ids))), work / f"{name}.pt")


def train(model, work, steps, rate, seed):
    windows, generator = torch.load(work / "train.pt").unfold(0, LENGTH, 1), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.train().parameters(), rate, betas=(0.9, 0.95), weight_decay=0)
    schedule = get_cosine_schedule_with_warmup(optimizer, WARM_UP, steps)
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,), generator=generator)]
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def save(model, folder):
    byte_tokenizer().save_pretrained(folder)
    model.save_pretrained(folder)


def pretrain(work, kind, seed):
    if not (work / f"{kind}-{seed}" / "model.safetensors").exists():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES))
        train(model, work, FIRST_STEPS, FIRST_RATE, seed)
        save(model, work / f"{kind}-{seed}")


def train_on(work, variant, rate, seed):
    folder = work / f"{variant}-{rate:g}-{seed}"
    if not (folder / "result.json").exists():
        model = AutoModelForCausalLM.from_pretrained(work / f"{'qwen3' if variant == 'born' else 'llama'}-{seed}")
        if variant not in ("source", "born"):
            qkconvert.patch(model, byte_tokenizer(), init=variant, data=work / "train.txt")
        train(model, work, LATER_STEPS, rate, seed + 1000)
        save(model, folder)
        with torch.no_grad():
            batches = torch.load(work / "held-out.pt").unfold(0, LENGTH, 2 * LENGTH).split(BATCH)[:-1]
            loss = statistics.mean(model.eval()(batch, labels=batch).loss.item() for batch in batches)
        layers = qkconvert.inspect(folder, data=work / "held-out.txt").layers if math.isfinite(loss) else []
        peak = max((max(layer.peak_logit) for layer in layers), default=math.nan)
        (folder / "result.json").write_text(json.dumps({"loss": loss, "peak": peak}))
    return json.loads((folder / "result.json").read_text())


def report(results, rates, path):
    """`results` maps (variant, rate) to each seed's result."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss_axes, peak_axes = figure.subplots(1, 2)
    for variant in VARIANTS:
        losses, peaks = (
            [statistics.mean(r[key] for r in results[variant, rate]) for rate in rates] for key in ("loss", "peak")
        )
        loss_axes.semilogx(rates, losses, "o-", label=variant)
        peak_axes.loglog(rates, peaks, "o-")
        print(f"| {variant} | " + " | ".join(f"{x:.3f} ({p:,.0f})" for x, p in zip(losses, peaks, strict=True)) + " |")
    loss_axes.set(xlabel="learning rate", ylabel="held-out loss")
    peak_axes.set(xlabel="learning rate", ylabel="peak attention logit")
    loss_axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-2, 1e-1])
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()

    options.work.mkdir(parents=True, exist_ok=True)
    prepare_text(options.rows, options.work)
    seeds, cells = range(options.seeds), list(itertools.product(VARIANTS, options.rates))
    with ProcessPoolExecutor(options.jobs, get_context("spawn"), partial(torch.set_num_threads, 1)) as pool:
        for job in [pool.submit(pretrain, options.work, kind, seed) for seed in seeds for kind in ("llama", "qwen3")]:
            job.result()
        jobs = {cell: [pool.submit(train_on, options.work, *cell, seed) for seed in seeds] for cell in cells}
        results = {cell: [job.result() for job in runs] for cell, runs in jobs.items()}
    report(results, options.rates, options.work / "stability.png")


if __name__ == "__main__":
    main()
