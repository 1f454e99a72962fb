"""The share of training time that LogitWatch takes at its default.

    python -m benchmarks.cost.watch MODEL ROWS TOKENS [lora]

A real Trainer takes steps of ROWS × TOKENS random tokens. MODEL is a folder, a hub id, or `tiny` for 4 layers of width
128. Every second step is watched, so watched and plain steps share the machine's moods. Times are CPU time, and each
round gives its own ratio, from which the cost of watching one step in 50 follows.
"""

import statistics
import sys
import tempfile
import time

import peft
import torch
import transformers

import qkconvert

ROUNDS, WARM_UP = 8, 1
TINY = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}


class Clock(transformers.TrainerCallback):
    """One goes before the watch and one after it."""

    def __init__(self):
        self.begins, self.ends = [], []

    def on_step_begin(self, *args, **kwargs):
        self.begins.append(time.process_time())

    def on_step_end(self, *args, **kwargs):
        self.ends.append(time.process_time())


def load(name):
    if name == "tiny":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY))
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def train(model, rows, tokens, callbacks):
    steps = 2 * (WARM_UP + ROUNDS)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(model.config.vocab_size, (steps * rows, tokens))]
    options = {"max_steps": steps, "per_device_train_batch_size": rows, "save_strategy": "no", "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
    assert sum("attention/max_logit" in entry for entry in trainer.state.log_history) == steps // 2


def main(name, rows, tokens, lora=None):
    model = peft.get_peft_model(load(name), peft.LoraConfig(r=16)) if lora else load(name)
    transformers.logging.set_verbosity_error()  # it warns of two callbacks of one class
    before, after = Clock(), Clock()
    train(model, int(rows), int(tokens), [before, qkconvert.LogitWatch(every=2), after])

    every, costs = qkconvert.LogitWatch().every, []
    for plain in range(2 * WARM_UP, len(before.ends), 2):
        training = before.ends[plain] - after.begins[plain]
        idle, watched = (
            after.begins[step] - before.begins[step] + after.ends[step] - before.ends[step]
            for step in (plain, plain + 1)
        )
        slowed = before.ends[plain + 1] - after.begins[plain + 1] - training  # by the hooks that catch the batch
        costs.append(((every - 1) * idle + watched + slowed) / (every * training))
    print(
        f"{name}{', LoRA' if lora else ''}, {rows} × {tokens} tokens: {statistics.median(costs):.2%} of training time "
        f"(from {min(costs):.2%} to {max(costs):.2%} in {len(costs)} rounds)"
    )


if __name__ == "__main__":
    main(*sys.argv[1:]) if 4 <= len(sys.argv) <= 5 else sys.exit(__doc__)
