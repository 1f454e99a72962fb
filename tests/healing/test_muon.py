import torch

from qkconvert.healing.muon import optimizer_for
from qkconvert.options import Recipe

RANK, HEAD = 4, 8


def first_step(optimizer):
    """Each head's gradient, and each of LoRA's directions, has another size."""
    torch.manual_seed(0)
    shapes = {"q.lora_A.weight": (RANK, 32), "q.lora_B.weight": (3 * HEAD, RANK), "q_norm.weight": (2, HEAD)}
    named = {name: torch.nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()}
    gradients = [torch.randn(shape) * torch.logspace(0, 1.5, shape[0])[:, None] for shape in shapes.values()]
    for parameter, gradient in zip(named.values(), gradients, strict=True):
        parameter.grad = gradient.clone()
    optimizer_for(named.items(), Recipe(rank=RANK, optimizer=optimizer), HEAD).step()
    return gradients, [-1000 * parameter.detach() for parameter in named.values()]


def test_a_step_is_near_each_heads_polar_factor_and_the_gains_follow_adam():
    gradients, steps = first_step("muon")
    for gradient, step, rows in zip(gradients, steps, (RANK, HEAD), strict=False):
        for block, moved in zip(gradient.split(rows), step.split(rows), strict=True):
            left, _, right = torch.linalg.svd(block, full_matrices=False)
            polar = left @ right
            assert torch.cosine_similarity(moved.flatten(), polar.flatten(), dim=0) > 0.97
            assert 0.13 < moved.square().mean().sqrt() < 0.25
    torch.testing.assert_close(steps[2], gradients[2].sign())


def test_a_recipe_can_ask_for_adam_throughout():
    for gradient, step in zip(*first_step("adam"), strict=True):
        torch.testing.assert_close(step, gradient.sign())
