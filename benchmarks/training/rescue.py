"""Does a rescue end ahead of rolling back?

    python -m benchmarks.training.rescue ROWS.jsonl --work DIR [--run tiny|smollm2] [--seeds 20 21]
        [--cures latest advised]

transformers' Trainer trains a model until a raised learning rate has blown up its logits. Each cure then carries the
run on, to the same last step, and for the same number of steps. A seed takes about a quarter of an hour on one core.
Finished runs are kept in DIR, so the command can be stopped and extended.
"""

import argparse
import json
import shutil
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from matplotlib.figure import Figure
from torch.optim.lr_scheduler import LambdaLR
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import qkconvert
from benchmarks.common import byte_tokenizer, held_out_loss, read_texts, token_ids
from benchmarks.training.stability import BATCH, LENGTH, SIZES

CLIP, PEAK_EVERY = 50, 10


@dataclass(frozen=True)
class Run:
    """A warm-up to the low rate, a jump to the high one, and a linear decay over the last steps."""

    low_rate: float
    high_rate: float
    warm_up: int
    raised: int
    stopped: int
    end: int
    decay: int
    save_every: int
    batch: int
    held_out_batches: int
    pretrained: str | None = None
    hot_layers: tuple[int, ...] = ()  # only their q and k have these rates, and all else a thousandth

    def share_of_high_rate(self, step):
        if step < self.raised:
            return self.low_rate / self.high_rate * min(1, (step + 1) / self.warm_up)
        return min(1, (self.end - step) / self.decay)

    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.pretrained) if self.pretrained else byte_tokenizer()

    def new_model(self, seed):
        torch.manual_seed(seed)
        if self.pretrained:
            return AutoModelForCausalLM.from_pretrained(self.pretrained, dtype=torch.float32)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES))


TINY = Run(
    3e-3, 4e-2, 20, raised=700, stopped=900, end=1150, decay=150, save_every=50, batch=BATCH, held_out_batches=24
)
# With that rate for all of its weights, SmolLM2 is wrecked before any logit explodes.
SMOLLM2 = Run(1e-2, 1e-1, 5, 10, 30, 45, 10, 10, 2, 8, pretrained="HuggingFaceTB/SmolLM2-135M", hot_layers=(8, 16, 24))
RUNS = {"tiny": TINY, "smollm2": SMOLLM2}


class Cure(NamedTuple):
    label: str
    line: str  # its style in the plot
    goes_back: bool = False  # to the step before the rate was raised
    rate: str = "high"
    rescue: dict | None = None  # the arguments of `rescue`, which then decides both


CURES = {
    "alone": Cure("left alone", "C3"),
    "quarter": Cure("rolled back, at a quarter of the rate", ":C7", goes_back=True, rate="quarter"),
    "old-rate": Cure("rolled back, at the old rate", "--k", goes_back=True, rate="low"),
    "latest": Cure("rescue --step latest", "C1", rescue={"step": "latest"}),
    "default": Cure("rescue", "C0", rescue={}),
    "advised": Cure("rescue --learning-rate auto", "C2", rescue={"learning_rate": "auto"}),
    "clip": Cure(f"QK-Clip at {CLIP}", ":C4"),
    "fresh": Cure("fresh norms", ":C5"),
}


def measuring_attention(module, query, key, value, mask, *, scaling, **options):
    """SDPA, which leaves each head's peak logit on its module. It owes nothing to qkconvert's own measurements."""
    with torch.no_grad():
        logits = query @ key.repeat_interleave(module.num_key_value_groups, 1).mT * scaling
        module.peaks = logits.tril().amax((0, 2, 3))
    return sdpa_attention_forward(module, query, key, value, mask, scaling=scaling, **options)


transformers.AttentionInterface.register("measuring", measuring_attention)
transformers.AttentionMaskInterface.register("measuring", sdpa_mask)


def peak_logit(model, batch):
    implementation = model.config._attn_implementation
    model.set_attn_implementation("measuring")
    held_out_loss(model, [batch])
    model.set_attn_implementation(implementation)
    return max(layer.self_attn.peaks.max().item() for layer in model.model.layers)


class QKClip(TrainerCallback):
    """As in Kimi K2: after each step, scale down the heads whose logits passed the limit on its batch.

    Key heads are shared, so the queries take all of the change.
    """

    def on_train_begin(self, args, state, control, model, **_):
        model.set_attn_implementation("measuring")

    @torch.no_grad()
    def on_optimizer_step(self, args, state, control, model, **_):
        for layer in model.model.layers:
            factors = CLIP / layer.self_attn.peaks.clamp(min=CLIP)
            layer.self_attn.q_proj.weight.unflatten(0, (len(factors), -1)).mul_(factors[:, None, None])


