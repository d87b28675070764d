"""Each diagnosis on a dataset with the fault, and on ones that only look like it."""

import os
import random
import warnings

import numpy as np
import pytest
from diagnosis_datasets import (
    GENERATORS,
    GlobalNoise,
    Leaks,
    Noisy,
    Numbers,
    Stream,
    Touches,
    reseed_worker,
    with_noise,
)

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
            list(loader)
            list(loader)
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


def test_a_seed_does_not_mend_a_stored_generator():
    assert "shared-generator" in warned(Noisy(), seed=0, persistent_workers=True)


def test_a_module_level_generator_is_found():
    class Draws(Numbers):
        def __getitem__(self, index):
            return RNG.random()

    assert " RNG," in warned(Draws())["shared-generator"]


def test_generators_that_are_not_copies_are_fine():
    dataset = GlobalNoise()
    dataset.aliases = [np.random, np.random.random, random.random.__self__, random.SystemRandom()]
    assert not warned(dataset)
    assert not warned(Noisy(), executor="thread")
    assert not warned(Noisy(), num_workers=1)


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


@pytest.mark.parametrize(
    "stream",
    [
        Stream(lambda _: 1.0, is_sharded=True),
        Stream(lambda index: index // 2 % 2, is_sharded=True),
        Stream(with_noise, is_sharded=False),
        Stream(is_sharded=True, shuffles=True),
    ],
    ids=["constant", "two values", "generated", "shuffled alike and then sharded"],
)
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
