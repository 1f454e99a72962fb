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
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import Trainer

import qkconvert


def sharding_trainer(state_dict_type, *arguments, **options):
    trainer = Trainer(*arguments, **options)
    trainer.is_fsdp_enabled = True
    for state in (accelerate.PartialState(), trainer.accelerator.state):
        state.distributed_type = accelerate.DistributedType.FSDP
    trainer.accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        reshard_after_forward=True,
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
        shutil.copy(Path(__file__).parent / "trained/config.json", checkpoint.parent)
        tiny.tokenizer().save_pretrained(checkpoint.parent)
        rescued = qkconvert.rescue(checkpoint.parent, out.with_name("new"), step=resuming.SAVED, tokens=tiny.TOKENS)
        Path(rescued.out).rename(out)
    dist.barrier()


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
    dist.destroy_process_group()
