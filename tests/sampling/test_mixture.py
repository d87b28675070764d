import json
import math
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, ConcatDataset, TensorDataset

from stoker.sampling.mixture import MixtureSampler


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)


def epoch_of(sampler, epoch=0):
    order = sampler.order(epoch)
    return order.take(np.arange(order.size))


def sources_of(indices, sizes):
    return np.searchsorted(np.cumsum(sizes), indices, side="right")


@pytest.mark.parametrize("seed", range(25))
def test_proportions_hold_and_no_sample_repeats_early_across_epochs(seed):
    rng = random.Random(seed)
    count = rng.randint(1, 9)
    sizes = [rng.choice([1, 2, 7, 64, 65, 300]) for _ in range(count)]
    weights = [rng.choice([0, 1, 1, 2, 0.01, rng.random()]) for _ in range(count)]
    weights[rng.randrange(count)] = 1
    sampler = MixtureSampler(sizes, weights, num_samples=1001, seed=seed)
    stream = np.concatenate([epoch_of(sampler, epoch) for epoch in range(4)])
    sources = sources_of(stream, sizes)
    for source, (size, weight) in enumerate(zip(sizes, weights, strict=True)):
        drawn = (stream[sources == source] - sum(sizes[:source])).tolist()
        for begin in range(0, len(drawn), size):
            cycle = drawn[begin : begin + size]
            assert len(set(cycle)) == len(cycle)
        owed = np.arange(1, len(stream) + 1) * weight / sum(weights)
        assert np.abs(np.cumsum(sources == source) - owed).max() <= 2 * math.ceil(math.log2(count))
        assert weight or not drawn


def test_each_cycle_and_each_source_has_its_own_shuffle():
    stream = epoch_of(MixtureSampler([20, 20, 100, 100], [1, 1, 5, 5], num_samples=1300))
    cycles = []
    for start, size in [(0, 20), (20, 20), (40, 100), (140, 100)]:
        drawn = stream[(stream >= start) & (stream < start + size)] - start
        cycles += map(tuple, drawn[: 5 * size].reshape(5, size))
    assert len(set(cycles)) == 20


@pytest.mark.parametrize("weights", [[1, 1], [2, 3], [1, 31], [1, 1, 1], [1, 1, 1, 1], [5, 1, 0, 2, 8]])
def test_every_rank_gets_the_proportions(weights):
    sizes = [1000] * len(weights)
    sources = sources_of(epoch_of(MixtureSampler(sizes, weights, num_samples=96_000)), sizes)
    shares = np.array(weights) / sum(weights)
    for world in (2, 3, 4, 5, 8, 32, 64):
        for rank in range(world):
            counts = np.bincount(sources[rank::world], minlength=len(sizes))
            expected = counts.sum() * shares
            assert (np.abs(counts - expected) <= 5 * np.sqrt(expected * (1 - shares))).all()


def test_ranks_deal_one_order():
    everything = list(MixtureSampler([30, 5], [1, 2]))
    assert len(everything) == 35
    for rank in range(4):
        sampler = MixtureSampler([30, 5], [1, 2], num_replicas=4, rank=rank)
        assert list(sampler) == (everything + everything[:1])[rank::4]
        assert len(sampler) == 9


def test_seeks_far_into_billions_of_samples_from_hundreds_of_sources():
    sizes, weights = [10**7 + number for number in range(300)], np.arange(300) % 7
    order = MixtureSampler(sizes, weights).order(10**9)
    positions = np.arange(order.size - 20_000, order.size)
    indices = order.take(positions)
    counts = np.bincount(sources_of(indices, sizes), minlength=300)
    assert np.abs(counts - 20_000 * weights / weights.sum()).max() < 6
    assert len(np.unique(indices)) == len(indices)
    assert np.array_equal(pickle.loads(pickle.dumps(order)).take(positions[::-97]), indices[::-97])
    assert order.take(positions[:0]).tolist() == []


