"""Rescue a pretrained model whose attention logits explode during a full fine-tune, and compare the other cures.

    python benchmarks/rescue_pretrained.py ROWS.jsonl OTHER.txt --work DIR [--qk-rate 1e-1] [--layers 8 16 24]

SmolLM2-135M is trained whole with AdamW. After a few steps the learning rate of q and k alone is raised in some layers,
until the peak logit passes 300. Raised in all of them, it wrecks the model before its logits explode. Each cure then
gets the same batches at that rate, which decays to zero over their second half.
It takes about half an hour on one core. Finished runs are kept in DIR.
"""

import argparse
import itertools
import json
from pathlib import Path

import torch
from rescue import QKClip, peak_logit
from training import held_out_loss, read_texts, token_ids
from transformers import AutoModelForCausalLM, AutoTokenizer

import qkconvert

MODEL = "HuggingFaceTB/SmolLM2-135M"
BATCH, LENGTH, HELD_OUT_WINDOWS = 2, 128, 8
LEARNING_RATE, EXPLODED = 1e-4, 300
HEALTHY_STEPS, MOST_STEPS, CURE_STEPS, MEASURE_EVERY = 10, 100, 30, 10
RECOVERED = 0.05  # nats above the held-out loss from before the rate was raised


class Experiment:
    def __init__(self, options):
        self.work, self.qk_rate, self.seed = options.work, options.qk_rate, options.seed
        self.layers = options.layers
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        texts, held_out = read_texts(options.rows)
        self.rows = token_ids(self.tokenizer, texts).unfold(0, LENGTH, LENGTH)
        other = [options.other.read_text("utf-8")]
        self.held_out = {"own": self._spread(held_out), "other": self._spread(other)}

    def _spread(self, texts):
        windows = token_ids(self.tokenizer, texts).unfold(0, LENGTH, LENGTH)
        return windows[:: len(windows) // HELD_OUT_WINDOWS][:HELD_OUT_WINDOWS].split(BATCH)

    def batch(self, step):
        generator = torch.Generator().manual_seed(1000 * self.seed + step)
        return self.rows[torch.randint(len(self.rows), (BATCH,), generator=generator)]

    def measure(self, model):
        figures = {name: held_out_loss(model, batches) for name, batches in self.held_out.items()}
        return figures | {"peak": peak_logit(model, self.held_out["own"][0])}

    def train_step(self, run, step, qk_rate, share=1.0):
        """Returns the batch's peak logit."""
        model, optimizer = run
        for group, rate in zip(optimizer.param_groups, (qk_rate, LEARNING_RATE), strict=True):
            group["lr"] = rate * share
        model.train().set_attn_implementation("measuring")
        loss = model(self.batch(step), labels=self.batch(step), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        peak = max(layer.self_attn.peaks.max().item() for layer in model.model.layers)
        print(f"step {step}: loss {loss.item():.2f}, peak logit {peak:.0f}", flush=True)
        return peak

    def kept(self, name, make):
        path = self.work / f"{name}.pt"
        if not path.exists():
            torch.save(make(), path)
        return torch.load(path, weights_only=False)  # our own file

    def healthy(self):
        def make():
            model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
            attentions = [model.model.layers[index].self_attn for index in self.layers]
            raised = [projection.weight for each in attentions for projection in (each.q_proj, each.k_proj)]
            others = [parameter for parameter in model.parameters() if parameter not in set(raised)]
            groups = [{"params": raised}, {"params": others}]
            optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0, fused=True)
            for step in range(HEALTHY_STEPS):
                self.train_step((model, optimizer), step, LEARNING_RATE, share=(step + 1) / HEALTHY_STEPS)
            return model, optimizer

        return self.kept("healthy", make)

    def diverged(self):
        def make():
            run = self.healthy()
            for step in range(HEALTHY_STEPS, MOST_STEPS):
                if self.train_step(run, step, self.qk_rate) > EXPLODED:
                    return run, step + 1
            raise SystemExit("The logits didn't explode. Raise --qk-rate.")

        return self.kept("diverged", make)

    def convert(self, run, **options):
        model, optimizer = run
        data = self.work / "rows.jsonl"
        rows = itertools.islice(self.rows[torch.randperm(len(self.rows), generator=torch.Generator())].tolist(), 200)
        data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        model.set_attn_implementation("sdpa")
        report = qkconvert.patch(model, self.tokenizer, optimizer=optimizer, data=data, **options)
        print(f"KL {report.kl:.4f}, ceiling {report.ceiling:.0f}, biases {bool(report.added_bias)}", flush=True)
        return run

    def cure(self, name, start):
        """The figures by the steps taken since the explosion."""
        qk_rate = self.qk_rate / 10 if name == "rolled back" else self.qk_rate
        if name == "rolled back":
            run = self.healthy()
        elif name == "converted while healthy":
            run = self.convert(self.healthy())
            for step in range(HEALTHY_STEPS, start):
                self.train_step(run, step, qk_rate)
        else:
            run = self.diverged()[0]
            if name in ("fresh norms", "rescued"):
                self.convert(run, **{"init": "ones"} if name == "fresh norms" else {"max_logit": "auto"})

        figures = {0: self.measure(run[0])}
        for taken in range(1, CURE_STEPS + 1):
            self.train_step(run, start + taken - 1, qk_rate, share=min(1, 2 * (1 - (taken - 1) / CURE_STEPS)))
            if name == "QK-Clip":
                QKClip().on_optimizer_step(None, None, None, run[0])
            if taken % MEASURE_EVERY == 0:
                figures[taken] = self.measure(run[0])
        return figures


CURES = ("rescued", "left alone", "rolled back", "QK-Clip", "fresh norms", "converted while healthy")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--qk-rate", type=float, default=1e-1)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 16, 24])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cures", choices=CURES, nargs="*", default=CURES)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    torch.set_flush_denormal(True)

    experiment = Experiment(options)
    before = experiment.kept("before", lambda: experiment.measure(experiment.healthy()[0]))
    start = experiment.diverged()[1]
    lines = [
        f"Before: {before['own']:.3f} on the run's data, {before['other']:.3f} on other text. Exploded at {start}.",
        "| | just after: own; other | at the end: own; other | steps to recover | highest peak logit |",
    ]
    for name in options.cures:
        figures = experiment.kept(name, lambda name=name: experiment.cure(name, start))
        first, last = (f"{figures[step]['own']:.3f}; {figures[step]['other']:.3f}" for step in (0, CURE_STEPS))
        back = next(
            (step for step, f in figures.items() if f["own"] <= before["own"] + RECOVERED), f"over {CURE_STEPS}"
        )
        lines.append(f"| {name} | {first} | {last} | {back} | {max(f['peak'] for f in figures.values()):,.0f} |")
        print(lines[-1], flush=True)
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
