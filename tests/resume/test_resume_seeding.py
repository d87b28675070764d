"""What noise depends on, with and without `seed`, and `stoker.context()`."""

import hashlib
import itertools
import random
import struct
import threading

import numpy as np
import pytest
import torch

import stoker
from support.matrix import sampled
from support.resuming import (
    ORDERS,
    Case,
    Noisy,
    check_same_bits_as_no_workers,
    indices,
    seed_trainer,
    steps,
    trainer_generators,
)

CREWS = [
    {"num_workers": 1},
    {"num_workers": 3, "persistent_workers": True},
    {"num_workers": 2, "in_order": False},
    {"num_workers": 4, "executor": "thread"},
    {"num_workers": 2, "concurrency": 3},
    {"concurrency": 3},
    {"device": "cpu"},
]


@sampled(order=["shuffle", "weighted", "distributed", "drawing", "sampler iterator"], crew=CREWS)
def test_seed_gives_the_same_bits_with_any_workers(order, crew):
    check_same_bits_as_no_workers(order, **crew)


@pytest.mark.parametrize("order", ORDERS)
def test_seed_alone_decides_and_leaves_the_trainers_generators_alone(order):
    def run(trainer_seed, seed):
        seed_trainer(trainer_seed)
        random.gauss(0, 1), np.random.standard_normal()  # each now has a second Gaussian cached
        before = trainer_generators()
        seen = list(steps(Case("map", order, options={"seed": seed}).loader()))
        assert trainer_generators() == before
        return seen

    assert run(0, seed=1) == run(1, seed=1) != run(0, seed=2)


def test_a_sampler_that_draws_gets_another_order_each_epoch():
    loader = Case("map", "drawing", size=30).loader()
    assert indices(steps(loader)) != indices(steps(loader))


def noise_of(loader):
    return np.concatenate([noise for _, noise in loader])


def test_noise_is_independent_between_sources_batches_epochs_and_ranks():
    size, columns = 600, []
    for rank in range(2):
        sampler = stoker.DistributedSampler(range(2 * size), 2, rank, shuffle=False)
        loader = stoker.DataLoader(Noisy(2 * size), sampler=sampler, seed=0)
        for epoch in range(2):
            loader.set_epoch(epoch)
            columns += list(noise_of(loader).T)
    columns += [np.roll(column, 1) for column in columns]  # each batch against the one before
    correlations = np.corrcoef(columns)[np.triu_indices(len(columns), 1)]
    assert np.abs(correlations).max() < 4.5 / size**0.5
    assert 0.8 < correlations.std() * size**0.5 < 1.2
    assert len(np.unique(columns[0:16:4])) == 4 * size


def test_noise_follows_the_indices_and_not_the_rank():
    def first_noise(sampler):
        return noise_of(stoker.DataLoader(Noisy(), sampler=sampler, seed=0))[0].tolist()

    assert first_noise(stoker.DistributedSampler(range(7), 3, 2, shuffle=False)) == first_noise([2])
    assert first_noise([2]) != first_noise([1])


def test_each_worker_and_epoch_of_a_stream_has_its_own_noise():
    with Case("stream", options={"num_workers": 2, "persistent_workers": True}).loader() as loader:
        noise = np.concatenate([noise_of(loader), noise_of(loader)])
    assert len(np.unique(noise)) == noise.size


def test_the_keys_are_those_of_the_documented_format():
    def derive(*parts):
        return hashlib.blake2b(b"|".join(parts), digest_size=32).digest()

    loader = stoker.DataLoader(Noisy(), batch_sampler=[[0], [4, 2]], seed=11)
    loader.set_epoch(3)
    key = derive(b"11", b"3", b"1", b"[2:" + struct.pack("<2q", 4, 2))
    own = derive(ascii(key).encode(), b"'sample'", b"0")
    assert noise_of(loader)[1].tolist() == [
        np.random.Generator(np.random.PCG64(int.from_bytes(own, "little"))).random(),
        random.Random(int.from_bytes(key[:12], "little")).gauss(0, 1),
        np.random.RandomState(np.frombuffer(key[12:24], "<u4")).standard_normal(),
        torch.rand((), generator=torch.Generator().manual_seed(int.from_bytes(key[24:], "little"))).item(),
    ]


class Whereabouts(Noisy):
    def __getitem__(self, index):
        context = stoker.context()
        return context.epoch, context.batch, context.worker_id, context.num_workers


@pytest.mark.parametrize("workers", [0, 2])
def test_the_context_says_where_a_call_is(workers):
    with stoker.DataLoader(Whereabouts(6), 2, num_workers=workers, collate_fn=set) as loader:
        count = workers or 1
        for epoch in range(2):
            assert list(loader) == [{(epoch, batch, batch % count, count)} for batch in range(3)]


def test_the_context_outside_a_loader():
    assert Whereabouts()[0] == (0, 0, 0, 1)
    assert stoker.context().rng.random() != stoker.context().rng.random()


def draw(value):
    return [*value, stoker.context().rng.random(), stoker.context().rng.random()]


def draw_on_device(value):
    return [*draw(value), torch.rand((), generator=stoker.context().generator).item()]


class Drawing(Noisy):
    def __getitem__(self, index):
        return draw([])


@pytest.mark.parametrize("seed", [None, 0])
def test_each_sample_and_each_function_has_its_own_generator_on_any_thread(seed):
    def run(trainer_seed, **options):
        seed_trainer(trainer_seed)
        options |= {"batch_transform": draw, "device": "cpu", "device_transform": draw_on_device}
        join = lambda samples: draw(itertools.chain(*samples))  # noqa: E731
        with stoker.DataLoader(Drawing(), 3, collate_fn=join, seed=seed, **options) as loader:
            return [value for _ in range(2) for batch in loader for value in batch]

    values = run(0)
    assert len(set(values)) == len(values) == 2 * (2 * 7 + 7 * 3)
    assert run(0, num_workers=3, executor="thread", concurrency=2) == values
    assert (run(1) == values) == (seed is not None)  # without seed, the key is the epoch's base seed


@pytest.mark.parametrize(
    "options", [{"concurrency": 4}, {"num_workers": 2, "executor": "thread", "concurrency": 2}]
)
def test_concurrent_samples_are_in_flight_together_and_keep_their_order(options):
    together = threading.Barrier(options["concurrency"])

    class Waiting(Noisy):
        def __getitem__(self, index):
            together.wait(60)
            return index

    with stoker.DataLoader(Waiting(8), 4, **options) as loader:
        assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_concurrency_leaves_a_datasets_own_getitems_alone():
    class Whole(Noisy):
        def __getitems__(self, batch):
            return [(len(batch), threading.get_ident())]

    with stoker.DataLoader(Whole(4), 2, concurrency=4, collate_fn=list) as loader:
        assert list(loader) == [[(2, threading.get_ident())]] * 2


def test_persistent_workers_are_reseeded_reproducibly_after_an_unfinished_epoch():
    def run(prefetch_factor):
        options = {"num_workers": 2, "persistent_workers": True, "prefetch_factor": prefetch_factor}
        seed_trainer(0)
        with Case("map", "shuffle", "neither", options, size=30).loader() as loader:
            return next(steps(loader)), list(steps(loader))

    assert run(1) == run(None)
