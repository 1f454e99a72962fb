"""Does a converted model train more steadily? After Wortsman et al. 2023, at a size that runs on a CPU.

    python -m benchmarks.training.stability ROWS.jsonl --work DIR [--variants NAME...] [--seeds 5]
        [--rates 1e-3 3e-2 1e-1]

A byte-level Llama is trained from scratch, converted, and trained on at each rate, beside a model born with QK-norm.
Each run takes a minute or two on one core. Finished runs are kept in DIR, so the command can be stopped and extended.
Without a C++ compiler, set TORCH_COMPILE_DISABLE=1.
"""

import argparse
import itertools
import json
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from transformers import AutoConfig, AutoModelForCausalLM

import qkconvert
from benchmarks.common import byte_tokenizer, held_out_loss, read_texts, token_ids
from benchmarks.training import ablations
from benchmarks.training.loop import peak_logit, train

NO_BIAS = {"bias": False, "max_kl": 100}  # so young a model fails the check without biases, and is wanted all the same


class Variant(NamedTuple):
    label: str
    options: dict | None = None  # of its conversion, if it has one
    change: Callable = lambda model: model
    born_as: str = "llama"


VARIANTS = {
    "source": Variant("source, with no QK-norm"),
    "born": Variant("born with QK-norm", born_as="qwen3"),
    "default": Variant("converted", {}),
    "no-bias": Variant("--no-bias", NO_BIAS),
    "bias": Variant("--bias", {"bias": True}),
    "tight": Variant("--bias --headroom 1.25", {"bias": True, "headroom": 1.25, "max_kl": 100}),
    "rms": Variant("--init rms", NO_BIAS | {"init": "rms"}),
    "ones": Variant("--init ones", NO_BIAS | {"init": "ones"}),
    "frozen-rows": Variant("converted, ballast rows frozen", {}, ablations.freeze_ballast_rows),
    "frozen-gains": Variant("converted, gains frozen", {}, ablations.freeze_gains),
    "no-norm": Variant("balanced, with no norm", NO_BIAS, ablations.drop_norms),
    "hot-rms": Variant(
        "--init rms, gains * 1.6", NO_BIAS | {"init": "rms"}, partial(ablations.raise_gains, factor=1.6)
    ),
    "enlarged": Variant("converted, q and k weights * 8", {}, partial(ablations.enlarge_weights, factor=8)),
}
SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128, "use_cache": False}
BATCH, LENGTH = 16, 128
FIRST_STEPS, FIRST_RATE, LATER_STEPS = 1200, 3e-3, 400


def prepare_text(path, work):
    for name, texts in zip(("train", "held-out"), read_texts(path), strict=True):
        (work / f"{name}.txt").write_text("\n\n".join(texts), "utf-8")
        torch.save(token_ids(byte_tokenizer(), texts), work / f"{name}.pt")


def train_compiled(model, work, **schedule):
    torch.compiler.reset()  # or a worker stops compiling, after eight kinds of model
    train(torch.compile(model), torch.load(work / "train.pt").unfold(0, LENGTH, 1), batch=BATCH, **schedule)


def pretrain(work, kind, seed):
    if not (work / f"{kind}-{seed}" / "model.safetensors").exists():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES))
        train_compiled(model, work, steps=FIRST_STEPS, rate=FIRST_RATE, seed=seed)
        model.save_pretrained(work / f"{kind}-{seed}")


def train_on(work, name, rate, seed):
    path = work / f"{name}-{rate:g}-{seed}.json"
    if not path.exists():
        variant = VARIANTS[name]
        model = AutoModelForCausalLM.from_pretrained(work / f"{variant.born_as}-{seed}")
        if variant.options is not None:
            qkconvert.patch(model, byte_tokenizer(), data=work / "train.txt", **variant.options)
        model = variant.change(model)
        train_compiled(model, work, steps=LATER_STEPS, rate=rate, seed=seed + 1000)
        loss = held_out_loss(model, torch.load(work / "held-out.pt").unfold(0, LENGTH, 2 * LENGTH).split(BATCH)[:-1])
        path.write_text(json.dumps({"loss": loss, "peak": peak_logit(model, byte_tokenizer(), work / "held-out.txt")}))
    return json.loads(path.read_text())


def report(results, names, rates, path):
    """`results` maps (name, rate) to each seed's result. Lines are means over seeds, and bands their range."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss_axes, peak_axes = figure.subplots(1, 2)
    for name in names:
        losses, peaks = (
            torch.tensor([[run[key] for run in results[name, rate]] for rate in rates]) for key in ("loss", "peak")
        )
        for axes, by_seed in ((loss_axes, losses), (peak_axes, peaks)):
            (line,) = axes.plot(rates, by_seed.mean(1), "o-", label=VARIANTS[name].label, markersize=4)
            axes.fill_between(rates, *by_seed.aminmax(dim=1), color=line.get_color(), alpha=0.12, linewidth=0)
        cells = (f"{x.mean():.3f} ± {x.std():.3f} ({peak.mean():,.0f})" for x, peak in zip(losses, peaks, strict=True))
        print(f"| {VARIANTS[name].label} | {' | '.join(cells)} |")
    loss_axes.set(xscale="log", xlabel="learning rate", ylabel="held-out loss")
    peak_axes.set(xscale="log", yscale="log", xlabel="learning rate", ylabel="peak attention logit")
    loss_axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["source", "born", "default", "enlarged"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=10)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-2, 1e-1])
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()

    options.work.mkdir(parents=True, exist_ok=True)
    prepare_text(options.rows, options.work)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    kinds = sorted({VARIANTS[name].born_as for name in options.variants})
    cells = list(itertools.product(options.variants, options.rates))
    with ProcessPoolExecutor(options.jobs, get_context("spawn"), partial(torch.set_num_threads, 1)) as pool:
        for job in [pool.submit(pretrain, options.work, kind, seed) for seed in seeds for kind in kinds]:
            job.result()
        jobs = {cell: [pool.submit(train_on, options.work, *cell, seed) for seed in seeds] for cell in cells}
        results = {cell: [job.result() for job in runs] for cell, runs in jobs.items()}
    report(results, options.variants, options.rates, options.work / "stability.png")


if __name__ == "__main__":
    main()
