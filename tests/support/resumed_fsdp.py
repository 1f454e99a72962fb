"""Train under FSDP 2 on CPU processes, convert the checkpoint, and resume. Run by torchrun, with a folder to work in.

accelerate itself picks FSDP only on accelerators, so it is told to here. The rest is its own code and the Trainer's.
"""

import shutil
import sys
from functools import partial
from pathlib import Path

import accelerate
import resuming
import tiny
import torch
import torch.distributed as dist
from ranks import finish
from torch.distributed.tensor import DTensor
from transformers import Trainer

import qkconvert


def sharding_trainer(state_dict_type, *arguments, version=2, **options):
    trainer = Trainer(*arguments, callbacks=[qkconvert.LogitWatch()], **options)
    trainer.is_fsdp_enabled = True
    for state in (accelerate.PartialState(), trainer.accelerator.state):
        state.distributed_type = accelerate.DistributedType.FSDP
        state.device = torch.device("cpu")  # FSDP 1 takes "cpu:0" for another device
    trainer.accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=version,
        auto_wrap_policy="transformer_based_wrap",
        **{"reshard_after_forward": True} if version == 2 else {"use_orig_params": True},
        state_dict_type=state_dict_type,
    )
    return trainer


def convert_on_one(base, checkpoint, out):
    dist.barrier()
    if dist.get_rank() == 0:
        tiny.convert(checkpoint, out, config=tiny.save(base, "qwen2", tie_word_embeddings=True), tokenizer=base)
    dist.barrier()


def rescue_on_one(checkpoint, out):
    """Through `rescue`, which must find the config and the tokenizer in the run's folder."""
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.copy(tiny.TRAINED / "config.json", checkpoint.parent)
        tiny.tokenizer().save_pretrained(checkpoint.parent)
        rescued = qkconvert.rescue(checkpoint.parent, out.with_name("new"), step=resuming.SAVED, tokens=tiny.TOKENS)
        Path(rescued.out).rename(out)
    dist.barrier()


def check_fsdp_1(work):
    """accelerate loads only the entries that its optimizer has already, so a step count would start again."""
    first = resuming.trainer(tiny.model(), work / "first", partial(sharding_trainer, "SHARDED_STATE_DICT", version=1))
    first.train()
    dist.barrier()
    if dist.get_rank() == 0:
        base = tiny.save(work / "base")
        tiny.convert(work / f"first/checkpoint-{resuming.SAVED}", work / "out", config=base, tokenizer=base)
    dist.barrier()
    second = resuming.trainer(
        tiny.load(work / "out"), work / "second", partial(sharding_trainer, "SHARDED_STATE_DICT", version=1)
    )
    second.train(resume_from_checkpoint=str(work / "out"))
    assert {int(state["step"]) for state in second.optimizer.state.values()} == {resuming.STEPS}


if __name__ == "__main__":
    for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
        work, model = Path(sys.argv[1], kind), tiny.model("qwen2", tie_word_embeddings=True)
        if "--losses" in sys.argv:
            resuming.compare_losses(work, partial(sharding_trainer, kind), rescue_on_one)
            continue
        _, resumed = resuming.resume_and_compare(
            model, work, partial(sharding_trainer, kind), partial(convert_on_one, work / "base")
        )
        assert all(isinstance(parameter, DTensor) for parameter in resumed.model.parameters())
    check_fsdp_1(Path(sys.argv[1], "fsdp1"))
    finish()
