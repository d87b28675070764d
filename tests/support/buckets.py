"""Lengths, loaders and checks for `BucketSampler`."""

import numpy as np

import stoker


def utterances(size, seed=0):
    return np.random.default_rng(seed).lognormal(np.log(6), 0.6, size).clip(0.5, 35)


def random_lengths(rng):
    size = rng.choice([1, 2, 9, 40, 300, 1500])
    draw = rng.choice(
        [
            lambda: rng.lognormvariate(2, 0.7),
            lambda: rng.randint(0, 500),
            lambda: rng.choice([0, 1, 1000]),
            lambda: 10 ** rng.uniform(-20, 20),
            lambda: 0.1,
            lambda: 0,
        ]
    )
    return [draw() for _ in range(size)]


def loader_of(lengths, budget, world=1, rank=0, *, most=None, shuffle=True, dataset=None, **options):
    """Its batches are lists of indices."""
    sampler = stoker.BucketSampler(
        lengths, budget, max_batch_size=most, shuffle=shuffle, num_replicas=world, rank=rank
    )
    dataset = range(len(lengths)) if dataset is None else dataset
    return stoker.DataLoader(dataset, batch_sampler=sampler, collate_fn=list, **options)


def check_steps(shares, lengths, budget, most=None):
    """All ranks have equally many batches, and each fits. Returns all their indices."""
    assert len({len(share) for share in shares}) == 1
    batches = [batch for share in shares for batch in share]
    for batch in batches:
        assert 0 < len(batch) <= (most or len(batch))
        assert len(batch) * max(lengths[index] for index in batch) <= budget
    return [index for batch in batches for index in batch]
