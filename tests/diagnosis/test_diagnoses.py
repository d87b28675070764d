"""Each diagnosis on a dataset with the fault, and on ones that only look like it."""

import itertools
import multiprocessing
import os
import random
import warnings

import numpy as np
import pytest
import torch
from diagnosis_datasets import (
    GENERATORS,
    Generated,
    GlobalNoise,
    Leaks,
    Noise,
    Noisy,
    Numbers,
    Stream,
    Touches,
    reseed_worker,
    with_noise,
)
from torch.utils.data import get_worker_info

import stoker
from support.monitor_logs import summary_of

RNG = np.random.default_rng(0)
CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
needs_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores and affinity")


def warned(dataset, batch_size=4, num_workers=2, **options):
    """What two epochs warn of, which `stats()` must list too."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with stoker.DataLoader(dataset, batch_size, num_workers=num_workers, **options) as loader:
            for epoch in range(2):
                loader.set_epoch(epoch)
                list(itertools.islice(loader, 1000))
    ours = [
        each for each in caught if each.category is UserWarning and "will create" not in str(each.message)
    ]
    findings = [f for f in loader.stats().findings if f.kind not in ("slow-samples", "waiting-on-io")]
    assert [str(each.message) for each in ours] == list(map(str, findings))
    assert {each.filename for each in ours} <= {__file__}
    return {
        finding.kind: finding.evidence for finding in findings if len(CORES) > 1 or finding.kind != "one-core"
    }


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_stored_generator_is_named(kind):
    assert "dataset.transforms[0].rng" in warned(Noisy(kind))["shared-generator"]


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_stored_generator_that_is_reseeded_or_unused_is_fine(kind):
    assert not warned(Noisy(kind), worker_init_fn=reseed_worker)
    assert not warned(Noisy(kind, "reseed for each sample"))
    assert not warned(Noisy(kind, "never"))


@pytest.mark.parametrize("kind", GENERATORS)
def test_new_workers_draw_the_numbers_of_the_epoch_before(kind):
    assert "Each epoch" in warned(Noisy(kind), num_workers=1, shuffle=True)["shared-generator"]
    assert not warned(Noisy(kind), num_workers=1, persistent_workers=True)
    assert not warned(Noisy(kind, "reseed for each sample"), 1, num_workers=1)


def test_a_generator_that_is_seeded_by_the_epoch_is_fine():
    class ByEpoch(Noisy):
        def set_epoch(self, epoch):
            self.transforms[0].reseed(epoch)

    assert not warned(ByEpoch("Random"), num_workers=1)


def test_a_seed_mends_a_stored_generator():
    assert not warned(Noisy(), seed=0)


def test_one_copied_generator_among_dozens_is_named():
    class Augmented(Numbers):
        transforms = [Noise("RandomState", seed) for seed in range(40)]

        def __getitem__(self, index):
            return sum(transform() for transform in self.transforms)

    def reseed_all_but_one(worker):
        for number, transform in enumerate(Augmented.transforms[:-1]):
            transform.reseed((get_worker_info().seed + 100 * number) % 2**32)

    assert "transforms[39]" in warned(Augmented(), worker_init_fn=reseed_all_but_one)["shared-generator"]


def test_a_worker_init_fn_that_seeds_a_global_generator_alike_in_each_epoch():
    assert "numpy.random" in warned(GlobalNoise(), worker_init_fn=np.random.seed)["shared-generator"]
    assert not warned(GlobalNoise(), worker_init_fn=lambda _: np.random.seed(torch.initial_seed() % 2**32))
    assert not warned(Numbers(), worker_init_fn=np.random.seed)


@pytest.mark.parametrize("seed", [None, 0])
def test_a_streams_copied_generator(seed):
    noise = Noise("Generator")
    stream = Stream(lambda index: index + noise(), is_sharded=True)
    assert list(warned(stream, seed=seed)) == ["shared-generator"]


def test_workers_that_shuffle_their_shards_alike_again_and_again_are_fine():
    rng = random.Random(0)

    def shards(count):
        info = get_worker_info()
        while True:
            yield from rng.sample(range(count), count)[info.id :: info.num_workers]

    assert not warned(Generated(shards, 24))


def test_a_module_level_generator_is_found():
    class Draws(Numbers):
        def __getitem__(self, index):
            return RNG.random()

    assert ".RNG," in warned(Draws())["shared-generator"]


@pytest.mark.fork
def test_generators_that_are_not_copies_are_fine():
    dataset = GlobalNoise()
    dataset.aliases = [np.random, np.random.random, random.random.__self__, random.SystemRandom()]
    assert not warned(dataset)
    assert not warned(Noisy(), executor="thread")


@pytest.mark.fork
def test_looking_for_generators_runs_none_of_the_datasets_code():
    class Touchy:
        def __getattribute__(self, name):
            os._exit(1)

    dataset = Numbers()
    dataset.part, dataset.cycle = Touchy(), dataset
    assert not warned(dataset, max_retries=0)


@pytest.mark.parametrize(("size", "batch_size"), [(64, 4), (64, None), (5, 8), (8, 4)])
def test_a_stream_that_every_worker_reads_whole(size, batch_size):
    assert list(warned(Stream(is_sharded=False, size=size), batch_size)) == ["unsharded-stream"]
    assert not warned(Stream(is_sharded=True, size=size), batch_size)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("count", [5, 3000])
def test_a_stream_that_shuffles_itself_and_is_not_sharded(seed, count):
    stream = Generated(lambda count: random.sample(range(count), count), count)
    assert f"{count:,} samples" in warned(stream, 16, seed=seed)["unsharded-stream"]


def test_an_endless_stream_that_is_not_sharded():
    assert list(warned(Generated(itertools.count))) == ["unsharded-stream"]


def resampled(draw):
    """Every worker happens to begin with the same shard."""

    def samples(count):
        return (100 * draw() * bool(shard) + number for shard in itertools.count() for number in range(count))

    return Generated(samples)


def test_a_stream_that_is_sharded_by_worker_init_fn():
    def shard(worker):
        get_worker_info().dataset.make = lambda count: range(worker, count, 2)

    assert not warned(Generated(range), worker_init_fn=shard)


@pytest.mark.fork
def test_a_stream_that_is_fed_by_a_queue():
    queue = multiprocessing.get_context("fork").SimpleQueue()
    for item in [*range(100), None, None] * 2:
        queue.put(item)
    assert not warned(Generated(lambda _: iter(queue.get, None)))
    queue.close()


@pytest.mark.parametrize(
    "stream",
    [
        Stream(lambda _: 1.0, is_sharded=True),
        Stream(lambda index: index // 2 % 2, is_sharded=True),
        Stream(with_noise, is_sharded=False),
        Stream(is_sharded=True, shuffles=True),
        Stream(lambda index: index // 2, is_sharded=True),
        Generated(lambda count: [random.randrange(2) for _ in range(count)], 4),
        resampled(random.random),
        resampled(lambda: 1 + stoker.context().rng.random()),
        resampled(lambda: 1 + get_worker_info().id),
    ],
    ids=[
        "constant",
        "two values",
        "generated",
        "shuffled alike and then sharded",
        "each record twice",
        "coin flips",
        "resampled",
        "resampled by context",
        "resampled by id",
    ],
)
@pytest.mark.fork
def test_streams_that_only_look_duplicated(stream):
    assert not warned(stream)


@needs_cores
@pytest.mark.parametrize("executor", ["process", "thread"])
def test_workers_on_one_core(executor):
    def crowd(worker):
        os.sched_setaffinity(0, CORES[:1])

    def spread(worker):
        os.sched_setaffinity(0, [CORES[worker]])

    assert f"core {CORES[0]}" in warned(Numbers(), worker_init_fn=crowd, executor=executor)["one-core"]
    assert not warned(Numbers(), worker_init_fn=spread, executor=executor)


def memory_findings(dataset, folder):
    with stoker.DataLoader(dataset, 2, num_workers=1, monitor=stoker.Monitor(folder, 0.05)) as loader:
        list(loader)
    return {found.kind for found in summary_of(folder).findings} & {"copy-on-write", "memory-leak"}


@pytest.mark.full
@pytest.mark.parametrize("leaks", [True, False])
def test_a_leak(tmp_path, leaks):
    dataset = Leaks(220)
    dataset.leaks = leaks
    assert memory_findings(dataset, tmp_path) == ({"memory-leak"} if leaks else set())


@pytest.mark.full
@pytest.mark.parametrize("as_objects", [True, False])
def test_copy_on_write(tmp_path, as_objects):
    found = memory_findings(Touches(as_objects=as_objects), tmp_path)
    assert found == ({"copy-on-write"} if as_objects else set())
