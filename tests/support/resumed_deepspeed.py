"""Train under real DeepSpeed on CPU processes, convert the checkpoint, and resume.

Run by torchrun, with a folder to work in and the names of some of `RUNS`. What each run saw is left in its seen.pt.
"""

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

import accelerate
import tiny
import torch
import torch.distributed as dist
import transformers
from ranks import finish
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import qkconvert.modeling

SAVED, AFTER, PLANNED = 30, 20, 80
TORCHS_LINEAR = torch.nn.functional.linear  # stage 3 leaves its own in the process, and that rounds otherwise
BATCH, LENGTH, LEARNING_RATE = 4, 32, 3e-3
# Odd sizes, so that partitions need padding.
SIZES = {"hidden_size": 33, "intermediate_size": 47, "vocab_size": 259, "initializer_range": 0.05}
SIZES |= {"num_attention_heads": 3, "num_key_value_heads": 1}
ADAMW = {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": 0.0, "torch_adam": True}}
WARM_UP = {"warmup_num_steps": 10, "warmup_min_lr": 0, "warmup_max_lr": LEARNING_RATE, "total_num_steps": PLANNED}
IN_JSON = {"optimizer": ADAMW, "scheduler": {"type": "WarmupDecayLR", "params": WARM_UP}}
GATHERED = {"stage3_gather_16bit_weights_on_model_save": True}
ROUND_ROBIN = {"round_robin_gradients": True}
MUON = IN_JSON | {"optimizer": {"type": "Muon", "params": {"lr": LEARNING_RATE, "torch_adam": True}}}
OWN_ADAM = IN_JSON | {"optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": 0.0}}}
CPU = {"device": "cpu"}
OFFLOAD = {"offload_optimizer": CPU}
TIED = {"tie_word_embeddings": True}


@dataclass(frozen=True)
class Run:
    stage: int | None  # None is DDP
    precision: str = "fp32"
    loop: str = "trainer"
    family: str = "llama"
    model: dict = field(default_factory=dict)
    optim: str = "adamw_torch"
    frozen: str = "^$"
    zero: dict = field(default_factory=dict)
    json: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)  # of the conversion
    has_qk_norm: bool = False

    @property
    def has_adams_moments(self):
        return self.optim == "adamw_torch" and self.json is not MUON


RUNS = {
    "zero3-bf16": Run(3, "bf16", model=TIED, frozen=r"layers\.0\.", zero={"sub_group_size": 2500}),
    "zero2-fp16": Run(2, "fp16", "engine", "qwen2", frozen="embed", zero=ROUND_ROBIN | {"parameter_alignment": True}),
    "ddp": Run(None),
    "zero1": Run(1),
    "zero2": Run(2),
    "zero3": Run(3),
    "zero2-bf16": Run(2, "bf16", model=TIED, frozen=r"layers\.0\."),
    "zero3-fp16": Run(3, "fp16", zero=GATHERED, json=IN_JSON, options={"bias": True}),
    "bf16-optimizer": Run(1, "bf16", json={"data_types": {"grad_accum_dtype": "fp32"}}),
    "accelerate": Run(2, "bf16", "accelerate", model=TIED),
    "attention-only": Run(2, "bf16", frozen="^(?!.*self_attn)"),
    "phi3": Run(2, "bf16", family="phi3", model={"hidden_size": 48}),
    "granite": Run(3, "bf16", family="granite"),
    "mixtral": Run(2, "bf16", family="mixtral"),
    "has-qk-norm": Run(3, "bf16", has_qk_norm=True, options={"max_logit": 10}),
    "offload2": Run(2, "bf16", zero=OFFLOAD, json={"zero_force_ds_cpu_optimizer": False}),
    "offload3": Run(3, "bf16", zero=OFFLOAD | {"offload_param": CPU}, json={"zero_force_ds_cpu_optimizer": False}),
    # DeepSpeed compiles these two optimizers first.
    "cpu-adam": Run(3, "bf16", zero=OFFLOAD, json=OWN_ADAM),
    "fused-adam": Run(2, "bf16", json=OWN_ADAM),
    "round-robin": Run(2, zero=ROUND_ROBIN),
    "muon2": Run(2, "bf16", "engine", json=MUON),
    "muon3": Run(3, "bf16", "engine", zero={"reduce_scatter": False}, json=MUON),
    "8-bit": Run(2, "bf16", optim="adamw_bnb_8bit"),
    "8-bit-shifted": Run(3, family="phi3", model={"hidden_size": 48}, optim="adamw_bnb_8bit", options={"bias": True}),
    "adafactor": Run(2, optim="adafactor"),
    "zero0": Run(0),
    "zero0-bf16": Run(0, "bf16", model=TIED, frozen=r"layers\.0\."),
}


