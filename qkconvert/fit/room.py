"""Make room for the ballast."""

from torch import Tensor

from .channel import ANGLES, measure_costs
from .context import Context, Glimpse
from .folding import Meetings, draw_meetings, fold
from .heads import Heads


class Room:
    """What each channel would cost, and the means to free one."""

    def __init__(self, heads: Heads, context: Context, sample: list[Tensor]) -> None:
        self._heads, self._context, self._meetings = heads, context, list[Meetings]()
        self.costs = measure_costs(context, map(self._look_at, sample))

    def free(self, key_head: int, pair: int) -> None:
        """Turn a pair's cheapest direction into its first channel, fold that into the others, and empty it."""
        angle = ANGLES[self.costs.direction_KPA[key_head, pair].argmin()]
        self._heads.turn(key_head, pair, angle)
        fold(self._heads, self._context, self._meetings, key_head, pair, angle)
        self._heads.empty(key_head, [pair])

    def _look_at(self, x_TD: Tensor) -> Glimpse:
        glimpse = self._context.glimpse(self._heads, x_TD)
        self._meetings.append(draw_meetings(glimpse))
        return glimpse
