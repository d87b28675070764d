"""Accelerate's `gather_for_metrics` joins the ranks' last batches, and cuts the padding off the end."""

from itertools import product

import pytest

import stoker
from stoker.loader import internals
from stoker.sampling.samplers import GatheredBatches


def ranks(size, world, batch, drop_last):
    samplers = [stoker.DistributedSampler(range(size), world, rank) for rank in range(world)]
    batches = [GatheredBatches(sampler, batch, drop_last) for sampler in samplers]
    return [stoker.DataLoader(range(size), batch_sampler=each, collate_fn=list, seed=0) for each in batches]


def gathered(loaders):
    kept = internals.samples_before_padding(loaders[0])
    steps = [[index for batch in step for index in batch] for step in zip(*loaders, strict=True)]
    if kept:
        del steps[-1][kept:]
    return [index for step in steps for index in step]


@pytest.mark.parametrize("world", [2, 3, 5])
def test_each_sample_is_left_once(world):
    for size, batch in product(range(1, 24), (1, 2, 4)):
        assert sorted(gathered(ranks(size, world, batch, False))) == list(range(size)), (size, batch)
        whole_batches = gathered(ranks(size, world, batch, True))
        assert len(whole_batches) == len(set(whole_batches)) >= size - size % (world * batch)


def test_also_after_a_resume_on_other_ranks():
    for size in range(20, 32):
        first = ranks(size, 2, 3, False)
        done = [index for loader in first for index in next(iter(loader))]
        for loader in (second := ranks(size, 5, 2, False)):
            loader.load_state_dict(first[0].state_dict())
        assert sorted(done + gathered(second)) == list(range(size))
