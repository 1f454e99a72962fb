"""LogitWatch under DDP and FSDP 2, on two CPU processes that are each given a different text."""

import json
import sys
from pathlib import Path

import accelerate
import pytest
import tiny
import torch
from ranks import finish
from test_watch import by_layer, true_peaks
from test_watch_trainer import ROWS, trainer_of, watched
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor

import qkconvert
from qkconvert.watch import listening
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


def check_a_fault_in_one_process(folder):
    """It neither hangs the other nor stops the run, whether it lies in the batch or in our own arithmetic."""
    is_faulty = torch.distributed.get_rank() == 1
    model = torch.nn.parallel.DistributedDataParallel(tiny.load(folder))
    watch = qkconvert.LogitWatch(1).start(model, torch.optim.SGD(model.parameters()))
    assert watch.step(1, tiny.IDS + (1000 if is_faulty else 0))

    model = tiny.load(folder)
    for unit in (*model.model.layers, model):
        fully_shard(unit)
    watch = qkconvert.LogitWatch(1).start(model, torch.optim.SGD(model.parameters()))
    with pytest.MonkeyPatch.context() as patch:
        if is_faulty:
            patch.setattr(listening, "_peaks", lambda *_: 1 / 0)
        assert watch.step(1, tiny.IDS)
    assert watch.step(2, tiny.IDS + 1000) == {}
    model(tiny.IDS, labels=tiny.IDS).loss.backward()
    assert all(isinstance(parameter.grad, DTensor) for parameter in model.parameters())


def check_flat_parameters(folder):
    """FSDP 1 without use_orig_params hides every parameter's name."""
    model = tiny.load(folder)
    expected = true_peaks(model, tiny.IDS)
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
    watch = qkconvert.LogitWatch(1).start(model, torch.optim.SGD(model.parameters()))
    for step in (1, 2):
        model(tiny.IDS, labels=tiny.IDS).loss.backward()
        assert by_layer(watch.step(step, tiny.IDS)) == pytest.approx(expected, rel=1e-4)


def main(folder, out):
    for kind in ("ddp", "fsdp"):
        trainer = trainer_for(kind, folder, out, every=2, gradient_checkpointing=True)
        weights = weights_after(trainer)
        assert kind == "fsdp" or isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        assert not unwrapped_layers_warning(trainer.model)
        idle = trainer_for(kind, folder, out, every=99, gradient_checkpointing=True)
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
    check_a_fault_in_one_process(folder)
    check_flat_parameters(folder)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
    finish()
