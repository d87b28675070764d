import itertools
import pickle
import random

import pytest
from torch.utils.data import DistributedSampler

from stoker.sampling.permutation import Identity, Permutation
from stoker.sampling.shard import Shard


class Counted(Identity):
    calls = 0

    def take(self, positions):
        self.calls += 1
        return super().take(positions)


@pytest.mark.parametrize("uneven", ["pad", "drop"])
def test_deals_as_torch_does(uneven):
    for size, world in itertools.product(range(14), range(1, 8)):
        for rank in range(world):
            expected = DistributedSampler(range(size), world, rank, shuffle=False, drop_last=uneven == "drop")
            deal = Shard(Identity(size), rank, world, uneven)
            assert list(deal) == list(expected)
            assert len(deal) == len(expected)


@pytest.mark.parametrize("uneven", ["pad", "drop", "keep"])
def test_the_rest_of_an_order_is_dealt_again(uneven):
    order = Permutation(11, 0)
    everything = list(Shard(order, 0, 1, "keep"))
    for start, world in itertools.product(range(14), (1, 2, 3, 30)):
        rest = everything[start:]
        if uneven == "pad":
            rest += (everything * 3)[: -len(rest) % world]
        elif uneven == "drop":
            rest = rest[: len(rest) // world * world]
        for rank in range(world):
            assert list(Shard(order, rank, world, uneven, start)) == rest[rank::world]


def test_slices_items_and_iteration_agree():
    deal = Shard(Permutation(30_001, 5), 2, 3, "pad", start=6)
    expected = list(deal)
    rng = random.Random(0)
    for _ in range(200):
        begin = rng.randrange(len(deal) + 50)
        end = begin + rng.choice([-1, 0, 1, 32, 4095, 4096, 9000])
        assert deal.slice(begin, end) == expected[begin : max(end, 0)]
        position = rng.randrange(len(deal))
        assert deal[position] == expected[position]
    assert deal.slice(-5, 3) == expected[:3]
    assert {type(index) for index in [*deal.slice(0, 3), deal[9000], *expected]} == {int}
    for outside in (-1, len(deal)):
        with pytest.raises(IndexError, match="outside a share"):
            deal[outside]


def test_small_slices_share_a_chunk_that_nothing_else_disturbs():
    order = Counted(10**6)
    deal = Shard(order, 0, 1, "pad")
    deal.slice(0, 10).clear()
    assert deal[500_000] == 500_000
    assert next(iter(deal)) == 0
    for begin in range(0, 2000, 10):
        assert deal.slice(begin, begin + 10) == list(range(begin, begin + 10))
    assert order.calls == 3


def test_a_shard_of_the_largest_order_can_be_pickled():
    deal = Shard(Permutation(2**62, 1), 3, 7, "keep", start=2**61)
    fresh = pickle.dumps(deal)
    last = deal.slice(len(deal) - 5, len(deal) + 5)
    assert pickle.loads(fresh).slice(len(deal) - 5, len(deal)) == last


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2, 2, "pad"), "Invalid rank 2"),
        ((0, 0, "pad"), "at least 1"),
        ((0, 1, "trim"), "uneven must be"),
        ((0, 1, "pad", -1), "start must not be negative"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        Shard(Identity(5), *arguments)