def deepspeed_config(run):
    config = {"train_micro_batch_size_per_gpu": BATCH, "gradient_accumulation_steps": 1, "gradient_clipping": 1.0}
    config["zero_optimization"] = {"stage": run.stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    config["zero_optimization"] |= run.zero
    if run.precision == "bf16":
        config["bf16"] = {"enabled": True}
    if run.precision == "fp16":
        config["fp16"] = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 7}
    return config | run.json


def rows():
    text = (Path(qkconvert.__file__).parent / "data/samples/prose.txt").read_text(encoding="utf-8")
    ids = torch.tensor(tiny.tokenizer()(text).input_ids)
    return ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)


def snapshot(engine, run):
    """Each parameter's weight and state in full, as DeepSpeed's own tools gather them."""
    from deepspeed import utils, zero

    if run.stage in (1, 2):  # until then, DeepSpeed's tools find the moments of the first group only
        engine.optimizer._relink_hp_params_optimizer_state()
    seen = {}
    for name, parameter in engine.module.named_parameters():
        with zero.GatheredParameters([parameter], enabled=run.stage == 3):
            seen[name] = {"weight": parameter.detach().clone()}
        if run.stage and parameter.requires_grad and run.zero != ROUND_ROBIN:  # then the tools look in the wrong place
            seen[name]["master"] = utils.safe_get_full_fp32_param(parameter).clone()
            for key in ("exp_avg", "exp_avg_sq") if run.has_adams_moments else ():
                seen[name][key] = utils.safe_get_full_optimizer_state(parameter, key).clone()
    return seen


class Witness(transformers.TrainerCallback):
    def __init__(self, run, trainer):
        self.run, self.trainer = run, trainer

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == SAVED:
            self.state = snapshot(self.trainer.model_wrapped, self.run)

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == SAVED + AFTER


def by_trainer(run, load, folder, checkpoint):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=PLANNED,
        warmup_steps=10,
        learning_rate=LEARNING_RATE,
        weight_decay=0.0 if "optimizer" in run.json else 0.1,
        optim=run.optim,
        per_device_train_batch_size=BATCH,
        bf16=run.precision == "bf16",
        fp16=run.precision == "fp16",
        deepspeed=None if run.stage is None else deepspeed_config(run),
        ddp_backend="gloo",
        save_steps=SAVED,
        logging_steps=1,
        disable_tqdm=True,
        use_cpu=True,
    )
    data = [{"input_ids": ids, "labels": ids} for ids in rows()]
    collate = transformers.default_data_collator
    trainer = transformers.Trainer(load(), arguments, collate, data, processing_class=tiny.tokenizer())
    trainer.remove_callback(transformers.PrinterCallback)
    witness = Witness(run, trainer)
    trainer.add_callback(witness)
    if checkpoint:
        trainer.add_callback(qkconvert.LogitWatch())
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    logs = [log for log in trainer.state.log_history if "loss" in log and log["step"] > SAVED]
    return witness.state, [log["loss"] for log in logs], [log["learning_rate"] for log in logs]


def own_optimizer(model):
    """Three groups, and a schedule."""
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    groups = [
        {"params": [p for name, p in named if "layers" in name and p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for name, p in named if "layers" not in name and p.ndim > 1], "lr": 2 * LEARNING_RATE},
        {"params": [p for name, p in named if p.ndim == 1]},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LEARNING_RATE, weight_decay=0.0)
    return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 10, PLANNED)


