"""One copy serves all workers, loaders, ranks and runs, and the batches do not change."""

import copy
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from cached_things import CHECKS, LOADERS, Augment, Pictures, Through, Transformed, epochs
from torch.testing import assert_close

import stoker
from support.hosts import unlaunched_environment

SCRIPT = Path(__file__).with_name("cached_script.py")
full = pytest.mark.full
pytestmark = pytest.mark.filterwarnings("ignore:Workers draw the same random numbers")


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("library", "options"),
    [
        ("stoker", {}),
        ("stoker", {"num_workers": 2}),
        ("stoker", {"num_workers": 2, "persistent_workers": True}),
        ("stoker", {"num_workers": 3, "seed": 0}),
        ("stoker", {"seed": 0}),
        ("torch", {}),
        ("torch", {"num_workers": 2}),
        ("torch", {"num_workers": 2, "persistent_workers": True}),
    ],
    ids=str,
)
def test_the_batches_are_those_without_the_cache(make_cache, calls, library, options):
    cache, make = make_cache(), LOADERS[library]
    expected = epochs(make(Transformed(Pictures(), Augment()), 4, True, **options))
    assert_equal(epochs(make(cache.dataset(Pictures(calls=calls), Augment()), 4, True, **options)), expected)
    stats = cache.stats()
    assert (stats.misses, stats.entries) == (40, 40)
    assert stats.hits >= 80
    assert calls.take() <= 40 + 3 * CHECKS * max(1, options.get("num_workers", 0))


@pytest.mark.parametrize("options", [{"executor": "thread"}, {"concurrency": 4}], ids=str)
def test_threads_share_it(cache, options):
    with stoker.DataLoader(cache.dataset(Pictures()), 4, num_workers=2, **options) as loader:
        assert_equal(epochs(loader), epochs(stoker.DataLoader(Pictures(), 4)))
    assert (cache.stats().hits, cache.stats().misses) == (80, 40)
    assert (loader.stats().cache_hits, loader.stats().cache_misses) == (80, 40)


@pytest.mark.parametrize("library", [pytest.param("torch", marks=full), "stoker"])
def test_spawned_workers_share_it(make_cache, library):
    cache = make_cache()
    loader = LOADERS[library](
        cache.dataset(Pictures()), 4, num_workers=1, multiprocessing_context="forkserver"
    )
    assert_equal(epochs(loader, 2), epochs(stoker.DataLoader(Pictures(), 4), 2))
    assert (cache.stats().hits, cache.stats().misses) == (40, 40)


def start(*arguments, **variables):
    environment = unlaunched_environment() | {"GLOO_SOCKET_IFNAME": "lo"}
    environment |= {name: str(value) for name, value in variables.items()}
    return subprocess.Popen([sys.executable, SCRIPT, *arguments], env=environment, stdout=subprocess.PIPE)


def stats_of(*processes):
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.parametrize(
    ("library", "method"),
    [
        ("stoker", "fork"),
        ("torch", "forkserver"),
        pytest.param("torch", "fork", marks=full),
        pytest.param("stoker", "forkserver", marks=full),
        pytest.param("stoker", "spawn", marks=full),
        pytest.param("torch", "spawn", marks=full),
    ],
)
def test_the_ranks_of_a_process_group_share_one_copy_and_one_bound(tmp_path, library, method):
    group = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    ranks = [start(library, method, tmp_path / "group", RANK=n, LOCAL_RANK=n, **group) for n in range(2)]
    first, second = stats_of(*ranks)
    assert first == second
    assert (first["hits"], first["misses"], first["entries"]) == (72, 72, 72)
    with stoker.Cache() as alone:
        assert first["max_bytes"] == pytest.approx(alone.stats().max_bytes, abs=2)


def test_a_folder_serves_a_later_run_and_memory_does_not_serve_another_job(tmp_path):
    on_disk = {"CACHE_FOLDER": tmp_path / "cache"}
    runs = stats_of(start("stoker", "fork", "-", PYTHONHASHSEED=1, **on_disk))
    runs += stats_of(start("torch", "fork", "-", PYTHONHASHSEED=2, **on_disk), start("torch", "fork", "-"))
    assert [run["misses"] for run in runs] == [72, 0, 72]