class LowerRate(TrainerCallback):
    """A resumed Trainer has its rates from the checkpoint, so they are changed once that is loaded."""

    def __init__(self, factor):
        self.factor = factor

    def on_train_begin(self, args, state, control, optimizer, lr_scheduler, **_):
        lr_scheduler.base_lrs = [rate * self.factor for rate in lr_scheduler.base_lrs]
        for group in optimizer.param_groups:
            group["lr"] *= self.factor


class Recorder(TrainerCallback):
    """Stops the run at `stop`, and notes each batch's loss, the peak logit, and the first and last held-out loss."""

    def __init__(self, batches, stop):
        self.batches, self.stop = batches, stop
        self.record = {"batch_loss": {}, "held_out": {}, "peak": {}}

    def on_train_begin(self, args, state, control, model, **_):
        self.measure(model, state.global_step, in_full=True)

    def on_step_end(self, args, state, control, model, **_):
        step = state.global_step
        control.should_training_stop = step == self.stop
        if step % PEAK_EVERY == 0 or step == self.stop:
            self.measure(model, step, in_full=step == self.stop)

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.record["batch_loss"][state.global_step] = float(logs["loss"])

    def measure(self, model, step, in_full):
        if in_full:
            self.record["held_out"][step] = held_out_loss(model, self.batches)
        self.record["peak"][step] = peak_logit(model, self.batches[0])


class ScheduledTrainer(Trainer):
    run: Run

    def create_optimizer(self, *arguments):
        if not self.run.hot_layers:
            return super().create_optimizer(*arguments)
        attentions = [self.model.model.layers[index].self_attn for index in self.run.hot_layers]
        hot = {projection.weight: None for each in attentions for projection in (each.q_proj, each.k_proj)}
        others = [parameter for parameter in self.model.parameters() if parameter not in hot]
        groups = [{"params": list(hot)}, {"params": others, "lr": self.run.high_rate / 1000}]
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        for group in groups:
            group["params"] = [(names[parameter], parameter) for parameter in group["params"]]
        self.optimizer = torch.optim.AdamW(groups, self.run.high_rate, (0.9, 0.95), weight_decay=0, fused=True)
        return self.optimizer

    def create_scheduler(self, num_training_steps, optimizer=None):
        if self.lr_scheduler is None:  # DeepSpeed asks early, with an optimizer of its own
            run = self.run
            self.lr_scheduler = LambdaLR(optimizer or self.optimizer, lambda step: run.share_of_high_rate(step))
        return self.lr_scheduler


def prepare_text(run, rows, work):
    for name, texts in zip(("train", "held-out"), read_texts(rows), strict=True):
        if not (work / f"{name}.pt").exists():
            torch.save(token_ids(run.tokenizer(), texts), work / f"{name}.pt")


def trainer_for(run, model, work, out, seed, **changes):
    settings = {"max_steps": run.end, "per_device_train_batch_size": run.batch, "learning_rate": run.high_rate}
    settings |= {"adam_beta2": 0.95, "logging_steps": 1, "save_strategy": "no"}
    trainer = ScheduledTrainer(
        model,
        TrainingArguments(out, seed=seed, disable_tqdm=True, use_cpu=True, **settings | changes),
        data_collator=lambda windows: dict.fromkeys(("input_ids", "labels"), torch.stack(windows)),
        train_dataset=torch.load(work / "train.pt").unfold(0, LENGTH, LENGTH // 8),
        processing_class=run.tokenizer(),
    )
    trainer.run = run
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def held_out_batches(run, work):
    windows = torch.load(work / "held-out.pt").unfold(0, LENGTH, 2 * LENGTH)
    return windows[torch.randperm(len(windows), generator=torch.Generator())].split(run.batch)[: run.held_out_batches]


def kept(path, make):
    """The record of a run, as series by step. It is run only if `path` doesn't hold it yet."""
    if not path.exists():
        path.write_text(json.dumps(make()))
    return {name: {int(s): v for s, v in series.items()} for name, series in json.loads(path.read_text()).items()}


@dataclass(frozen=True)
class Experiment:
    run: Run
    work: Path
    seed: int

    @property
    def folder(self):
        return self.work / f"run-{self.seed}"

    def failed_run(self):
        def make():
            saving = {"save_strategy": "steps", "save_steps": self.run.save_every}
            return self._train(self.run, self.run.new_model(self.seed), self.run.stopped, **saving)

        return kept(self.work / f"failed-{self.seed}.json", make)

    def cured(self, name):
        """Its records to the run's last step, and for as many steps as rolling back takes."""
        to_the_end = self._resumed(name, self.run.end)
        start = min(to_the_end["held_out"])
        longer = self._resumed(name, start + self.run.end - self.run.raised)
        shutil.rmtree(self.work / f"{name}-{self.seed}", ignore_errors=True)
        return to_the_end, longer

    def _resumed(self, name, end):
        def make():
            checkpoint, run = self._checkpoint_for(name), self.run
            factor = {"high": 1, "quarter": 1 / 4, "low": run.low_rate / run.high_rate}[CURES[name].rate]
            callbacks = [LowerRate(factor), *([QKClip()] if name == "clip" else [])]
            model = AutoModelForCausalLM.from_pretrained(checkpoint)
            return self._train(replace(run, end=end), model, end, str(checkpoint), callbacks)

        return kept(self.work / f"{name}-{end}-{self.seed}.json", make)

    def _checkpoint_for(self, name):
        cure, out = CURES[name], self.work / f"{name}-{self.seed}"
        old = self.folder / f"checkpoint-{self.run.raised if cure.goes_back else self.run.stopped}"
        if name == "fresh":
            if not out.exists():
                qkconvert.convert(old, out, init="ones")
            return out
        if cure.rescue is None:
            return old
        if not out.exists():
            print(qkconvert.rescue(self.folder, out, **cure.rescue).verdict, flush=True)
        return next(out.glob("checkpoint-*"))

    def _train(self, run, model, stop, checkpoint=None, callbacks=(), **changes):
        trainer = trainer_for(run, model, self.work, self.folder, self.seed, **changes)
        recorder = Recorder(held_out_batches(run, self.work), stop)
        for callback in (*callbacks, recorder):
            trainer.add_callback(callback)
        trainer.train(resume_from_checkpoint=checkpoint)
        return recorder.record


def spread(values):
    values = list(values)
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values) if len(values) > 1 else 0:.3f}"


