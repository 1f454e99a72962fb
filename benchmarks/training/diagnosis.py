"""Is `inspect RUN` right about runs that fail for other reasons than their logits, or don't fail at all?

    python -m benchmarks.training.diagnosis --work DIR [--seeds 20 21]

DIR holds the failed runs of rescue.py. Each is taken up again while it is still healthy, and given another fate.
"""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, TrainerCallback

import qkconvert
from benchmarks.training.rescue import TINY, trainer_for

RESUMED, TURN, STOPPED, SAVE_EVERY = 650, 675, 725, 25
STEADY = replace(TINY, raised=10**6)


class Fate(TrainerCallback):
    def __init__(self, name):
        self.name, self.step = name, 0

    def on_train_begin(self, args, state, control, model, **_):
        state.save_steps = SAVE_EVERY
        model.register_forward_pre_hook(self.corrupt, with_kwargs=True)

    def on_step_begin(self, args, state, control, **_):
        self.step = state.global_step

    def corrupt(self, model, arguments, batch):
        if self.name == "corrupt batches" and TURN <= self.step < TURN + 10:
            batch |= dict.fromkeys(("input_ids", "labels"), torch.randint_like(batch["labels"], 256))
        return arguments, batch

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        for name, parameter in model.named_parameters():
            if self.name == "fp16 overflow" and self.step == TURN:  # a loss scale that is too high, and no scaler
                parameter.grad = (parameter.grad * 2**24).half().float() / 2**24
            if self.name == "high rate" and ("q_proj" in name or "k_proj" in name or "input_layernorm" in name):
                parameter.grad = None  # which keeps the logits low

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == (STOPPED - RESUMED if self.name == "born high" else STOPPED)


def train(name, work, seed, out):
    old = work / f"run-{seed}"
    model = AutoModelForCausalLM.from_pretrained(old / f"checkpoint-{RESUMED}")
    run = replace(TINY, raised=TURN) if name == "high rate" else STEADY
    if name == "born high":  # a new run, of a model with one sharp layer
        model.model.layers[-1].self_attn.q_proj.weight.data *= 8
    else:
        for step in (50, RESUMED):
            shutil.copytree(old / f"checkpoint-{step}", out / f"checkpoint-{step}")
    trainer = trainer_for(run, model, work, out, seed, save_strategy="steps", save_steps=SAVE_EVERY)
    trainer.add_callback(Fate(name))
    trainer.train(resume_from_checkpoint=name != "born high")


def began_at_the_turn(diagnosis):
    return diagnosis.trouble is not None and diagnosis.trouble.after <= TURN + 1 <= diagnosis.trouble.by


IS_RIGHT = {
    "corrupt batches": lambda found: began_at_the_turn(found) and not found.trouble.rates,
    "fp16 overflow": lambda found: began_at_the_turn(found) and found.trouble.kind == "nan" and found.step == TURN,
    "high rate": lambda found: found.step == TURN and found.advised_rate == TINY.low_rate,
    "born high": lambda found: found.trouble is None and found.logits == "high from the start",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[20, 21, 22, 23, 24])
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    transformers.logging.set_verbosity_error()
    for name, is_right in IS_RIGHT.items():
        right = 0
        for seed in options.seeds:
            out = options.work / f"{name}-{seed}"
            if not out.exists():
                train(name, options.work, seed, out)
            diagnosis = qkconvert.inspect(out).diagnosis
            print(f"  {diagnosis.verdict}", flush=True)
            right += is_right(diagnosis) and not diagnosis.blames_logits
        print(f"{name}: right for {right} of {len(options.seeds)} seeds", flush=True)


if __name__ == "__main__":
    main()
