"""Can a run whose attention logits have exploded be rescued, and carry on from the same step?

    python benchmarks/rescue.py ROWS.jsonl --work DIR [--seeds 0 1 2] [--variants alone auto]

transformers' Trainer trains a 4-layer byte-level Llama, whose logits explode at a learning rate of 4e-2. Its checkpoint
is then changed in each way below, and resumed. The same run is also converted early, while it is healthy. A seed takes
about ten minutes on one core. Finished runs are kept in DIR, so the command can be stopped and extended.
"""

import argparse
import json
from pathlib import Path
from statistics import mean

import torch
import transformers
from matplotlib.figure import Figure
from stability import BATCH, LENGTH, SIZES, byte_tokenizer, prepare_text
from torch.optim.lr_scheduler import LambdaLR
from training import held_out_loss
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import qkconvert

LOW_LEARNING_RATE, HIGH_LEARNING_RATE, WARM_UP = 3e-3, 4e-2, 20
HEALTHY, RAISED, DIVERGED, DECAY, END = 350, 700, 900, 1000, 1150  # steps
CLIP, EARLY_STEPS, PEAK_EVERY = 50, 20, 10

VARIANTS = {  # label, style of line, and the arguments of `convert`
    "alone": ("left alone", "C3", None),
    "faithful": ("--max-logit none", ":C1", {"max_logit": "none"}),
    "clip": (f"QK-Clip at {CLIP}", ":C4", None),
    "fresh": ("fresh norms (--init ones)", ":C2", {"init": "ones"}),
    "auto": ("--max-logit auto", "C0", {"max_logit": "auto"}),
}


def learning_rate(step):
    if step < RAISED:
        return LOW_LEARNING_RATE * min(1, (step + 1) / WARM_UP)
    return HIGH_LEARNING_RATE * min(1, (END - step) / (END - DECAY))


def share_of_peak(step):
    return learning_rate(step) / HIGH_LEARNING_RATE