def own_loop(run, engine, start, save, step):
    ranks, data = dist.get_world_size(), rows()
    losses, rates = [], []
    watch = qkconvert.LogitWatch().start(engine, engine.optimizer) if start else None
    for number in range(start, SAVED + AFTER):
        if number == SAVED:
            save()
            state = snapshot(engine, run)
        ids = data[(number * ranks + dist.get_rank()) * BATCH :][:BATCH]
        loss = engine(ids, labels=ids, use_cache=False).loss
        step(loss)
        if watch:
            watch.step(number + 1, ids)
        losses.append(loss.item())
        rates.append([*engine.get_lr(), getattr(engine.optimizer, "cur_scale", 1)])
    return state, losses[-AFTER:], rates[-AFTER:]


def by_engine(run, load, folder, checkpoint):
    import deepspeed

    model = load()
    optimizer, schedule = (None, None) if "optimizer" in run.json else own_optimizer(model)
    parameters = None if optimizer else list(model.parameters())
    engine, *_ = deepspeed.initialize(None, model, optimizer, parameters, None, schedule, config=deepspeed_config(run))
    start = engine.load_checkpoint(checkpoint)[1]["place"] if checkpoint else 0

    def step(loss):
        engine.backward(loss)
        engine.step()

    def save():
        engine.save_checkpoint(folder / f"checkpoint-{SAVED}", client_state={"place": SAVED})

    return own_loop(run, engine, start, save, step)


def by_accelerate(run, load, folder, checkpoint):
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=deepspeed_config(run))
    accelerator, model = accelerate.Accelerator(deepspeed_plugin=plugin), load()
    engine, *_ = accelerator.prepare(model, *own_optimizer(model))
    if checkpoint:
        accelerator.load_state(checkpoint)

    def save():
        accelerator.save_state(folder / f"checkpoint-{SAVED}")

    return own_loop(run, engine, engine.global_steps, save, accelerator.backward)


def train(run, model_folder, folder, checkpoint=None):
    def load():
        model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, experts_implementation="eager")
        for name, parameter in model.named_parameters():
            parameter.requires_grad = not re.search(run.frozen, name)
        return model

    loop = {"trainer": by_trainer, "engine": by_engine, "accelerate": by_accelerate}[run.loop]
    state, losses, rates = loop(run, load, folder, checkpoint)
    unset_hf_deepspeed_config()  # or ZeRO 3 would shard every model that is built from here on
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    return {"state": state, "losses": losses, "rates": rates}


def save_base(run, base):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny.config(run.family, **SIZES | run.model))
    if run.has_qk_norm:
        qkconvert.patch(model, tiny.tokenizer(), tokens=tiny.TOKENS)
    model.save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)


def on_one_rank(work, *arguments, **options):
    dist.barrier()
    if dist.get_rank() == 0:
        work(*arguments, **options)
    dist.barrier()


def save_seen(run, before, after, path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    for seen in (before, after):
        folder = seen.pop("folder")
        if run.stage and "data_types" not in run.json:  # it doesn't take what BF16_Optimizer saves
            seen["zero_to_fp32"] = get_fp32_state_dict_from_zero_checkpoint(str(folder))
    torch.save({"before": before, "after": after}, path)


def rescue(run, work):
    base, checkpoint, out = work / "base", work / "first" / f"checkpoint-{SAVED}", work / "out"
    on_one_rank(save_base, run, base)
    before = train(run, base, work / "first")
    borrowed = {} if run.loop == "trainer" else {"config": base, "tokenizer": base}
    torch.nn.functional.linear = TORCHS_LINEAR
    on_one_rank(tiny.convert, checkpoint, out, **borrowed, **run.options)
    after = train(run, out, work / "second", out)
    on_one_rank(save_seen, run, before | {"folder": checkpoint}, after | {"folder": out}, work / "seen.pt")


def start_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # optional, and minutes to compile
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for fast fp16, but slow will do
    deepspeed.init_distributed("gloo")


if __name__ == "__main__":
    start_deepspeed()
    for name in sys.argv[2:]:
        rescue(RUNS[name], Path(sys.argv[1], name))
    finish()