def test_two_caches_are_apart():
    first, second = (stoker.Cache() for _ in range(2))
    with first, second:
        first.function(abs)(1)
        assert second.stats().entries == 0


@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_a_copy_uses_the_same_entries(cache, copied):
    dataset = cache.dataset(Pictures())
    assert_equal(list(dataset), list(copied(dataset)))
    assert (cache.stats().hits, cache.stats().misses) == (40, 40)


class Owner(Pictures):
    def __init__(self, cache):
        super().__init__()
        self.load = cache.function(self.decode)

    def decode(self, index):
        return index * self.size

    def __getitem__(self, index):
        return self.load(index)


def test_a_dataset_that_caches_its_own_method_can_be_copied_and_changed(cache):
    original = Owner(cache)
    other = pickle.loads(pickle.dumps(original))
    assert (original[1], other[1], cache.stats().hits) == (40, 40, 1)
    other.size = 2
    assert (original[1], other[1]) == (40, 2)


def test_a_dropped_cache_frees_its_memory():
    before = psutil.Process().num_fds()
    dataset = stoker.Cache().dataset(Pictures())
    list(dataset)
    del dataset
    assert psutil.Process().num_fds() == before


def test_attributes_and_the_length_are_passed_on(cache):
    inner = Pictures(7)
    dataset = cache.dataset(inner)
    dataset.size = 3
    assert (len(dataset), dataset.length, inner.size, dataset[0]["image"].shape[1]) == (7, 7, 3, 3)
    assert isinstance(dataset, torch.utils.data.Dataset)
    assert not hasattr(dataset, "transform")


@pytest.mark.fork
def test_stats_show_each_loaders_hit_rate(cache):
    train = stoker.DataLoader(Through(cache.function(abs)), 4, num_workers=2)
    valid, plain = stoker.DataLoader(cache.dataset(Pictures()), 4), stoker.DataLoader(Pictures(), 4)
    for loader in (train, train, train, train, valid, valid, plain):
        list(loader)
    assert (train.stats().cache_hit_rate, valid.stats().as_dict()["cache_hit_rate"]) == (0.75, 0.5)
    assert "75% hit rate" in str(train.stats())
    assert "cache" not in str(plain.stats())
    assert "67% hit rate" in str(cache.stats())


@pytest.mark.fork
def test_a_pipeline_uses_it(cache):
    with stoker.Pipeline(range(30)).map(cache.function(lambda x: -x), num_workers=2) as pipeline:
        assert list(pipeline) == list(pipeline) == [-x for x in range(30)]
    assert cache.stats().hits == 30


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 2, "seed": 0}, {}], ids=str)
def test_a_resume_is_exact_with_an_empty_cache(options):
    def build():
        torch.manual_seed(0)
        return stoker.DataLoader(stoker.Cache().dataset(Pictures(), Noise()), 4, True, **options)

    with build() as loader:
        list(loader)
        batches = iter(loader)
        for _ in range(3):
            next(batches)
        state, expected = loader.state_dict(), list(batches)
    with build() as loader:
        loader.load_state_dict(state)
        assert_equal(list(loader), expected)


class Noise(Augment):
    def __call__(self, sample):
        return sample["image"].add_(self.rng.random())


@pytest.mark.fork
def test_a_replaced_worker_finds_the_entries(cache, tmp_path):
    def die_once(sample):
        if sample["label"] == 20 and cache.stats().hits and not (died := tmp_path / "died").exists():
            died.touch()
            os._exit(1)
        return sample

    loader = stoker.DataLoader(cache.dataset(Pictures(), die_once), 4, num_workers=2)
    assert_equal(epochs(loader, 2), epochs(stoker.DataLoader(Pictures(), 4), 2))
    assert (loader.stats().restarts, cache.stats().misses) == (1, 40)
