"""Rescues and `patch` on two CPU processes. Run by torchrun, with the kind of parallelism and a folder to work in."""

import copy
import os
import sys
from datetime import timedelta
from pathlib import Path

import accelerate
import pytest
import resuming
import tiny
import torch
import torch.distributed as dist
import transformers
from ranks import finish
from test_watch import true_peaks
from test_watch_rescue import WINDOWS, assert_same_weights, calm, rescues, run, script
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import qkconvert
from qkconvert.live import replicas, swapping
from qkconvert.watch import rescue
from qkconvert.watch.run import WatchedRun

TWO = {"ddp_backend": "gloo", "per_device_train_batch_size": 8}


def assert_replicas_are_equal(model):
    replicas = [None, None]
    dist.all_gather_object(replicas, model.state_dict())
    torch.testing.assert_close(*replicas, rtol=0, atol=0)


def check_trainer(out):
    whole = run(out, **TWO)
    assert rescues(whole) == [4]
    assert_replicas_are_equal(whole.model)
    dist.barrier()
    assert_same_weights(run(out / "again", resume=str(out / "checkpoint-4"), **TWO).model, whole.model)


def check_patch(family, is_given_wrapper, **options):
    """The gradients must be the mean of both processes' batches, and a communication hook must go on running."""
    model, hooked = tiny.model(family), []
    ddp = DistributedDataParallel(model, **options)
    ddp.register_comm_hook(None, lambda state, bucket: hooked.append(1) or allreduce_hook(None, bucket))
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=1e-4)
    batches = WINDOWS[:8].split(4)
    own = batches[dist.get_rank()]

    def train():
        for _ in range(2):
            optimizer.zero_grad()
            ddp(own, labels=own).loss.backward()
            optimizer.step()

    train()
    given = ddp if is_given_wrapper else model
    assert qkconvert.patch(given, tiny.tokenizer(), optimizer=optimizer, tokens=256, max_kl=100).passed
    hooked.clear()
    train()
    assert hooked
    assert_replicas_are_equal(model)

    gain = model.model.layers[0].self_attn.q_norm.weight
    optimizer.zero_grad()
    ddp(own, labels=own).loss.backward()
    (mean,) = torch.autograd.grad(sum(model(ids, labels=ids).loss for ids in batches) / 2, gain)
    torch.testing.assert_close(gain.grad, mean)


def check_that_a_failure_in_one_process_changes_neither():
    model = tiny.model()
    ddp = DistributedDataParallel(model)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception, match="division by zero"):
        if dist.get_rank() == 1:
            patch.setattr(swapping, "_prove_norms_run", lambda *_: 1 / 0)
        qkconvert.patch(model, tiny.tokenizer(), tokens=256, max_kl=100)
    assert_same_weights(model, tiny.model())
    ddp(tiny.IDS, labels=tiny.IDS).loss.backward()


def check_that_all_agree(out):
    """One process fails, first to make the group and then to get ready. Both must train on, unchanged."""

    def fail(*arguments, **options):
        raise RuntimeError("Unable to find interface")

    for owner, name in ((dist.distributed_c10d, "_new_process_group_helper"), (rescue, "LiveOptimizer")):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(replicas, "_FIRST_CONTACT", timedelta(seconds=2))
            if dist.get_rank() == 1:
                patch.setattr(owner, name, fail)
            trainer = run(out / name, **TWO, max_steps=5)
        assert (trainer.state.global_step, rescues(trainer)) == (5, [])


def sharded_script(kind, out, model):
    changes = TWO | {"save_steps": 3, "save_total_limit": 1}
    if kind.startswith("zero"):
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # optional, and slow to compile
        zero = {"stage": int(kind[-1]), "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
        config = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero}
        return script(out, model, explosions=(), deepspeed=config, **changes)

    trainer = script(out, model, explosions=(), **changes)
    trainer.is_fsdp_enabled = True  # accelerate itself picks FSDP only on accelerators
    for state in (accelerate.PartialState(), trainer.accelerator.state):
        state.distributed_type = accelerate.DistributedType.FSDP
    trainer.accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["LlamaDecoderLayer"],
        state_dict_type=kind,
    )
    return trainer


def exploded():
    model = calm()
    model.model.layers[1].self_attn.q_proj.weight.data *= 300
    return model


def whole_weights(model):
    weights = model.state_dict()
    return {name: each.full_tensor() if isinstance(each, DTensor) else each.clone() for name, each in weights.items()}


def check_sharded(kind, out):
    source = exploded()  # before ZeRO 3 is set up, which shards each model that is built
    source.save_pretrained(out / "source", is_main_process=os.environ["RANK"] == "0")
    first = sharded_script(kind, out, copy.deepcopy(source))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(WatchedRun, "note_start", lambda *_: None)  # as if it had exploded since
        first.train()
    assert (stopped.value.code, first.state.global_step, rescues(first)) == (75, 2, [2])
    assert (out / "_before-rescue/checkpoint-2/trainer_state.json").exists()
    assert all(name.startswith("source/") for name in resuming.pushed(out))

    if kind == "zero3":
        changed = sharded_script(kind, out, transformers.AutoModelForCausalLM.from_pretrained(out / "source"))
        assert changed.train(resume_from_checkpoint=True).global_step == 8
        peaks = [entry["attention/max_logit"] for entry in changed.state.log_history if "attention/max_logit" in entry]
        assert len(peaks) == 4 and peaks[-1] < 100 < peaks[0]
        return

    second = sharded_script(kind, out, exploded())
    second.args.save_total_limit = None
    second.train(resume_from_checkpoint=True)
    assert (second.state.global_step, rescues(second)) == (8, [2])
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(out / "checkpoint-8"))
    model.load_state_dict(whole_weights(second.model))
    assert max(true_peaks(model, WINDOWS[:4])) < 100
    assert model(WINDOWS[:4], labels=WINDOWS[:4]).loss < source(WINDOWS[:4], labels=WINDOWS[:4]).loss + 0.1

    dist.barrier()
    third = sharded_script(kind, out / "again", exploded())
    third.train(resume_from_checkpoint=str(out / "checkpoint-6"))
    torch.testing.assert_close(whole_weights(third.model), model.state_dict())


if __name__ == "__main__":
    kind, out = sys.argv[1], Path(sys.argv[2])
    if kind == "ddp":
        check_trainer(out)
        check_that_all_agree(out)
        check_patch("llama", is_given_wrapper=False, static_graph=True)
        check_patch("phi3", is_given_wrapper=True, gradient_as_bucket_view=True)  # its fused projection is split
        check_that_a_failure_in_one_process_changes_neither()
    else:
        check_sharded(kind, out)
    finish()
