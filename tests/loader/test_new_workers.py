"""With new workers each epoch, the loader passes the shared memory of one epoch's workers to the next's."""

import contextlib
import gc
import mmap
import multiprocessing
import os
import random
import resource
import signal
import sys

import pytest
import torch
from loader_datasets import Calls, filled, take
from torch.utils.data import Dataset

import stoker
from stoker.rank_share import RankShare
from stoker.transport import arena, segment_store, segments

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SEGMENT = 16 << 20


class Stamped(Dataset):
    """Each value of a sample shows its index and the trainer's `stamp`."""

    def __init__(self, width=20_000, size=24):
        self.width, self.size, self.stamp = width, size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.full((self.width,), 1000 * self.stamp + index, dtype=torch.int32), os.getpid()


def open_files():
    """The size of each file of shared memory that this process has open, by inode."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path := f"/proc/self/fd/{name}").startswith("/memfd:stoker"):
                found[os.stat(path).st_ino] = os.stat(path).st_size
    return found


def mappings():
    """The addresses and the inode of each mapping of shared memory."""
    with open("/proc/self/maps") as maps:
        rows = [line.split() for line in maps if "memfd:stoker" in line]
    return {(range(*(int(end, 16) for end in row[0].split("-"))), int(row[4])) for row in rows}


def inode_of(tensor):
    (inode,) = (inode for addresses, inode in mappings() if tensor.data_ptr() in addresses)
    return inode


def run_epoch(loader):
    """The files that its batches were in. No batch is held at its end."""
    return set(map(lambda batch: inode_of(batch[0]), loader))  # noqa: C417 - a comprehension holds one


@pytest.fixture
def kept():
    """A function that gives `open_files()`, less those of earlier tests."""
    gc.collect()
    before = open_files()
    return lambda: {inode: size for inode, size in open_files().items() if inode not in before}


@pytest.fixture(params=["Linux", "no huge pages", "no holes"])
def system(request, monkeypatch):
    if request.param != "Linux":
        monkeypatch.setattr(segments, "huge_page_bytes", lambda: 0)
    if request.param == "no holes":
        monkeypatch.delattr(mmap, "MADV_REMOVE")


@pytest.mark.parametrize("method", ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.full)])
def test_new_workers_have_the_present_dataset_and_the_former_workers_memory(method, kept):
    dataset, pids = Stamped(), set()
    with stoker.DataLoader(dataset, 2, num_workers=2, multiprocessing_context=method) as loader:
        files = run_epoch(loader)
        assert set(kept()) == files
        for dataset.stamp in (1, 2):
            for values, pid in loader:
                assert (values // 1000 == dataset.stamp).all()
                assert inode_of(values) in files
                pids.update(pid.tolist())
                del values
        assert len(pids) == 4
    assert not kept()


@pytest.mark.fork
def test_the_memory_goes_with_a_dropped_loader_or_pipeline(kept):
    loader = stoker.DataLoader(Stamped(), 2, num_workers=1)
    pipeline = stoker.Pipeline(range(8)).map(filled, num_workers=1, executor="process")
    run_epoch(loader)
    assert len(kept()) == 1
    assert sum(map(len, pipeline))
    del loader, pipeline
    gc.collect()
    assert not kept()


@pytest.mark.fork
def test_closing_frees_the_pages_of_a_file_that_is_still_in_use_elsewhere(kept):
    with stoker.DataLoader(Stamped(), 2, num_workers=1) as loader:
        run_epoch(loader)
        (file,) = segment_store._stored
        with open(os.dup(file.fileno()), "rb") as copy:
            assert os.fstat(copy.fileno()).st_blocks
            loader.close()
            assert not os.fstat(copy.fileno()).st_blocks


@pytest.mark.fork
def test_a_worker_that_is_never_heard_from_gives_the_memory_back(kept):
    with stoker.DataLoader(Stamped(), 2, num_workers=2) as loader:
        files = run_epoch(loader)
        iter(loader)
        assert set(kept()) == files


@pytest.mark.fork
def test_the_memory_of_a_worker_that_had_to_be_killed_is_not_passed_on(kept):
    def sample(index):
        if index:
            is_stuck.set()
            signal.pause()
        return filled(index)

    is_stuck = multiprocessing.Event()
    with stoker.DataLoader(Calls(sample), num_workers=1) as loader:
        batches = iter(loader)
        next(batches)
        assert is_stuck.wait(60)
        batches.stop(0)
        assert not kept()


@pytest.mark.fork
@pytest.mark.parametrize("read_first", [0, 12], ids=["forked in the pass", "forked after it"])
def test_a_batch_that_only_a_forked_child_holds_outlives_later_epochs(system, read_first):
    def check():
        assert go.wait(60)
        assert (held[0][0].numpy().T == [0, 1]).all()

    dataset, go = Stamped(), multiprocessing.Event()
    with stoker.DataLoader(dataset, 2, num_workers=1) as loader:
        batches = iter(loader)
        held = take(batches, 1)
        take(batches, read_first)
        child = multiprocessing.Process(target=check, daemon=True)
        child.start()
        held.clear()
        take(batches, 12)
        for dataset.stamp in (1, 2):
            run_epoch(loader)
    go.set()
    child.join(60)
    assert child.exitcode == 0
    child.close()


@pytest.mark.fork
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.full) for n in range(2, 12))])
def test_random_holds_drops_breaks_and_kills_give_torchs_batches(seed, system, kept, monkeypatch):
    monkeypatch.setattr(arena, "_SMALLEST_SEGMENT", 1 << 19)
    monkeypatch.setattr(arena, "_IDLE_BYTES", 1 << 19)
    rng, dataset, before = random.Random(seed), Stamped(), mappings()
    ours, torchs = (torch.Generator().manual_seed(seed) for _ in range(2))
    oracle = torch.utils.data.DataLoader(dataset, 2, shuffle=True, generator=torchs)
    passes, held, seen, reused = [], [], set(), 0

    def step():
        batches, expected = entry = rng.choice(passes)
        if (batch := next(batches, None)) is None:
            assert not expected
            passes.remove(entry)
            return
        values, pids = batch
        assert torch.equal(values, expected[0])
        if rng.random() < 0.1:
            held.append((values[:, ::7], expected[0][:, ::7]))
        else:
            values.fill_(-1)
        del expected[0]
        if rng.random() < 0.04 and id(expected) not in killed:
            killed.add(id(expected))
            os.kill(int(pids[0]), signal.SIGKILL)
        elif rng.random() < 0.04:
            passes.remove(entry)

    killed = set()
    with stoker.DataLoader(dataset, 2, shuffle=True, generator=ours, num_workers=2) as loader:
        for dataset.stamp in range(14):
            dataset.width = rng.choice([2000, 20_000, 20_000, 600_000])
            torchs.set_state(ours.get_state())
            passes.append((iter(loader), [values for values, _ in oracle]))
            step()
            while len(passes) > (rng.random() < 0.02):
                step()
            if passes:  # the next pass opens beside this one
                continue
            assert all(torch.equal(*pair) for pair in held)
            held[:] = [pair for pair in held if rng.random() < 0.7]
            reused += len(seen & set(kept()))
            seen |= set(kept())
        passes.clear()
    assert reused
    assert all(torch.equal(*pair) for pair in held)
    held.clear()
    assert not kept()
    assert mappings() <= before


@pytest.mark.fork
def test_two_open_passes_share_no_memory(system):
    dataset = Stamped()
    with stoker.DataLoader(dataset, 2, num_workers=2) as loader:
        for _ in range(3):
            dataset.stamp = 1
            first = iter(loader)
            dataset.stamp = 2
            for (one, _), (two, _) in zip(first, loader, strict=True):
                assert inode_of(one) != inode_of(two)
                assert (one // 1000 == 1).all()
                assert torch.equal(one + 1000, two)
                del one, two


@pytest.mark.fork
def test_the_memory_does_not_grow_from_epoch_to_epoch(kept):
    def mapped_bytes():
        return sum(len(addresses) for addresses, _ in mappings())

    before, most, files = mapped_bytes(), 0, {}
    with stoker.DataLoader(Stamped(), 2, num_workers=2) as loader:
        for _ in range(12):
            for _batch in loader:  # the last batch is still held when the next workers are forked
                most = max(most, mapped_bytes() - before)
            files |= kept()
    assert sum(files.values()) == 3 * SEGMENT  # the worker of the last batch has two, in turn
    assert most < 4 * SEGMENT


@pytest.mark.fork
def test_a_batch_kept_from_each_epoch_costs_few_descriptors_and_stays_intact(kept, system):
    dataset, held = Stamped(size=4), []
    with stoker.DataLoader(dataset, 2, num_workers=1) as loader:
        for dataset.stamp in range(12):
            held.append(list(loader)[1][0])
        assert len(kept()) == segment_store.WORKER_FILES
    assert not kept()
    assert [batch[:, -1].tolist() for batch in held] == [[1000 * n + 2, 1000 * n + 3] for n in range(12)]


@pytest.mark.fork
def test_a_worker_leaves_no_more_than_its_bound(kept, monkeypatch):
    monkeypatch.setattr(arena, "_SMALLEST_SEGMENT", 1)
    monkeypatch.setattr(arena, "_LARGEST_SEGMENT", 1)
    with stoker.DataLoader(Stamped(1 << 16, 40), 1, num_workers=1) as loader:
        for most_bytes, files in [(1 << 30, segment_store.WORKER_FILES), (3 << 18, 3)]:
            monkeypatch.setattr(segment_store, "_WORKER_BYTES", most_bytes)
            batches = iter(loader)
            take(batches, 39)
            del batches
            assert list(kept().values()) == [1 << 18] * files


@pytest.mark.fork
@pytest.mark.parametrize("scarce", ["memory", "descriptors"])
def test_many_loaders_share_one_bound_and_the_oldest_memory_goes(scarce, kept, monkeypatch):
    if scarce == "memory":
        monkeypatch.setattr(segment_store, "rank_share", lambda: RankShare(2, 16 * 2 * SEGMENT, 1))
    else:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        monkeypatch.setattr(segment_store, "_DESCRIPTOR_SHARE", 2.5 / limit)
    loaders = [stoker.DataLoader(Stamped(), 2, num_workers=1) for _ in range(4)]
    files = list(map(run_epoch, loaders))
    assert set(kept()) == files[2] | files[3]


@pytest.mark.fork
def test_a_forked_child_gets_none_of_the_memory(kept):
    with stoker.DataLoader(Stamped(), 2, num_workers=1) as loader:
        files = run_epoch(loader)
        child = multiprocessing.Process(target=lambda: sys.exit(bool(files & {*kept(), *run_epoch(loader)})))
        child.start()
        child.join(60)
        assert child.exitcode == 0
        child.close()
        assert run_epoch(loader) == files