class ScheduledTrainer(Trainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        if self.lr_scheduler is None:  # DeepSpeed asks early, with an optimizer of its own
            self.lr_scheduler = LambdaLR(optimizer or self.optimizer, share_of_peak)
        return self.lr_scheduler


def measuring_attention(module, query, key, value, mask, *, scaling, **options):
    """SDPA, which leaves each head's peak logit on its module. It owes nothing to qkconvert's own measurements."""
    with torch.no_grad():
        logits = query @ key.repeat_interleave(module.num_key_value_groups, 1).mT * scaling
        module.peaks = logits.tril().amax((0, 2, 3))
    return sdpa_attention_forward(module, query, key, value, mask, scaling=scaling, **options)


transformers.AttentionInterface.register("measuring", measuring_attention)
transformers.AttentionMaskInterface.register("measuring", sdpa_mask)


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


class Recorder(TrainerCallback):
    """Stops the run at `stop`, and notes each batch's loss, and the held-out loss and peak logit along the way."""

    def __init__(self, batches, stop):
        self.batches, self.stop = batches, stop
        self.record = {"batch_loss": {}, "held_out": {}, "peak": {}}

    def on_train_begin(self, args, state, control, model, **_):
        self.measure(model, state.global_step, in_full=True)

    def on_step_end(self, args, state, control, model, **_):
        step = state.global_step
        if step % PEAK_EVERY == 0:
            self.measure(model, step, in_full=step in (RAISED, self.stop))
        control.should_save = self.stop == DIVERGED and step in (HEALTHY, DIVERGED)
        control.should_training_stop = step == self.stop

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.record["batch_loss"][state.global_step] = float(logs["loss"])

    def measure(self, model, step, in_full):
        if in_full:
            self.record["held_out"][step] = held_out_loss(model, self.batches)
        self.record["peak"][step] = peak_logit(model, self.batches[0])


def peak_logit(model, batch):
    implementation = model.config._attn_implementation
    model.set_attn_implementation("measuring")
    held_out_loss(model, [batch])
    model.set_attn_implementation(implementation)
    return max(layer.self_attn.peaks.max().item() for layer in model.model.layers)


def trainer_for(model, work, out, seed, **changes):
    settings = {
        "max_steps": END,
        "per_device_train_batch_size": BATCH,
        "learning_rate": HIGH_LEARNING_RATE,
        "adam_beta2": 0.95,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    trainer = ScheduledTrainer(
        model,
        TrainingArguments(out, seed=seed, disable_tqdm=True, use_cpu=True, **settings | changes),
        data_collator=lambda windows: dict.fromkeys(("input_ids", "labels"), torch.stack(windows)),
        train_dataset=torch.load(work / "train.pt").unfold(0, LENGTH, LENGTH // 8),
        processing_class=byte_tokenizer(),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def held_out_batches(work):
    windows = torch.load(work / "held-out.pt").unfold(0, LENGTH, 2 * LENGTH)
    return windows[torch.randperm(len(windows), generator=torch.Generator())].split(BATCH)[:-1]


def new_model(seed):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES))


def train(model, work, seed, stop, checkpoint=None, callbacks=()):
    trainer = trainer_for(model, work, work / f"run-{seed}", seed)
    recorder = Recorder(held_out_batches(work), stop)
    for callback in (*callbacks, recorder):
        trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return recorder.record


def kept(path, run):
    """The record of a run, as series by step. It is run only if `path` doesn't hold it yet."""
    if not path.exists():
        path.write_text(json.dumps(run()))
    return {name: {int(s): v for s, v in series.items()} for name, series in json.loads(path.read_text()).items()}


def explode_logits(work, seed):
    return kept(work / f"start-{seed}.json", lambda: train(new_model(seed), work, seed, DIVERGED))


def resume(work, seed, variant, start=DIVERGED, stop=END):
    def run():
        checkpoint, options = work / f"run-{seed}" / f"checkpoint-{start}", VARIANTS[variant][2]
        if options is not None:
            out = checkpoint.with_name(f"{variant}-{start}")
            qkconvert.convert(checkpoint, out, data=work / "train.txt", overwrite=True, **options)
            checkpoint = out
        model = AutoModelForCausalLM.from_pretrained(checkpoint)
        return train(model, work, seed, stop, checkpoint, [QKClip()] if variant == "clip" else [])

    return kept(work / f"{variant}-{start}-{seed}.json", run)


def print_tables(starts, diverged, healthy):
    """Each argument holds a record for every seed; the last two, for each variant. A cell lists the seeds."""

    def cell(values, form=".3f"):
        return " / ".join(format(value, form) for value in values)

    print("| at step 900 | held-out loss just after | worst of 20 batches | loss at the end | highest peak logit |")
    for variant, runs in diverged.items():
        after, end = (cell(run["held_out"][step] for run in runs) for step in (DIVERGED, END))
        worst = cell((max(early_losses(run, DIVERGED)) for run in runs), ".2f")
        peak = cell((max(run["peak"].values()) for run in runs), ",.0f")
        print(f"| {VARIANTS[variant][0]} | {after} | {worst} | {end} | {peak} |")

    pairs = list(zip(starts, healthy, strict=True))
    gaps = (torch.tensor(early_losses(new, HEALTHY)) - torch.tensor(early_losses(old, HEALTHY)) for old, new in pairs)
    print(f"\nConverted at step {HEALTHY}, the most that one of the next 20 batches lost: {cell(map(max, gaps))}")
    for name, runs in (("left alone", starts), ("converted", healthy)):
        print(f"Held-out loss at step {RAISED}, {name}: {cell(run['held_out'][RAISED] for run in runs)}")


def early_losses(run, start):
    return [run["batch_loss"][start + 1 + step] for step in range(EARLY_STEPS)]


def plot(starts, diverged, healthy, path):
    """Lines are means over the seeds, and the loss is also a mean of ten batches."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss_axes, peak_axes = figure.subplots(1, 2, sharex=True)

    def draw(runs, style, label):
        losses = [start["batch_loss"] | run["batch_loss"] for start, run in zip(starts, runs, strict=True)]
        steps = [step for step in runs[0]["peak"] if step]
        means = [mean(seed[step - back] for seed in losses for back in range(PEAK_EVERY)) for step in steps]
        loss_axes.plot(steps, means, style, label=label, linewidth=1.4)
        peak_axes.plot(steps, [mean(run["peak"][step] for run in runs) for step in steps], style, linewidth=1.4)

    draw(starts, "C3", None)
    for variant, runs in diverged.items():
        draw(runs, VARIANTS[variant][1], VARIANTS[variant][0])
    draw(healthy, "--k", "converted while healthy")
    for axes in (loss_axes, peak_axes):
        for step, event in ((RAISED, "rate raised"), (DIVERGED, "rescue")):
            axes.axvline(step, color="0.8", linewidth=0.8, zorder=0)
            axes.text(step, 1.01, event, transform=axes.get_xaxis_transform(), ha="center", va="bottom", color="0.4")
    loss_axes.set(xlabel="step", ylabel="training loss", xlim=(250, END), ylim=(1.8, 3.4))
    peak_axes.set(xlabel="step", ylabel="peak attention logit", yscale="log", ylim=(5, None))
    loss_axes.legend(loc="upper left", fontsize="small", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--variants", choices=VARIANTS, nargs="+", default=list(VARIANTS))
    options = parser.parse_args()

    work, seeds = options.work, options.seeds
    torch.set_flush_denormal(True)  # a one-hot softmax is full of them, and they are slow
    transformers.logging.disable_progress_bar()
    work.mkdir(parents=True, exist_ok=True)
    prepare_text(options.rows, work)
    starts = [explode_logits(work, seed) for seed in seeds]
    diverged = {variant: [resume(work, seed, variant) for seed in seeds] for variant in options.variants}
    healthy = [resume(work, seed, "faithful", HEALTHY, RAISED) for seed in seeds]
    print_tables(starts, diverged, healthy)
    plot(starts, diverged, healthy, work / "rescue.png")


if __name__ == "__main__":
    main()
