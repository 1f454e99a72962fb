"""LogitWatch under DDP and FSDP 2, on two CPU processes that are each given a different text."""

import json
import os
import sys
from pathlib import Path

import accelerate
import pytest
import tiny
import torch
from test_watch_trainer import ROWS, trainer_of, watched
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import qkconvert
from qkconvert.watch.traps import unwrapped_layers_warning


def trainer_for(kind, folder, out, every, layer=None, **arguments):
    trainer = trainer_of(tiny.load(folder), out, every, per_device_train_batch_size=1, ddp_backend="gloo", **arguments)
    trainer.train_dataset = ROWS[:2]
    if kind == "fsdp":  # accelerate itself picks FSDP only on accelerators
        trainer.is_fsdp_enabled, state = True, trainer.accelerator.state
        state.distributed_type = accelerate.DistributedType.FSDP
        state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", transformer_cls_names_to_wrap=layer and [layer]
        )
    return trainer


def weights_after(trainer):
    trainer.train()
    weights = trainer.model.state_dict()
    assert all(isinstance(weight, DTensor) == trainer.is_fsdp_enabled for weight in weights.values())
    return {name: weight.full_tensor() if trainer.is_fsdp_enabled else weight for name, weight in weights.items()}


def main(folder, out):
    for kind in ("ddp", "fsdp"):
        trainer = trainer_for(kind, folder, out, every=2, activation_checkpointing=True)
        weights = weights_after(trainer)
        assert kind == "fsdp" or isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        assert not unwrapped_layers_warning(trainer.model)
        idle = trainer_for(kind, folder, out, every=99, activation_checkpointing=True)
        torch.testing.assert_close(weights, weights_after(idle), rtol=0, atol=0)
        histories = [None, None]
        torch.distributed.all_gather_object(histories, watched(trainer.state.log_history))
        assert histories[0] == histories[1]
        if trainer.is_world_process_zero():
            torch.save(weights, out / f"{kind}.pt")
            (out / f"{kind}.json").write_text(json.dumps(trainer.state.log_history))

    with pytest.raises(qkconvert.InputError, match=r"wrap Qwen2DecoderLayer.* to Qwen3DecoderLayer"):
        trainer_for("fsdp", folder, out, every=2, layer="Qwen2DecoderLayer").train()
    weights_after(trainer_for("fsdp", folder, out, every=2, layer="Qwen3DecoderLayer", max_steps=1))
    model = fully_shard(tiny.load(folder))
    assert "name Qwen3DecoderLayer" in unwrapped_layers_warning(model)[0]
    assert qkconvert.LogitWatch(1).start(model, torch.optim.SGD(model.parameters())).step(1, tiny.IDS)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())  # not left gathered
    torch.distributed.barrier()  # a rank that leaves early breaks the other's connection


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
    os._exit(0)  # every check has passed, and Gloo's threads can abort the interpreter's shutdown
