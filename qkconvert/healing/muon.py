"""The optimizer: Muon (Jordan et al. 2024) for LoRA's matrices, and Adam for the gains and biases.

A few directions within each head hold most of its gradient, and Adam's steps go mostly along those. Muon makes the
momentum orthogonal, so that every direction moves alike. Here it does so for each head apart.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ..families.names import is_bias, is_gain
from ..options import Recipe
from .student import LORA_A, LORA_B

_BETAS = (0.9, 0.99)
_STEP_RMS = 0.2  # about Adam's on noisy gradients, so that their learning rates are alike
_INPUTS_PER_BIAS = 240  # a row's steps add up over its inputs and a bias's don't, so its rate grows with the width
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 5


def optimizer_for(named: Iterable[tuple[str, nn.Parameter]], recipe: Recipe, head_dim: int) -> torch.optim.Optimizer:
    """A group's `rate_share`, if it has one, is its learning rate over the recipe's."""
    trained = {name: parameter for name, parameter in named if parameter.requires_grad}
    bias_groups: list[dict[str, Any]] = []
    if biases := [trained.pop(name) for name in list(trained) if is_bias(name)]:
        width = next(parameter.shape[1] for name, parameter in trained.items() if LORA_A in name)
        bias_groups = [{"params": biases, "block_rows": 0, "rate_share": width / _INPUTS_PER_BIAS}]
    if recipe.optimizer == "adam":
        return torch.optim.Adam([{"params": list(trained.values())}, *bias_groups], betas=_BETAS)
    groups = [
        {"params": [p for name, p in trained.items() if LORA_A in name], "block_rows": recipe.rank},
        {"params": [p for name, p in trained.items() if LORA_B in name], "block_rows": head_dim},
        {"params": [p for name, p in trained.items() if is_gain(name)], "block_rows": 0},
    ]
    return Muon(groups + bias_groups, betas=_BETAS)


class Muon(torch.optim.Adam):
    """Muon on blocks of a group's `block_rows` rows. Where that is 0, the group is left to Adam."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if not group["block_rows"]:
                continue
            for parameter in group["params"]:
                state, gradient = self.state[parameter], parameter.grad
                if not state:  # Adam looks for a step on loading
                    state.update(momentum=torch.zeros_like(parameter), step=torch.zeros((), device="cpu"))
                momentum = state["momentum"].lerp_(gradient, 1 - _BETAS[0])
                nesterov = gradient.lerp(momentum, _BETAS[0])
                parameter.sub_(_direction(nesterov, group["block_rows"]), alpha=group["lr"])
                parameter.grad = None
        return super().step(closure)


def _direction(matrix: Tensor, block_rows: int) -> Tensor:
    if isinstance(matrix, DTensor):  # a shard may end inside a block
        whole = _direction(matrix.full_tensor(), block_rows)
        return distribute_tensor(whole, matrix.device_mesh, matrix.placements, src_data_rank=None)
    blocks = matrix.unflatten(0, (-1, block_rows))
    is_tall = block_rows > matrix.shape[1]
    blocks = _orthogonal(blocks.mT).mT if is_tall else _orthogonal(blocks)
    return blocks.flatten(0, 1) * (_STEP_RMS * max(blocks.shape[1:]) ** 0.5)


def _orthogonal(blocks: Tensor) -> Tensor:
    """The blocks with the same singular vectors, and singular values near 1."""
    a, b, c = _NEWTON_SCHULZ
    blocks = blocks / (torch.linalg.matrix_norm(blocks, keepdim=True) + 1e-20)
    for _ in range(_ITERATIONS):
        gram = blocks @ blocks.mT
        blocks = blocks.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), blocks, beta=a)
    return blocks
