"""Going on with another number of workers, batch size or world size."""

import itertools

import numpy as np
import pytest

import stoker
from support.matrix import sampled
from support.resuming import Case, Noisy, check_point, indices, plain, resumed, steps, unbroken

SIZE = 61


@sampled(order=["shuffle", "weighted", "stateful sampler"], before=[0, 2], after=[0, 1, 3])
def test_with_seed_another_worker_count_keeps_the_bits(order, before, after):
    case = Case("map", order, size=20)
    expected, points = unbroken(case.with_options(num_workers=before))
    for point in (points[1], points[9], points[11]):
        check_point(case.with_options(num_workers=after), point, expected)


@sampled(randomness=["generator", "neither"], before=[0, 2], after=[0, 1, 3])
def test_without_seed_it_keeps_the_samples_and_repeats_no_noise(randomness, before, after):
    case = Case("map", "shuffle", randomness, size=20)
    expected, points = unbroken(case.with_options(num_workers=before))
    with resumed(case.with_options(num_workers=after), points[3]) as loader:
        rest = list(steps(loader))
    assert indices(rest) == indices(expected[0][3:])
    noise = np.concatenate([noise for _, noise in expected[0][:3] + rest])
    assert len(np.unique(noise)) == noise.size


def test_between_epochs_a_stateless_stream_takes_any_worker_count():
    _, points = unbroken(Case("stream", options={"num_workers": 2}), 2)
    assert sorted(indices(steps(resumed(Case("stream"), points[-1])))) == list(range(7))


SAMPLERS = {
    "pad": lambda world, rank: stoker.DistributedSampler(range(SIZE), world, rank),
    "drop": lambda world, rank: stoker.DistributedSampler(range(SIZE), world, rank, uneven="drop"),
    "keep": lambda world, rank: stoker.DistributedSampler(range(SIZE), world, rank, uneven="keep"),
    "mixture": lambda world, rank: stoker.MixtureSampler([50, 11], [1, 2], num_replicas=world, rank=rank),
}


def leg(kind, seed, state, world, batch_size, count):
    """All ranks go on from one state. Their indices in the order of the deal, and the last rank's state."""
    shares = []
    for rank in range(world):
        loader = stoker.DataLoader(Noisy(SIZE), batch_size, sampler=SAMPLERS[kind](world, rank), seed=seed)
        loader.set_epoch(2)
        loader.load_state_dict(state)
        shares.append(indices(map(plain, itertools.islice(loader, count))))
    dealt = [index for row in itertools.zip_longest(*shares) for index in row if index is not None]
    return dealt, loader.state_dict()


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize(
    "legs", [[(2, 3), (3, 3), (4, 3)], [(4, 2), (1, 5), (2, 1)], [(1, 4), (1, 3), (5, 2)], [(3, 2)] * 3]
)
def test_the_rest_of_the_epoch_is_dealt_out_again(kind, seed, legs):
    whole = SAMPLERS[kind](1, 0)
    whole.set_epoch(2)
    order, seen, state = list(whole), [], {}
    for (world, batch_size), count in zip(legs, (2, 3, None), strict=True):
        dealt, state = leg(kind, seed, state, world, batch_size, count)
        seen += dealt
    assert seen == (order + order)[: len(seen)]
    least, most = {"keep": (0, 0), "drop": (1 - world, 0)}.get(kind, (0, world - 1))
    assert least <= len(seen) - SIZE <= most


def test_a_seeded_shuffle_takes_another_batch_size():
    case = Case("map", "shuffle", size=20)
    expected, points = unbroken(case)
    loader = resumed(case.with_options(batch_size=3), points[2])
    assert indices(steps(loader)) == indices(expected[0][2:])
    assert indices(steps(loader)) == indices(expected[1])


def test_one_rank_never_adopts_anothers_worker_streams():
    def build(rank):
        return stoker.DataLoader(
            Noisy(12), sampler=stoker.DistributedSampler(range(12), 3, rank), num_workers=1
        )

    with build(0) as first:
        next(iter(first))
        state = first.state_dict()
    noise = []
    for rank in range(3):
        with build(rank) as loader:
            loader.load_state_dict(state)
            noise += [batch[1] for batch in steps(loader)]
    assert len(np.unique(noise)) == np.size(noise) == 3 * 3 * 4
