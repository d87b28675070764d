"""A `MixtureSampler` that gets other weights at a resume."""

import json
import random
from itertools import accumulate, islice
from pathlib import Path

import pytest
from torch.utils.data import BatchSampler

import stoker
from support.resuming import Case

A_STEP = 12


def build(sizes, weights, world=1, rank=0, wrap=BatchSampler, **options):
    sampler = stoker.MixtureSampler(sizes, weights, 10 * A_STEP, num_replicas=world, rank=rank)
    batches = wrap(sampler, A_STEP // world, False)
    return stoker.DataLoader(range(sum(sizes)), batch_sampler=batches, collate_fn=list, **options)


def in_order(shares):
    return [index for step in zip(*shares, strict=True) for row in zip(*step, strict=True) for index in row]


def check_sources_went_on(drawn, sizes):
    """Each has given just what it gives alone, so it has skipped and repeated nothing."""
    for number, end in enumerate(accumulate(sizes)):
        own = [index for index in drawn if end - sizes[number] <= index < end]
        alone = stoker.MixtureSampler(sizes, [each == number for each in range(len(sizes))], len(drawn))
        assert own == list(alone)[: len(own)]


@pytest.mark.parametrize("seed", range(25))
def test_each_source_goes_on_over_chains_of_other_weights_and_ranks(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([3, 50, 400]) for _ in range(rng.randint(2, 6))]
    state, drawn, options = None, [], {"seed": rng.choice([None, 0])}
    for _ in range(7):
        weights, world = [rng.choice([0, 1, rng.random()]) for _ in sizes], rng.choice([1, 2, 3])
        weights[rng.randrange(len(sizes))] = 1
        steps, shares = rng.choice([0, 3, 10, 11, 25]), []
        for rank in range(world):
            loader, share = build(sizes, weights, world, rank, **options), []
            loader.load_state_dict(state or {})
            while len(share) < steps:
                loader.set_epoch(loader.epoch)
                share += islice(loader, steps - len(share))
            shares.append(share)
        state, part = json.loads(json.dumps(loader.state_dict())), in_order(shares)
        drawn += part
        for weight, size, end in zip(weights, sizes, accumulate(sizes), strict=True):
            assert (
                abs(sum(end - size <= index < end for index in part) - len(part) * weight / sum(weights)) < 8
            )
    check_sources_went_on(drawn, sizes)


@pytest.mark.parametrize("options", [{}, {"seed": 0, "num_workers": 1, "prefetch_next_epoch": True}])
@pytest.mark.parametrize("sets_next_epoch", [False, True])
def test_the_weights_may_change_between_epochs_and_the_next_resume_is_exact(sets_next_epoch, options):
    def epoch_of(loader):
        loader.set_epoch(loader.epoch)
        return in_order([loader])

    with build([300, 300], [3, 1], **options) as loader:
        drawn = epoch_of(loader)
        if sets_next_epoch:
            loader.set_epoch(1)
        state = loader.state_dict()
    with build([300, 300], [1, 3], **options) as loader, build([300, 300], [2, 6], **options) as resumed:
        loader.load_state_dict(state)
        drawn += epoch_of(loader)
        resumed.load_state_dict(loader.state_dict())
        last = epoch_of(loader)
        assert epoch_of(resumed) == last
    check_sources_went_on(drawn + last, [300, 300])


def test_loading_an_earlier_state_forgets_the_change():
    loader, first = build([300, 300], [1, 3]), build([300, 300], [3, 1])
    start = loader.state_dict()
    next(iter(first))
    loader.load_state_dict(first.state_dict())
    loader.load_state_dict(start)
    assert list(loader) == list(build([300, 300], [1, 3]))


def test_the_weights_cannot_be_assigned():
    with pytest.raises(AttributeError, match="make a new sampler and loader"):
        stoker.MixtureSampler([3, 4], [1, 1]).weights = (1, 3)


class OwnBatches(BatchSampler):
    pass


def test_inside_a_users_batch_sampler_they_change_only_between_epochs():
    loader, other = (build([300, 300], weights, wrap=OwnBatches) for weights in ([3, 1], [1, 3]))
    batches = iter(loader)
    drawn = next(batches)
    with pytest.raises(stoker.StateMismatch, match=r"the weights differs \(saved: \(3.0, 1.0\)"):
        other.load_state_dict(loader.state_dict())
    drawn += in_order([batches])
    other.load_state_dict(loader.state_dict())
    other.set_epoch(1)
    check_sources_went_on(drawn + in_order([other]), [300, 300])


def test_a_state_of_version_1_takes_other_weights_once_it_is_saved_again():
    state = json.loads((Path(__file__).parent / "stored/v1/mixture.json").read_text())["state"]
    loader = Case("map", "mixture").loader()
    old = loader.sampler
    sampler = stoker.MixtureSampler(old.sizes, [1, 99], old.num_samples, old.seed)
    other = stoker.DataLoader(loader.dataset, loader.batch_size, sampler=sampler, seed=loader.seed)
    with pytest.raises(stoker.StateMismatch, match="load it with the saved weights"):
        other.load_state_dict(state)
    loader.load_state_dict(state)
    other.load_state_dict(loader.state_dict())
    assert other.batches_done == loader.batches_done > 0
