"""The share of training time that `qkconvert watch --rescue` adds, at its default of one watched step in 50.

    python -m benchmarks.cost.launcher MODEL ROWS TOKENS [ROUNDS]

It starts itself under the launcher, as a script that knows nothing of qkconvert. A real Trainer takes steps of
ROWS × TOKENS random tokens. MODEL is a folder, a hub id, or `tiny`. Times are CPU time. Each round of 50 steps gives
its own ratio: the time in the callback that the launcher attached, and in its hooks, over the rest of those steps.
What is paid only once is given apart, in seconds.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import transformers

from benchmarks.cost.watch import load

UNDER_THE_LAUNCHER = "--launched"


def launch(arguments):
    launcher = [sys.executable, "-m", "qkconvert", "watch", "--rescue", "--"]
    subprocess.run([*launcher, sys.executable, "-m", __spec__.name, UNDER_THE_LAUNCHER, *arguments], check=True)
    before = os.times()
    subprocess.run([*launcher, "true"], stderr=subprocess.DEVNULL)
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"once, in the launcher's own processes: {seconds:.1f} s")


class Stopwatch:
    """The time in all of the functions that it has wrapped."""

    def __init__(self):
        self.seconds = 0.0

    def timing(self, function):
        def timed(*args, **kwargs):
            start = time.process_time()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds += time.process_time() - start

        return timed


def train(name, rows, tokens, rounds=8):
    model, rows, tokens, rounds = load(name), int(rows), int(tokens), int(rounds)
    ours, marks = Stopwatch(), []

    transformers.Trainer  # noqa: B018 - the script would import this in any case
    start = time.process_time()
    from qkconvert.options import DEFAULT_EVERY
    from qkconvert.watch import attaching, replay

    importing = time.process_time() - start

    class TimedWatch(attaching.LogitWatch):
        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            return ours.timing(value) if name.startswith("on_") else value

    attaching.LogitWatch = TimedWatch
    replay.NextCall._at_outermost = ours.timing(replay.NextCall._at_outermost)  # it runs within the forward pass

    class Marks(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step % DEFAULT_EVERY == 1:  # the first step also measures what the model came with
                marks.append((time.process_time(), ours.seconds))

    steps = rounds * DEFAULT_EVERY + 2
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(model.config.vocab_size, (steps * rows, tokens))]
    options = {"max_steps": steps, "per_device_train_batch_size": rows, "save_strategy": "no", "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Marks()])
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
    assert sum("attention/max_logit" in entry for entry in trainer.state.log_history) == rounds

    spans = [(later[0] - earlier[0], later[1] - earlier[1]) for earlier, later in itertools.pairwise(marks)]
    costs = [watching / (whole - watching) for whole, watching in spans]
    print(
        f"{name}, {rows} × {tokens} tokens: {statistics.median(costs):.2%} of training time "
        f"(from {min(costs):.2%} to {max(costs):.2%} in {len(costs)} rounds of {spans[0][0]:.0f} s)"
    )
    print(f"once, in the training process: {importing:.1f} s to import, {marks[0][1]:.1f} s to set up")


if __name__ == "__main__":
    if sys.argv[1:2] == [UNDER_THE_LAUNCHER]:
        train(*sys.argv[2:])
    else:
        launch(sys.argv[1:]) if 4 <= len(sys.argv) <= 5 else sys.exit(__doc__)
