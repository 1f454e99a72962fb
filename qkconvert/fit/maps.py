"""What the fit did to a projection's rows. An optimizer's moments must follow it."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class RowMap:
    """In each head, the new rows are `matrix @ old rows`, and a bias changes with its row."""

    matrix_Hdd: Tensor  # invertible: cooling, turning, folding and balancing, multiplied together
    fresh_Hd: Tensor  # the rows that were then emptied or fitted anew, which owe nothing to the old ones
