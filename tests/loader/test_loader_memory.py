"""Batches stay valid for as long as they are held, and what is loaded ahead is bounded."""

import functools
import multiprocessing
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from loader_datasets import Calls, filled, identity, pid_of, take
from loader_scripts import assert_clean, run_python
from torch.utils.data import default_collate

import stoker
from stoker.engine import budget
from stoker.rank_share import RankShare
from stoker.transport import segments
from stoker.transport.arena import Arena
from support.matrix import sampled

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def is_filled(batch, first):
    """Row i holds `first + i` throughout."""
    return bool((np.arange(first, first + len(batch)) == np.asarray(batch).T).all())


def shared_ranges():
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:stoker" in line]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def is_in_a_block(tensor):
    return any(tensor.data_ptr() in addresses for addresses in shared_ranges())


VIEWS = {
    "whole": identity,
    "slice": lambda batch: batch[:, 5:9],
    "numpy": lambda batch: batch.numpy()[:, ::2],
    "dlpack": np.from_dlpack,
    "memoryview": lambda batch: memoryview(batch.numpy()),
    "storage": lambda batch: torch.empty(0, dtype=batch.dtype).set_(batch.untyped_storage()).view(2, -1),
}


@sampled(view=VIEWS, persistent=[False, True], collate_fn=[None, torch.stack, default_collate])
def test_held_views_keep_their_values_over_later_epochs_and_past_close(view, persistent, collate_fn):
    options = {
        "num_workers": 2,
        "persistent_workers": persistent,
        "prefetch_factor": 1,
        "collate_fn": collate_fn,
    }
    held = []
    with stoker.DataLoader(Calls(filled, 40), 2, **options) as loader:
        for epoch in range(3):
            for number, batch in enumerate(loader):
                assert is_filled(batch, 2 * number)
                if number % 5 == epoch:
                    held.append((VIEWS[view](batch), 2 * number))
                else:
                    batch.fill_(-1)
    del loader, batch
    while held:
        assert all(is_filled(*entry) for entry in held)
        held.pop(len(held) // 2)


def test_a_batch_held_inside_a_worker_keeps_its_values():
    kept = []

    def collate(samples):
        kept.append(default_collate(samples)[:, :3])
        return default_collate(samples), all(is_filled(view, 2 * n) for n, view in enumerate(kept))

    loader = stoker.DataLoader(Calls(filled, 60), 2, num_workers=1, prefetch_factor=1, collate_fn=collate)
    assert all(intact and is_filled(batch, 2 * n) for n, (batch, intact) in enumerate(loader))


def test_a_batch_that_a_worker_sends_again_outlives_its_other_copies():
    cache = []

    def collate(samples):
        cache[:] = cache or [default_collate(samples)]
        return cache[0]

    batches = list(stoker.DataLoader(Calls(filled), 2, num_workers=1, collate_fn=collate))
    while batches:
        assert is_filled(batches.pop(), 0)


@pytest.mark.parametrize("convert", [identity, torch.Tensor.numpy])
@pytest.mark.fork
def test_the_trainers_changes_do_not_reach_a_batch_that_a_worker_has_cached(convert):
    cached = functools.cache(lambda: convert(default_collate([torch.ones(2000)] * 2)))
    for batch in stoker.DataLoader(range(8), num_workers=1, prefetch_factor=1, collate_fn=lambda _: cached()):
        assert (batch == 1).all()
        batch *= 2


@pytest.mark.parametrize("width", [2000, 20_000], ids=["stacked", "written"])
@pytest.mark.parametrize(
    "options", [{}, {"collate_fn": functools.partial(default_collate)}, {"batch_transform": identity}]
)
@pytest.mark.parametrize("is_stream", [False, True])
def test_the_default_collate_builds_a_batch_in_shared_memory(width, options, is_stream, monkeypatch):
    def copy_little(arena, raw, copy=Arena.copy):
        assert raw.nbytes != 2 * 4 * width
        return copy(arena, raw)

    monkeypatch.setattr(Arena, "copy", copy_little)
    samples = [{"x": torch.ones(width), "y": np.ones(width, "f")}] * 4
    dataset = torch.utils.data.datapipes.iter.IterableWrapper(samples) if is_stream else samples
    assert len(list(stoker.DataLoader(dataset, 2, num_workers=1, **options))) == 2


@pytest.mark.parametrize("parent_closes", [False, True])
def test_a_batch_held_by_a_forked_child_keeps_its_values(parent_closes):
    context = multiprocessing.get_context("fork")
    go = context.Event()
    with stoker.DataLoader(
        Calls(filled, 60), 2, num_workers=1, prefetch_factor=1, persistent_workers=True
    ) as loader:
        iterator = iter(loader)
        held = take(iterator, 2)
        child = context.Process(target=lambda: sys.exit(not (go.wait(60) and is_filled(held[1], 2))))
        child.start()
        held.clear()
        assert sum(1 for _ in iterator) == 28
        if parent_closes:
            loader.close()
        go.set()
        child.join(60)
        assert child.exitcode == 0
        child.close()


@linux_only
def test_blocks_are_used_again_and_small_tensors_are_in_none():
    def collate(samples):
        large = default_collate(samples)
        return large, large[0, :4], default_collate([sample[:4] for sample in samples])

    addresses, small = set(), []
    loader = stoker.DataLoader(Calls(filled, 200), 2, num_workers=1, prefetch_factor=2, collate_fn=collate)
    for large, *parts in loader:
        assert is_in_a_block(large)
        assert not any(map(is_in_a_block, parts))
        assert parts[0].untyped_storage().nbytes() == 16
        addresses.add(large.data_ptr())
        small.append(parts)
    assert len(addresses) < 20


@linux_only
def test_the_last_view_unmaps_the_last_memory():
    before = set(shared_ranges())
    with stoker.DataLoader(Calls(filled), 2, num_workers=2) as loader:
        batch = next(iter(loader))
    assert len(set(shared_ranges()) - before) == 1
    del batch
    assert set(shared_ranges()) <= before


def test_a_batch_can_be_saved_and_passed_to_another_process(tmp_path):
    (batch,) = stoker.DataLoader(Calls(filled, 2), 2, num_workers=1)
    torch.save(batch, tmp_path / "batch.pt")
    assert is_filled(torch.load(tmp_path / "batch.pt"), 0)
    assert is_filled(batch.share_memory_(), 0)


class Counted(Calls):
    """It notes in shared memory which samples have been loaded."""

    def __init__(self, function, size):
        super().__init__(function, size)
        self.loaded = torch.zeros(size, dtype=torch.bool).share_memory_()

    def __getitem__(self, index):
        self.loaded[index] = True
        return super().__getitem__(index)


def most_ahead(sizes, weigh=lambda size: 1, **options):
    """The most that a slow trainer finds loaded beyond what it has received."""
    dataset = Counted(lambda index: torch.zeros(sizes[index], dtype=torch.uint8), len(sizes))
    weights, most = torch.tensor([weigh(size) for size in sizes]), 0
    for received, _ in enumerate(stoker.DataLoader(dataset, None, num_workers=2, **options), 1):
        time.sleep(0.004)
        # Not as a mask: torch overruns its buffer if a worker changes a mask while it indexes with it.
        most = max(most, int((weights * dataset.loaded)[received:].sum()))
    assert dataset.loaded.all()
    return most


@pytest.mark.parametrize("options", [{}, {"seed": 1}], ids=["lanes", "tasks"])
class TestReadAhead:
    def test_it_stays_under_max_buffer_bytes(self, options):
        assert most_ahead([1 << 20] * 40, identity, max_buffer_bytes=6 << 20, **options) <= 6 << 20

    def test_one_batch_a_worker_is_always_allowed(self, options):
        assert most_ahead([1 << 20] * 20, max_buffer_bytes=1, **options) in (1, 2)

    def test_a_jump_in_size_overshoots_by_one_batch_a_worker_at_most(self, options):
        sizes = [100] * 40 + [1 << 20] * 30 + [100] * 10 + [2 << 20] * 10
        assert most_ahead(sizes, identity, max_buffer_bytes=4 << 20, **options) <= (4 + 2 * 2) << 20

    def test_an_explicit_prefetch_factor_is_a_cap(self, options):
        assert most_ahead([100] * 40, prefetch_factor=2, **options) <= 4

    def test_the_default_respects_the_memory_limit(self, options, monkeypatch):
        monkeypatch.setattr(budget, "rank_share", lambda: RankShare(cores=2, memory=24 << 20, ranks=1))
        assert most_ahead([1 << 20] * 30, identity, **options) <= 6 << 20


@pytest.mark.parametrize("rebuilt", [False, True])
def test_workers_go_on_loading_while_the_trainer_is_away(rebuilt):
    reached = multiprocessing.Event()

    def sample(index):
        if index == 30:
            reached.set()
        return bytes(200_000), filled(index)  # far more than a pipe holds

    options = {"prefetch_factor": stoker.DataLoader([], num_workers=1).prefetch_factor} if rebuilt else {}
    iterator = iter(stoker.DataLoader(Calls(sample, 100), None, num_workers=1, **options))
    take(iterator, 4)
    assert reached.wait(60)


@linux_only
def test_nothing_wakes_up_while_all_wait():
    def wake_ups(processes):
        threads = [psutil.Process(thread.id) for process in processes for thread in process.threads()]
        return sum(thread.num_ctx_switches().voluntary for thread in threads)

    with stoker.DataLoader(Calls(pid_of, 900), None, num_workers=2, persistent_workers=True) as loader:
        workers = [psutil.Process(pid) for pid in set(take(iter(loader), 300))]
        for _ in range(10):  # until the work in hand is done
            before = wake_ups(workers)
            time.sleep(0.6)
            if wake_ups(workers) == before:
                return
    pytest.fail("idle workers keep waking up")


def test_the_trainer_waits_for_a_batch_without_a_time_limit(monkeypatch):
    from stoker.engine.process.executor import ProcessExecutor

    release, receive, limits = multiprocessing.Event(), ProcessExecutor.receive, []

    def noting(executor, timeout):
        limits.append(timeout)
        release.set()
        return receive(executor, timeout)

    monkeypatch.setattr(ProcessExecutor, "receive", noting)
    assert list(stoker.DataLoader(Calls(lambda _: release.wait(60), 1), None, num_workers=1)) == [True]
    assert 1 <= len(limits) <= 3
    assert all(limit is None or limit > 10 for limit in limits)


@linux_only
@pytest.mark.fork
def test_batches_stay_off_the_disk_in_a_python_that_was_built_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    (batch,) = stoker.DataLoader(Calls(filled, 2), 2, num_workers=1)
    assert is_in_a_block(batch)


@pytest.mark.fork
@pytest.mark.parametrize("lack", ["missing", "refused"])
def test_without_memfd_create_no_file_is_left(lack, monkeypatch, tmp_path):
    monkeypatch.setattr(segments, "_memfd_create", None if lack == "missing" else lambda *_: -1)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    batches = list(stoker.DataLoader(Calls(filled, 20), 2, num_workers=2))
    assert [is_filled(batch, 2 * n) for n, batch in enumerate(batches)] == [True] * 10
    assert not list(tmp_path.iterdir())


TIGHT_LIMITS = """
    import resource
    import torch, stoker
    from loader_datasets import Calls
    from torch.utils.data import default_collate

    class Tagged(torch.Tensor):
        pass

    def sample(index):
        size = 3 << 20 if index < 2 else 10_000
        return torch.full((size,), float(index)), torch.full((size,), index).as_subclass(Tagged), index

    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    workers = {"num_workers": 4, "multiprocessing_context": "fork"}
    epochs = [
        list(stoker.DataLoader(Calls(sample, 400), 2, collate_fn=collate, **workers))
        for collate in (None, lambda samples: default_collate(samples))
    ]
    for epoch in epochs:
        assert torch.cat([labels for *_, labels in epoch]).tolist() == list(range(400))
        assert all((a.T == labels).all() and (b.T == labels).all() for a, b, labels in epoch)
    print("ok")
"""


SMALL_FILES = """
    import resource
    import torch, stoker

    if __name__ == "__main__":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        samples = [torch.full((size,), 1.0) for size in (4000, 1 << 20, 200_000) * 4]
        for method in ("fork", "forkserver"):
            loader = stoker.DataLoader(samples, None, num_workers=1, multiprocessing_context=method)
            assert all(map(torch.equal, list(loader), samples))
        print("ok")
"""


def test_batches_of_any_size_arrive_under_a_limit_on_the_size_of_files(tmp_path):
    assert_clean(run_python(SMALL_FILES, tmp_path))


def test_the_default_bound_leaves_most_of_a_limited_address_space(monkeypatch):
    limit = psutil.Process().memory_info().vms + (400 << 20)
    monkeypatch.setattr(budget.resource, "getrlimit", lambda _: (limit, limit))
    assert 30 << 20 < budget.default_buffer_bytes() < 70 << 20


def small_dev_shm():
    mount = 'mount -t tmpfs -o size=16m tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode
    ):
        pytest.skip("a private /dev/shm cannot be mounted here")
    return prefix


@linux_only
def test_whole_epochs_fit_in_lists_with_a_16_mb_dev_shm_and_128_open_files(tmp_path):
    assert_clean(run_python(TIGHT_LIMITS, tmp_path, prefix=small_dev_shm()))


@linux_only
@pytest.mark.full
def test_whole_epochs_fit_in_lists_with_128_open_files(tmp_path):
    assert_clean(run_python(TIGHT_LIMITS, tmp_path))
