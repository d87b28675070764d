"""`num_workers="auto"` on real processes."""

import copy
import errno
import itertools
import multiprocessing
import os
import pickle
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import Dataset, Subset, get_worker_info

import stoker
from stoker.engine import capacity
from stoker.engine.process.executor import ProcessExecutor
from stoker.loader.shared import LoaderState
from support.hosts import pretend_host
from support.resizing import RandomAutoscaler
from support.resuming import Counting, Noisy, Stream, plain, steps

MIB = 1 << 20
linux_only = pytest.mark.skipif(not psutil.LINUX, reason="reads proportional memory")


class Reads(Dataset):
    """Samples that wait, as on remote storage, and say who loaded them."""

    def __init__(self, size=100_000, seconds=0.01):
        self.size, self.seconds, self.version = size, seconds, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(self.seconds)
        info = get_worker_info()
        return torch.tensor([index, self.version, info.id, info.num_workers])


def auto(dataset, batch_size=2, **options):
    return stoker.DataLoader(dataset, batch_size, num_workers="auto", **options)


def until(loader, condition, batches=None):
    """Load until the count meets the condition. The test's time-out is the limit."""
    batches = batches or itertools.chain.from_iterable(itertools.repeat(loader))
    while not condition(loader.stats().num_workers):
        next(batches)
    return batches


def test_it_grows_past_the_cores_on_io_and_gives_workers_back():
    with auto(Reads(), None) as loader:
        cores = len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count()
        batches = until(loader, lambda count: count > min(cores, 8))
        slow_trainer = (time.sleep(0.04) for _ in batches)
        until(loader, lambda count: count == 1, slow_trainer)
        stats = loader.stats()
    counts = [count for _, count in stats.worker_counts]
    assert counts[0] == counts[-1] == stats.as_dict()["num_workers"] == len(stats.worker_busy) == 1
    assert sorted(stats.worker_counts) == list(stats.worker_counts)
    assert stats.restarts == 0
    assert "1 from " in str(stats)


def test_a_new_epoch_starts_with_the_count_of_the_last():
    with auto(Reads(), None) as loader:
        until(loader, lambda count: count > 1)
        count = loader.stats().num_workers
        assert {int(row[2]) for row in itertools.islice(loader, count)} == set(range(count))


def test_it_grows_inside_the_pass_after_a_look_at_one_batch():
    with auto(Reads(), None) as loader:
        next(iter(loader))
        until(loader, lambda count: count > 1, iter(loader))


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_an_added_worker_has_the_dataset_as_the_first_had_it(method):
    with auto(dataset := Reads(), None, multiprocessing_context=method) as loader:
        rows = iter(loader)
        dataset.version = 1
        _, version, worker, workers = next(row for row in rows if row[2] > 0)
    assert version == 0
    assert worker < workers


@pytest.mark.fork
def test_no_batch_waits_for_a_worker_that_is_starting(monkeypatch):
    scaler, may_start = RandomAutoscaler(0, chance=0), multiprocessing.Event()
    monkeypatch.setattr(LoaderState, "autoscaler", lambda *_: scaler)
    scaler.count = 1
    with auto(Reads(seconds=1e-3), None, worker_init_fn=lambda worker: worker and may_start.wait()) as loader:
        rows, scaler.count = iter(loader), 3
        assert {int(row[2]) for row in itertools.islice(rows, 300)} == {0}
        may_start.set()
        assert any(row[2] == 2 for row in rows)


def test_it_goes_on_where_the_system_refuses_another_process(monkeypatch):
    start, refused = ProcessExecutor.start_worker, []

    def start_two(executor, worker):
        if worker >= 2:
            refused.append(worker)
            raise OSError(errno.EAGAIN, "no more")
        start(executor, worker)

    monkeypatch.setattr(ProcessExecutor, "start_worker", start_two)
    with auto(Reads(), None) as loader:
        batches = until(loader, lambda count: refused and count <= 2)
        assert len(list(itertools.islice(batches, 200))) == 200
    assert refused == [2]


