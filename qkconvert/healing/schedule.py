"""What each step trains on, with which loss and at what rate."""

import math
import random
from dataclasses import dataclass

from ..options import Recipe

_WARM_UP_SHARE = 0.05
_KL_RATE_FACTOR = 0.1  # its gradients are far noisier


@dataclass(frozen=True)
class Step:
    windows: list[int]
    matches_attention: bool  # otherwise the loss is KL
    starts_phase: bool
    rate_factor: float
    is_evaluated: bool


def schedule(recipe: Recipe, windows: int) -> list[Step]:
    """Attention matching, then KL. Each phase warms up briefly and decays linearly to nothing."""
    total = math.ceil(recipe.tokens / (recipe.batch_windows * recipe.seq_len))
    matching = int(recipe.attention_share * total)
    rng = random.Random(recipe.seed)
    order = [n for _ in range(0, total * recipe.batch_windows, windows) for n in rng.sample(range(windows), windows)]
    steps: list[Step] = []
    for is_matching, length in ((True, matching), (False, total - matching)):
        warm_up = math.ceil(_WARM_UP_SHARE * length)
        evaluated = {math.ceil(length * (i + 1) / recipe.evaluations) for i in range(min(length, recipe.evaluations))}
        for i in range(length):
            batch = order[len(steps) * recipe.batch_windows : (len(steps) + 1) * recipe.batch_windows]
            factor = min((i + 1) / warm_up, (length - i) / (length - warm_up + 1))
            steps.append(
                Step(batch, is_matching, i == 0, factor * (1 if is_matching else _KL_RATE_FACTOR), i + 1 in evaluated)
            )
    return steps
