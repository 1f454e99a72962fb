"""Free a channel for the ballast."""

import math

from torch import Tensor

from .channel import ANGLES, measure_costs
from .choices import Freed
from .context import AttentionSample, Context
from .folding import QKPairs, draw_qk_pairs, fold
from .heads import Heads


class ChannelSelector:
    """What each channel would cost, and the means to free one."""

    def __init__(self, heads: Heads, context: Context, sample: list[Tensor]) -> None:
        self._heads, self._context, self._qk_pairs = heads, context, list[QKPairs]()
        self.costs = measure_costs(context, map(self._look_at, sample))
        self.freed: list[Freed] = []

    def prefer(self, wanted: list[Freed]) -> None:
        """Make these the cheapest, in this order."""
        for rank, (key_head, pair, angle) in enumerate(wanted):
            self.costs.direction_KPA[key_head, pair, angle] = -math.inf
            self.costs.pair_KP[key_head, pair] = rank - len(wanted)

    def reserve(self, key_head: int, pair: int) -> None:
        """Keep a pair from being chosen."""
        self.costs.direction_KPA[key_head, pair] = self.costs.pair_KP[key_head, pair] = math.inf

    def free(self, key_head: int, pair: int) -> None:
        """Rotate a pair's cheapest direction into its first channel, fold that into the others, and empty it."""
        cheapest = int(self.costs.direction_KPA[key_head, pair].argmin())
        self.freed.append(Freed(key_head, pair, cheapest))
        angle = ANGLES[cheapest]
        self._heads.rotate_pair(key_head, pair, angle)
        fold(self._heads, self._context, self._qk_pairs, key_head, pair, angle)
        self._heads.empty(key_head, [pair])

    def free_whole(self, key_head: int, pair: int) -> None:
        """Empty both channels of a pair."""
        self.freed.append(Freed(key_head, pair))
        self._heads.empty_pair(key_head, pair)

    def _look_at(self, x_TD: Tensor) -> AttentionSample:
        attention_sample = self._context.attention_sample(self._heads, x_TD)
        self._qk_pairs.append(draw_qk_pairs(attention_sample))
        return attention_sample
