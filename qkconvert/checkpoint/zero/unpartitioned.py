"""Stage 0, which keeps an ordinary optimizer in its model_states file. In 16 bits it has masters, without names."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..lazy import Lazy
from ..training_state import CannotCarry, OptimizerState, TrainingState

_SAMPLE = 4096  # elements that tell one weight from another


def unpartitioned_state(model: dict[str, Any]) -> TrainingState:
    """`model` is the model_states file."""
    saved = model["optimizer"]
    if "param_groups" in saved:
        return TrainingState([OptimizerState.of(saved)])
    if not (masters := unpartitioned_masters(model)):
        cause = "DeepSpeed's stage 0 saved it in a form that names no parameter, as it does with FusedAdam"
        raise CannotCarry(cause)
    optimizer, names = OptimizerState.of(saved["optimizer_state_dict"]), iter(masters)
    groups = [replace(group, names=[next(names) for _ in group.keys]) for group in optimizer.groups]
    return TrainingState([replace(optimizer, groups=groups)], masters)


def unpartitioned_masters(model: dict[str, Any]) -> dict[str, Lazy]:
    """The masters in the optimizer's order, each named after the weight that it rounds to. Empty if one has none."""
    unnamed = {name: (weight, _sample(weight)) for name, weight in model["module"].items()}
    masters = {}
    for group in model["optimizer"].get("fp32_groups", []):
        for master in group:
            sample = _sample(master)
            for name, (weight, rounded) in unnamed.items():
                if weight.shape == master.shape and torch.equal(sample.to(weight.dtype), rounded):
                    masters[name] = master
                    del unnamed[name]
                    break
            else:
                return {}
    return masters


def _sample(tensor: Lazy) -> Tensor:
    return tensor.flat(0, min(tensor.numel, _SAMPLE)).load()