@pytest.mark.parametrize("weights", [[1e308, 1e308], [5e-324, 5e-324], torch.ones(2), iter([3, 3])])
def test_only_the_ratio_of_the_weights_matters(weights):
    sampler, plain = MixtureSampler([9, 9], weights), MixtureSampler([9, 9], [1, 1])
    assert list(sampler) == list(plain)
    assert sampler.identity() == plain.identity()


def test_extreme_ratios():
    assert set(MixtureSampler([5, 5], [1e-300, 1], num_samples=1000)) == {5, 6, 7, 8, 9}
    assert set(MixtureSampler([5, 5], [1, 1e-300], num_samples=1000)) == {0, 1, 2, 3, 4}


def test_sources_are_datasets_or_sizes():
    sources = [TensorDataset(torch.zeros(4)), [], torch.tensor([9]), np.int64(3), torch.tensor(2)]
    weights = [1, 0, 1, 1, 1]
    assert list(MixtureSampler(sources, weights)) == list(MixtureSampler([4, 0, 1, 3, 2], weights))


def test_identity_is_small_and_tells_mixtures_apart():
    def identity(last_size=10, last_weight=1, **options):
        sampler = MixtureSampler([10] * 2000 + [last_size], [1] * 2000 + [last_weight], **options)
        return json.dumps(sampler.identity())

    plain = identity(num_samples=50)
    assert len(plain) < 400
    assert plain == identity(num_samples=50, num_replicas=3, rank=2)
    changes = [{"last_size": 11}, {"last_weight": 1.0001}, {"seed": 1}, {"num_samples": 51}]
    assert plain not in [identity(**{"num_samples": 50, **change}) for change in changes]


def test_stored_format_is_unchanged():
    sampler = MixtureSampler([3, 1000, 0, 10**9, 70], [2, 1, 0, 3.5, 0.5], seed=11)
    assert sampler.order(0).take(np.arange(6)).tolist() == [2, 0, 648205762, 37152881, 209982944, 196564712]
    assert sampler.order(99).take(np.arange(6)).tolist() == [513870669, 200, 158033892, 1, 1, 0]
    assert sampler.identity() == {
        "sampler length": 1000001073,
        "sampler seed": 11,
        "source sizes": "3, 1000, 0, 1000000000, 70 (digest 094b6b83c43a6d6c)",
        "weights": "0.285714, 0.142857, 0, 0.5, 0.0714286 (digest 726bff9024ecc7d3)",
    }


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([3, 3], [1, -1]), ValueError, r"weights\[1\] is -1.0; use"),
        (([3, 3], [math.nan, 1]), ValueError, r"weights\[0\] is nan; use"),
        (([3, 3], [1, math.inf]), ValueError, r"weights\[1\] is inf; use"),
        (([3, 3], [0, 0]), ValueError, "all weights are 0; use"),
        (([3, 3], [1]), ValueError, "1 weights for 2 sources; use"),
        (([3, 0], [1, 1]), ValueError, r"sources\[1\] is empty.*use a weight of 0"),
        (([3, -1], [1, 1]), ValueError, r"sources\[1\] is -1; use"),
        (([], []), ValueError, "sources is empty; use"),
        (([2**62, 1], [1, 1]), ValueError, "use at most"),
        (([3], [1], 0), ValueError, "num_samples is 0; use"),
        (([ChainDataset([])], [1]), ValueError, "use a map-style one"),
        (([3], [1], 1e6), TypeError, "num_samples must be an int"),
        (([3.0], [1]), TypeError, "use a dataset with a length"),
        ((["wiki", "books"], [1, 1]), TypeError, "use a dataset with a length"),
        ((ConcatDataset([[1], [2]]), [1, 1]), TypeError, "use a list of datasets"),
        (([3, 3], {0: 0.5, 1: 0.5}), TypeError, "use a list of one number"),
        (([3], 1.0), TypeError, "use a list of one number"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        MixtureSampler(*arguments)


@pytest.mark.parametrize("epoch", [-1, 2**62])
def test_an_epoch_outside_the_stream_is_refused_at_once(epoch):
    sampler = MixtureSampler([3], [1])
    with pytest.raises(ValueError, match="use 0 to"):
        sampler.set_epoch(epoch)
    assert sampler.epoch == 0
