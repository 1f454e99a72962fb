"""Notice gains that the run's optimizer will train wrongly, or not at all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..families.names import is_gain, peers
from .parts import decoder, is_converted


def gain_warnings(model: nn.Module, optimizers: Sequence[Any]) -> list[str]:
    if not is_converted(model):
        return []
    trained = {name: each for name, each in decoder(model).named_parameters() if each.requires_grad}
    groups: dict[Tensor, dict[str, Any]] = {}  # under DeepSpeed they hold fp32 copies, and none of these
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            groups |= dict.fromkeys(group["params"], group)
    gains = {name: each for name, each in trained.items() if is_gain(name)}
    held = [gain for gain in gains.values() if gain in groups]
    optimized = [name for name, each in trained.items() if each in groups]

    warnings = []
    if any(groups[gain].get("weight_decay") for gain in held):
        warnings.append(
            "The gains of the QK-norms are under weight decay, which slowly flattens attention. "
            "Put every parameter with q_norm or k_norm in its name in a group with weight_decay=0."
        )
    if any(gain not in groups and peers(name, optimized) for name, gain in gains.items()):
        warnings.append(
            "The gains of the QK-norms can't move, because they are not in the optimizer. "
            "Build the optimizer after patch, or pass it to patch as optimizer=."
        )
    if stuck := [gain for gain in held if _updates_round_away(gain, groups[gain])]:
        dtype = str(stuck[0].dtype).removeprefix("torch.")
        warnings.append(
            f"The gains of the QK-norms can't move: they are in {dtype}, where steps of this learning rate round away. "
            "Load the model in float32 and train in mixed precision. With LoRA, call "
            f"peft.cast_mixed_precision_params(model, torch.{dtype}) before training."
        )
    return warnings


def _updates_round_away(gain: Tensor, group: dict[str, Any]) -> bool:
    """Whether a typical step at the schedule's peak is under half of the spacing of floats near a typical gain."""
    gain = gain.to_local() if isinstance(gain, DTensor) else gain
    if gain.dtype.itemsize > 2 or not gain.numel() or group.get("kahan_sum"):  # optimi keeps what rounds away
        return False
    learning_rate = float(group.get("initial_lr") or group.get("lr") or 0)
    typical_step = learning_rate / 2  # Adam's is seldom more
    spacing = torch.finfo(gain.dtype).eps * gain.detach().abs().median().item()
    return 0 < typical_step < spacing / 2
