"""For the scripts that torchrun starts."""

import os
import sys

import torch.distributed as dist


def finish():
    """Exit once all ranks have passed. The interpreter is not shut down, since Gloo's threads can abort that."""
    dist.barrier()  # a rank that leaves early breaks the other's connection
    sys.stdout.flush()
    os._exit(0)
