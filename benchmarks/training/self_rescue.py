"""Does a diverging run rescue itself, given only LogitWatch(rescue=True)?

    python -m benchmarks.training.self_rescue ROWS.jsonl --work DIR [--seeds 0 11 12] [--setups one ddp fsdp zero]

The run is rescue.py's. Its script always builds the source model and resumes from the last checkpoint, and is started
again whenever it stops early, as a job scheduler would. `one` and `ddp` begin at the untouched run's last healthy
checkpoint, and are also started again from a checkpoint after their rescue. `fsdp` and `zero` begin at step 0.
A whole run takes about four minutes of one core. Finished runs are kept in DIR.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import accelerate
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor
from transformers.trainer_utils import get_last_checkpoint

import qkconvert
from benchmarks.common import held_out_loss
from benchmarks.training.rescue import TINY, held_out_batches, peak_logit, prepare_text, trainer_for
from benchmarks.training.stability import BATCH

PROCESSES = {"alone": 1, "one": 1, "ddp": 2, "fsdp": 2, "zero": 2}
SAVE_EVERY = 100
KILLED_AFTER = 1100  # the restart has this checkpoint to go on from
MOST_STARTS = 6


def job(work, out, seed, setup):
    """The user's script. Each process saves its own final weights."""
    changes = {"save_strategy": "steps", "save_steps": SAVE_EVERY}
    if PROCESSES[setup] > 1:
        changes |= {"per_device_train_batch_size": BATCH // PROCESSES[setup], "ddp_backend": "gloo"}
    if setup == "zero":
        changes["deepspeed"] = zero_config()
    trainer = trainer_for(TINY, TINY.new_model(seed), work, out, seed, **changes)
    if setup == "fsdp":
        force_fsdp(trainer)
    trainer.add_callback(qkconvert.LogitWatch(rescue=setup != "alone"))
    trainer.train(resume_from_checkpoint=get_last_checkpoint(out) is not None)

    if trainer.state.global_step == TINY.end:
        weights = trainer.model.state_dict()
        whole = {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in weights.items()}
        save_file({name: each.clone() for name, each in whole.items()}, final_weights(out, trainer.args.process_index))
    trainer.accelerator.wait_for_everyone()


def zero_config():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # optional, and slow to compile
    left_to_trainer = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping")
    zero = {"stage": 2, "reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6}
    return dict.fromkeys(left_to_trainer, "auto") | {"zero_optimization": zero}


def force_fsdp(trainer):
    """accelerate itself picks FSDP only on accelerators."""
    trainer.is_fsdp_enabled = True
    for state in (accelerate.PartialState(), trainer.accelerator.state):
        state.distributed_type = accelerate.DistributedType.FSDP
    trainer.accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="SHARDED_STATE_DICT"
    )


def final_weights(out, rank):
    return out / f"final-{rank}.safetensors"


def run_to_the_end(work, name, seed, setup, checkpoint=None):
    """Return the run's folder. It begins with a copy of `checkpoint`, if one is given."""
    out = work / f"{name}-{seed}"
    if not out.exists():
        out.mkdir()
        if checkpoint:
            shutil.copytree(checkpoint, out / checkpoint.name)
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={PROCESSES[setup]}"]
    launcher = [sys.executable, *torchrun] if PROCESSES[setup] > 1 else [sys.executable]
    for _ in range(MOST_STARTS):
        if final_weights(out, 0).exists():
            return out
        subprocess.run(
            [*launcher, "-m", __spec__.name, "job", work, out, str(seed), setup], check=False
        )  # a rescue may stop it
    raise RuntimeError(f"{out} did not end in {MOST_STARTS} starts.")


def describe(work, out):
    """The held-out loss and the peak logit at the end, by transformers alone, and the steps of the rescues."""
    last = out / f"checkpoint-{TINY.end}"
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(last))
    missing = model.load_state_dict(load_file(final_weights(out, 0)), strict=False).missing_keys
    assert not missing, missing
    batches = held_out_batches(TINY, work)
    history = json.loads((last / "trainer_state.json").read_text())["log_history"]
    rescues = [entry["step"] for entry in history if "rescue/ceiling" in entry]
    peak = max(peak_logit(model, batch) for batch in batches)
    return f"loss {held_out_loss(model, batches):.3f}, peak logit {peak:,.0f}, rescued at steps {rescues}"


def are_equal(one, other):
    one, other = load_file(one), load_file(other)
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def compare(work, seed, setups):
    alone = run_to_the_end(work, "alone", seed, "alone")
    print(f"seed {seed}, left alone: {describe(work, alone)}", flush=True)
    for setup in setups:
        is_live = setup in ("one", "ddp")
        out = run_to_the_end(work, setup, seed, setup, alone / f"checkpoint-{TINY.raised}" if is_live else None)
        findings = [describe(work, out)]
        if setup == "ddp":
            findings.append(f"replicas equal: {are_equal(final_weights(out, 0), final_weights(out, 1))}")
        if is_live:
            again = run_to_the_end(work, f"{setup}-killed", seed, setup, out / f"checkpoint-{KILLED_AFTER}")
            findings.append(f"same end after a restart: {are_equal(final_weights(out, 0), final_weights(again, 0))}")
        print(f"seed {seed}, {setup}: {'; '.join(findings)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 11, 12])
    parser.add_argument("--setups", choices=list(PROCESSES)[1:], nargs="*", default=list(PROCESSES)[1:])
    options = parser.parse_args()

    options.work.mkdir(parents=True, exist_ok=True)
    prepare_text(TINY, options.rows, options.work)
    for seed in options.seeds:
        compare(options.work, seed, options.setups)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # a one-hot softmax is full of them, and they are slow
    transformers.logging.disable_progress_bar()
    if sys.argv[1:2] == ["job"]:
        work, out, seed, setup = sys.argv[2:]
        job(Path(work), Path(out), int(seed), setup)
    else:
        main()
