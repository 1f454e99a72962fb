"""The command under accelerate's FSDP 2 code on CPU processes. accelerate itself picks FSDP only on accelerators."""

import sys

import accelerate
import torch

from qkconvert.cli import main
from qkconvert.healing import launch


def sharding_accelerator(**options):
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    accelerator = accelerate.Accelerator(**options)
    accelerator.state.distributed_type, accelerator.state.fsdp_plugin = accelerate.DistributedType.FSDP, plugin
    prepare = accelerator.prepare

    def prepare_and_check(*objects):
        decoder, optimizer = prepare(*objects)
        assert all(isinstance(p, torch.distributed.tensor.DTensor) for p in decoder.parameters())
        return decoder, optimizer

    accelerator.prepare = prepare_and_check
    return accelerator


if __name__ == "__main__":
    launch.Accelerator = sharding_accelerator
    main(sys.argv[1:])
