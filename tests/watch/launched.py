"""A user's training script, which knows nothing of qkconvert: `launched.py OUT [OPTION...]`."""

import os
import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

out, options = Path(sys.argv[1]), sys.argv[2:]
source = out.parent / "source"
settings = {"max_steps": 8, "learning_rate": 1e-4, "save_steps": 100, "use_cpu": True, "disable_tqdm": True}
if "zero" in options:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # optional, and slow to compile
    zero = {"stage": 2, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    config = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero}
    settings |= {"deepspeed": config, "ddp_backend": "gloo"}


class Explosion(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, optimizer, **kwargs):
        with (out.parent / f"steps-{os.environ.get('RANK', 0)}").open("a") as log:
            log.write(f"{state.global_step} ")
        if state.global_step == 4:
            model.model.layers[1].self_attn.q_proj.weight.data *= 300
            if "zero" in options:
                optimizer.optimizer.refresh_fp32_params()


tokenizer, model = AutoTokenizer.from_pretrained(source), AutoModelForCausalLM.from_pretrained(source)
text = (out.parent / "text.txt").read_text("utf-8")
windows = torch.tensor(tokenizer(text).input_ids).unfold(0, 64, 64)
shared = {"processing_class": tokenizer, "callbacks": [Explosion()]}
if "own-watch" in options:
    import qkconvert

    shared["callbacks"].append(qkconvert.LogitWatch(every=4))
if "trl" in options:
    import datasets
    import trl

    arguments = trl.SFTConfig(str(out), bf16=False, gradient_checkpointing=True, **settings)
    trainer = trl.SFTTrainer(
        model, arguments, train_dataset=datasets.Dataset.from_dict({"input_ids": windows}), **shared
    )
else:
    rows = [{"input_ids": ids, "labels": ids} for ids in windows]
    trainer = transformers.Trainer(model, transformers.TrainingArguments(out, **settings), train_dataset=rows, **shared)
    trainer.data_collator = transformers.default_data_collator
trainer.train()
trainer.save_state()
