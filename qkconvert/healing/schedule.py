"""What each step trains on, with which loss and at what learning rate."""

import bisect
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

from ..options import Recipe

_WARM_UP_SHARE = 0.05
_KL_RATE_FACTOR = 0.1  # its gradients are far noisier
_GAPS = 3


@dataclass(frozen=True)
class Gaps:
    """Slow RoPE pairs hardly turn in a short window. Without gaps, healing spoils those pairs for long ones."""

    cuts: list[int]
    shifts: list[int]  # of the tokens before the first cut, and after each

    @classmethod
    def drawn(cls, length: int, longest_distance: int, generator: random.Random) -> "Gaps":
        spare = max(0, longest_distance - length)
        cuts = sorted(generator.randint(1, length) for _ in range(_GAPS))
        return cls(cuts, [0, *sorted(generator.randint(0, spare) for _ in range(_GAPS))])

    def positions(self, length: int) -> list[int]:
        return [index + self.shifts[bisect.bisect(self.cuts, index)] for index in range(length)]


@dataclass(frozen=True)
class Step:
    windows: list[int]
    gaps: Gaps | None  # in the positions of each window's tokens
    matches_attention: bool  # otherwise the loss is KL
    starts_phase: bool
    rate_factor: float
    is_evaluated: bool


def step_count(recipe: Recipe) -> int:
    return math.ceil(recipe.tokens / (recipe.batch_windows * recipe.seq_len))


def schedule(recipe: Recipe, windows: int, longest_distance: int) -> list[Step]:
    """The steps: attention matching, then KL. Each phase warms up briefly and decays linearly to nothing."""
    total = step_count(recipe)
    matching = int(recipe.attention_share * total)
    order = _shuffled_epochs(windows, recipe.seed)
    generator = random.Random(f"{recipe.seed} gaps")
    steps = []
    for matches_attention, length in ((True, matching), (False, total - matching)):
        warm_up = math.ceil(_WARM_UP_SHARE * length)
        peak = 1 if matches_attention else _KL_RATE_FACTOR
        evaluated = {math.ceil(length * (i + 1) / recipe.evaluations) for i in range(min(length, recipe.evaluations))}
        for i in range(length):
            rising, falling = (i + 1) / warm_up, (length - i) / (length - warm_up + 1)
            is_spread = matches_attention and int((i + 1) * recipe.spread_share) > int(i * recipe.spread_share)
            step = Step(
                windows=list(itertools.islice(order, recipe.batch_windows)),
                gaps=Gaps.drawn(recipe.seq_len, longest_distance, generator) if is_spread else None,
                matches_attention=matches_attention,
                starts_phase=i == 0,
                rate_factor=min(rising, falling) * peak,
                is_evaluated=i + 1 in evaluated,
            )
            steps.append(step)
    return steps


def _shuffled_epochs(windows: int, seed: int) -> Iterator[int]:
    generator = random.Random(seed)
    while True:
        yield from generator.sample(range(windows), windows)