def last_loss(record):
    return record["held_out"][max(record["held_out"])]


def print_table(cured):
    """`cured` has each cure's two records for every seed."""
    print("| cure | from step | loss at the start | at the same last step | after as many steps | highest peak |")
    for name, pairs in cured.items():
        records, longer = zip(*pairs, strict=True)
        starts = [min(record["held_out"]) for record in records]
        cells = [
            CURES[name].label,
            ", ".join(map(str, starts)),
            spread(record["held_out"][start] for record, start in zip(records, starts, strict=True)),
            spread(map(last_loss, records)),
            spread(map(last_loss, longer)),
            f"{max(max(record['peak'].values()) for record in records):,.0f}",
        ]
        print(f"| {' | '.join(cells)} |")
    for one, other in (("default", "latest"), ("advised", "old-rate"), ("advised", "quarter")):
        if one in cured and other in cured:
            gaps = (last_loss(a) - last_loss(b) for (a, _), (b, _) in zip(cured[one], cured[other], strict=True))
            print(f"{CURES[one].label} less {CURES[other].label}, seed by seed: {spread(gaps)}")


def plot(run, failed, cured, path):
    """Lines are means over the seeds, and the loss is also a mean of ten batches."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    loss_axes, peak_axes = figure.subplots(1, 2, sharex=True)

    def draw(records, line, label):
        losses = [start["batch_loss"] | each["batch_loss"] for start, each in zip(failed, records, strict=True)]
        steps = [step for step in records[0]["peak"] if step and all(step in each["peak"] for each in records)]
        means = [statistics.mean(seed[step - back] for seed in losses for back in range(PEAK_EVERY)) for step in steps]
        peaks = [statistics.mean(each["peak"][step] for each in records) for step in steps]
        loss_axes.plot(steps, means, line, label=label, linewidth=1.4)
        peak_axes.plot(steps, peaks, line, linewidth=1.4)

    draw(failed, CURES["alone"].line, None)
    for name, pairs in cured.items():
        draw([record for record, _ in pairs], CURES[name].line, CURES[name].label)
    for axes in (loss_axes, peak_axes):
        for step, event in ((run.raised, "rate raised"), (run.stopped, "run stopped")):
            axes.axvline(step, color="0.8", linewidth=0.8, zorder=0)
            axes.text(step, 1.01, event, transform=axes.get_xaxis_transform(), ha="center", va="bottom", color="0.4")
    loss_axes.set(xlabel="step", ylabel="training loss", xlim=(0.7 * run.raised, run.end), ylim=(1.7, 3.4))
    peak_axes.set(xlabel="step", ylabel="peak attention logit", yscale="log", ylim=(10, None))
    figure.legend(loc="outside lower center", ncols=3, fontsize="small", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--run", choices=RUNS, default="tiny")
    parser.add_argument("--seeds", type=int, nargs="+", default=[20, 21, 22, 23, 24])
    parser.add_argument("--cures", choices=CURES, nargs="*", default=list(CURES)[:6])
    options = parser.parse_args()

    run, work = RUNS[options.run], options.work
    torch.set_flush_denormal(True)  # a one-hot softmax is full of them, and they are slow
    transformers.logging.disable_progress_bar()
    work.mkdir(parents=True, exist_ok=True)
    prepare_text(run, options.rows, work)
    experiments = [Experiment(run, work, seed) for seed in options.seeds]
    failed = [experiment.failed_run() for experiment in experiments]
    cured = {name: [experiment.cured(name) for experiment in experiments] for name in options.cures}
    print_table(cured)
    plot(run, failed, cured, work / "rescue.png")


if __name__ == "__main__":
    main()