class Large(Reads):
    """Each worker takes `mib`, at once or over its first samples."""

    def __init__(self, size, mib, samples):
        super().__init__(size)
        self.held, self.mib, self.samples = [], mib, samples

    def __getitem__(self, index):
        if len(self.held) < self.samples:
            self.held.append(np.ones(self.mib * MIB // self.samples, np.uint8))
        return super().__getitem__(index)


def tree_bytes():
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            total += process.memory_full_info().pss
        except psutil.Error:
            continue
    return total


@linux_only
@pytest.mark.fork
@pytest.mark.parametrize(("size", "samples"), [(100_000, 1), (100_000, 60), (60, 1)])
def test_large_workers_stay_within_the_limit_on_memory(monkeypatch, tmp_path, size, samples):
    limit = int((tree_bytes() + 500 * MIB) / 0.9)
    pretend_host(monkeypatch, tmp_path, files={"memory.max": limit})
    readings, has_ended = [], threading.Event()

    def watch():
        while not has_ended.wait(0.01):
            readings.append(tree_bytes())

    (watcher := threading.Thread(target=watch)).start()
    try:
        with auto(Large(size, 128, samples), None) as loader:
            batches = until(loader, lambda count: count > 1)
            assert len(list(itertools.islice(batches, 500))) == 500
    finally:
        has_ended.set()
        watcher.join()
    assert max(readings) <= limit


@linux_only
def test_workers_are_retired_when_something_else_takes_the_containers_memory(monkeypatch, tmp_path):
    limit = psutil.virtual_memory().total // 2
    pretend_host(monkeypatch, tmp_path, files={"memory.max": limit, "memory.stat": "anon 0\nfile 9\nshmem 0"})
    with auto(Reads(), None) as loader:
        batches = until(loader, lambda count: count > 1)
        (tmp_path / "sys/fs/cgroup/memory.stat").write_text(f"anon 1000\nfile 9\nshmem {limit}")
        until(loader, lambda count: count == 1, batches)


@linux_only
def test_a_new_epochs_workers_are_as_many_as_there_is_room_for_by_then(monkeypatch, tmp_path):
    limit = psutil.virtual_memory().total // 2
    pretend_host(monkeypatch, tmp_path, files={"memory.max": limit, "memory.stat": "anon 0"})
    with auto(Reads(), None) as loader:
        until(loader, lambda count: count > 1)
        (tmp_path / "sys/fs/cgroup/memory.stat").write_text(f"anon {limit}")
        iter(loader)
        assert loader.stats().num_workers == 1


def test_a_worker_counts_with_its_peak_and_with_the_size_of_the_largest():
    workers = [capacity.Footprint(120, 100, 50), capacity.Footprint(30, 10, 0)]
    assert capacity.fitting(workers, 10, 530) == capacity.Capacity(float("inf"), 2, 160)


def test_the_seed_is_drawn_from_the_generator_or_from_torch():
    def epoch(**options):
        return list(steps(auto(Noisy(20), shuffle=True, **options)))

    before = torch.get_rng_state()
    one, same, other = (epoch(generator=torch.Generator().manual_seed(seed)) for seed in (1, 1, 2))
    assert one == same != other
    assert torch.equal(before, torch.get_rng_state())
    first, second = epoch(), epoch()
    torch.set_rng_state(before)
    assert epoch() == first != second


def test_the_batches_are_those_of_its_seed_on_any_workers():
    loader = auto(Noisy(20), shuffle=True)
    fixed = stoker.DataLoader(Noisy(20), 2, shuffle=True, seed=int(loader.seed))
    assert [list(steps(loader)) for _ in range(2)] == [list(steps(fixed)) for _ in range(2)]
    assert loader.state_dict() == fixed.state_dict()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_resume_adopts_the_saved_seed(persistent):
    first, second = (auto(Noisy(20), shuffle=True, persistent_workers=persistent) for _ in range(2))
    list(second)
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert list(steps(second)) == list(map(plain, batches))
    assert list(steps(second)) == list(steps(first))
    assert second.seed == first.seed


def test_a_state_that_is_refused_leaves_the_seed():
    loader = auto(Noisy(20), shuffle=True)
    expected = list(steps(copy.deepcopy(loader)))
    with pytest.raises(stoker.StateMismatch, match="dataset length"):
        loader.load_state_dict(auto(Noisy(21), shuffle=True).state_dict())
    assert list(steps(loader)) == expected


def test_another_loaders_sampler_keeps_its_seed():
    sampler = stoker.DataLoader(Noisy(), shuffle=True, seed=5).sampler
    auto(Noisy(), sampler=sampler).load_state_dict(auto(Noisy(), sampler=sampler).state_dict())
    assert sampler.seed == 5


def test_a_seed_of_the_users_does_not_give_way():
    with pytest.raises(stoker.StateMismatch, match="seed"):
        auto(Noisy(), seed=1).load_state_dict(auto(Noisy()).state_dict())


def test_num_workers_is_an_int_that_stays_auto():
    loader = auto(Noisy(), generator=torch.Generator())
    arguments = {name: getattr(loader, name) for name in ("num_workers", "seed", "generator")}
    assert isinstance(loader.num_workers, int)
    for twin in (stoker.DataLoader(Noisy(), 2, **arguments), pickle.loads(pickle.dumps(loader))):
        assert list(steps(twin)) == list(steps(copy.copy(loader)))
        assert twin.stats().worker_counts[0] == (0, 1)


class Cursor(Noisy):
    def __init__(self):
        super().__init__()
        self.items = iter(range(100))

    def __getitem__(self, index):
        return next(self.items)


@pytest.mark.parametrize(
    ("dataset", "options", "cause"),
    [
        (Stream(), {}, "is iterable"),
        (Counting(), {}, "the dataset has a state_dict"),
        (Subset(Counting(), [0]), {}, "dataset.dataset has a state_dict"),
        (stoker.LazyDataset(Counting, length=3), {}, "has a state_dict"),
        (Cursor(), {}, "takes its samples from dataset.items"),
        (Noisy(), {"executor": "thread"}, "give threads a number"),
        (Noisy(), {"seed": 0, "generator": torch.Generator()}, "only one of them"),
    ],
)
def test_anything_else_is_refused_at_construction(dataset, options, cause):
    with pytest.raises(ValueError, match=cause):
        auto(dataset, **options)


def test_other_words_are_refused():
    with pytest.raises(ValueError, match='an integer or "auto"'):
        stoker.DataLoader(Noisy(), num_workers="4")
    loader = stoker.DataLoader(Noisy())
    loader.num_workers = "auto"
    with pytest.raises(ValueError, match="when the loader is made"):
        iter(loader)


def build_counting():
    return Counting()


def build_cursor():
    return Cursor()


@pytest.mark.parametrize("factory", [build_counting, build_cursor])
def test_a_state_that_only_a_worker_can_see_is_refused_at_the_first_batch(factory):
    with auto(stoker.LazyDataset(factory, length=7)) as loader, pytest.raises(ValueError, match="a number"):
        next(iter(loader))


def test_a_module_is_refused_only_if_loading_changes_it():
    rows, norm = torch.rand(8, 3), torch.nn.BatchNorm1d(3, affine=False)
    with auto(rows, batch_transform=norm) as loader, pytest.raises(ValueError, match="batch_transform"):
        next(iter(loader))
    constant = torch.nn.Identity()
    constant.register_buffer("window", torch.ones(3))
    assert torch.equal(torch.cat(list(auto(rows, batch_transform=constant))), rows)
