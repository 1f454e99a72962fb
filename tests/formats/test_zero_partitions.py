"""ZeRO's arithmetic, against partitions that were worked out by hand."""

import pytest
import torch

from qkconvert.formats.zero.partitions import Overlapping, Partitioning
from qkconvert.lazy import Lazy

WEIGHTS = {
    "a": torch.tensor([[1.0, 2], [3, 4]]),
    "b": torch.tensor([5.0]),
    "c": torch.tensor([6.0, 7]),
    "d": torch.tensor([8.0, 9]),
}
SHAPES = {name: weight.shape for name, weight in WEIGHTS.items()}


def cut_and_gather(layout, names, ranks):
    """Each rank's partition, once the weights are known to come back from them."""
    weights = {name: Lazy.of(weight) for name, weight in WEIGHTS.items()}
    partitions = [layout.partition(rank, weights, torch.float32) for rank in range(ranks)]
    for name in names:
        whole = layout.gather(name, partitions)
        assert torch.equal(whole.load(), WEIGHTS[name])
        assert torch.equal(whole.flat(1, whole.numel).load(), WEIGHTS[name].flatten()[1:])
    return [partition.load().tolist() for partition in partitions]


@pytest.mark.parametrize(
    ("partitioning", "flats"),
    [
        (Partitioning(2, 1), [[[1, 2, 3, 4, 5, 6, 7, 8, 9, 0]]]),
        (Partitioning(2, 2), [[[1, 2, 3, 4, 5, 6], [7, 8, 9, 0, 0, 0]]]),
        (Partitioning(2, 4), [[[1, 2, 3, 4], [5, 6, 7, 8], [9, 0, 0, 0], [0, 0, 0, 0]]]),
        (Partitioning(2, 2, round_robin=True), [[[1, 2, 3, 4, 6, 7], [5, 8, 9, 0, 0, 0]]]),
        (Partitioning(2, 2, alignment=4), [[[1, 2, 3, 4, 5, 0, 0, 0], [6, 7, 0, 0, 8, 9, 0, 0]]]),
        (Partitioning(3, 2), [[[1, 2, 5, 6, 8], [3, 4, 0, 7, 9]]]),
        (Partitioning(3, 3), [[[1, 2, 5, 6, 8], [3, 4, 0, 7, 9], [0, 0, 0, 0, 0]]]),
        (Partitioning(3, 2, sub_group_size=3), [[[1, 2, 5], [3, 4, 0]], [[6, 8], [7, 9]]]),
    ],
)
def test_a_group_is_cut_as_zero_cuts_it(partitioning, flats):
    assert [cut_and_gather(flat, flat.shapes, partitioning.ranks) for flat in partitioning.cut(SHAPES)] == flats


def test_padding_may_fill_more_than_the_last_rank():
    [flat] = Partitioning(2, 4).cut(SHAPES)
    assert [flat.padding(rank) for rank in range(4)] == [0, 0, 3, 4]


def test_the_optimizers_order_is_told_from_the_dealt_one():
    dealt = {name: SHAPES[name] for name in "adbc"}
    assert list(Partitioning(2, 3, round_robin=True).in_optimizer_order(dealt)) == list("abcd")


def test_muons_momentum_is_whole_on_each_rank_that_it_reaches():
    [flat] = Partitioning(2, 2).cut(SHAPES)
    assert cut_and_gather(Overlapping(flat), SHAPES, 2) == [[1, 2, 3, 4, 5, 6, 7], [6, 7, 8, 9]]
