"""The bound, the folder, and what the store does about damage and about writers that die or stop."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from cached_things import Pictures, stored_hit
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.cache import files, table
from stoker.cache.store import FolderStore
from support.hosts import pretend_host

FORK = multiprocessing.get_context("fork")
NAME = bytes(range(16))


def block(index, size=6000):
    return np.full(size, index % 251, np.uint8)


def read_all(function, count=50):
    for index in range(count):
        assert np.array_equal(function(index), block(index))


def hits_of(cache, action, *args):
    before = cache.stats().hits
    action(*args)
    return cache.stats().hits - before


def in_child(function):
    process = FORK.Process(target=function)
    process.start()
    process.join()
    return process.exitcode


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 1 << 32), st.integers(1, 1500), st.integers(2000, 1 << 20))
def test_a_table_is_a_dict_that_stops_at_its_bound(tmp_path_factory, seed, count, limit):
    draw, folder = random.Random(seed), tmp_path_factory.mktemp("store") / "cache"
    store, kept = FolderStore(folder, limit), {}
    for _ in range(count):
        key, data = draw.randbytes(16), draw.randbytes(draw.choice([0, 1, 50, 300, 5000]))
        store.put(NAME, key, table.Entry(key, [data[:7], data[7:]]))
        if store.get(NAME, key):
            kept[key] = data
        else:
            assert store.sizes()[1] + len(data) + 24 + (0 if kept else table.EMPTY_BYTES) > limit
    assert all(store.get(NAME, key)[1] == data for key, data in kept.items())
    assert store.sizes()[0] == len(kept)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= store.sizes()[1] + 16 <= limit + 16


def test_a_full_cache_stops_adding_and_never_evicts(make_cache):
    cache = make_cache(max_bytes=250_000)
    function = cache.function(block)
    read_all(function, 100)
    first = cache.stats()
    assert 38 <= first.entries <= 41
    assert first.bytes <= first.max_bytes == 250_000
    for seed in range(3):
        order = random.Random(seed).sample(range(100), 100)
        assert hits_of(cache, lambda order: list(map(function, order)), order) == first.entries
    assert cache.stats().bytes == first.bytes


def test_one_result_that_is_too_large_does_not_stop_the_others(make_cache):
    cache = make_cache(max_bytes=1e5)
    function = cache.function(block)
    function(0, 200_000)
    function(1)
    assert cache.stats().entries == 1


def test_clear_frees_the_room(make_cache):
    cache = make_cache(max_bytes=100_000)
    function, other = cache.function(block), cache.function(lambda index: block(index, 6000))
    read_all(function)
    cache.clear()
    assert (cache.stats().entries, cache.stats().bytes) == (0, 0)
    read_all(other, 10)
    assert (hits_of(cache, read_all, other, 10), hits_of(cache, read_all, function, 1)) == (10, 0)


def test_dropped_entries_give_their_memory_back(cache):
    read_all(cache.function(block), 1000)
    descriptor = cache._storage.memory.file.fd
    assert cache.stats().bytes * 0.9 < os.fstat(descriptor).st_blocks * 512 < cache.stats().bytes * 1.1
    cache.clear()
    assert os.fstat(descriptor).st_blocks * 512 < 200_000


def test_a_closed_cache_computes_everything(make_cache):
    cache, before = make_cache(), psutil.Process().num_fds()
    function = cache.function(block)
    stored_hit(cache, function, 0)
    cache.close()
    assert psutil.Process().num_fds() == before
    assert hits_of(cache, read_all, function) == 0


@pytest.mark.parametrize(("ranks", "share"), [(1, 1 << 30), (8, 1 << 27)])
def test_the_default_bound_is_a_quarter_of_the_container(monkeypatch, tmp_path, ranks, share):
    """Ranks without a process group have a cache each."""
    pretend_host(monkeypatch, tmp_path, files={"memory.max": 4 << 30}, LOCAL_WORLD_SIZE=ranks)
    with stoker.Cache() as cache:
        assert cache.stats().max_bytes == share


def test_the_default_bound_of_a_folder_is_half_of_its_free_space(tmp_path):
    with stoker.Cache(tmp_path / "cache") as cache:
        assert cache.stats().max_bytes == pytest.approx(shutil.disk_usage(tmp_path).free / 2, rel=0.1)


def test_the_folder_is_private(tmp_path):
    folder = tmp_path / "new" / "caché with spaces"
    with stoker.Cache(str(folder)) as cache:
        cache.function(block)(0)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_is_refused(tmp_path, mode):
    tmp_path.chmod(mode)
    with pytest.raises(PermissionError, match="other users.*chmod go-w"):
        stoker.Cache(tmp_path)


def test_a_file_that_others_can_write_is_not_read(tmp_path):
    for hits in (0, 0, 50):
        with stoker.Cache(tmp_path) as cache:
            assert hits_of(cache, read_all, cache.function(block)) == hits
        if not (marker := tmp_path / "marker").exists():
            max(tmp_path.iterdir(), key=lambda path: path.stat().st_size).chmod(0o666)
            marker.touch()


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with stoker.Cache(tmp_path) as cache:
        read_all(cache.function(block))
        cache.clear()
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: stoker.Cache(max_bytes=-1), "max_bytes"),
        (lambda _: stoker.Cache(max_bytes="8GB"), "max_bytes"),
        (lambda _: stoker.Cache(max_bytes=0.5), "max_bytes"),
        (lambda _: stoker.Cache(max_bytes=float("inf")), "max_bytes"),
        (lambda _: stoker.Cache(1 << 30), "folder"),
        (lambda _: stoker.Cache(""), "folder"),
        (lambda _: stoker.Cache("s3://bucket/cache"), "mounted"),
        (lambda _: stoker.Cache(__file__), "not a folder"),
        (lambda _: stoker.Cache(version=object()), "version"),
        (lambda _: stoker.Cache().function(3), "fn must be callable"),
        (lambda _: stoker.Cache().dataset(Pictures(), 3), "transform must be callable"),
        (lambda folder: stoker.Cache(folder).dataset(Pictures()), "needs a version"),
    ],
)
def test_bad_arguments(tmp_path, make, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        make(tmp_path)


def flip(path, draw):
    data = bytearray(path.read_bytes())
    for _ in range(20):
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
    path.write_bytes(data)


def replace_with_pipe(path, draw):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "flipped": flip,
    "cut": lambda path, draw: os.truncate(path, draw.randrange(path.stat().st_size)),
    "empty": lambda path, draw: path.write_bytes(b""),
    "zeros": lambda path, draw: path.write_bytes(bytes(path.stat().st_size)),
    "another format": lambda path, draw: path.write_bytes(draw.randbytes(path.stat().st_size)),
    "all but the header": lambda path, draw: path.write_bytes(path.read_bytes()[:512] + b"\xff" * 400_000),
    "deleted": lambda path, draw: path.unlink(),
    "folder deleted": lambda path, draw: shutil.rmtree(path.parent, ignore_errors=True),
    "a pipe": replace_with_pipe,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("while_open", [False, True])
def test_damage_costs_only_misses_and_heals(tmp_path, damage, while_open):
    folder, draw = tmp_path / "cache", random.Random(0)
    cache = stoker.Cache(folder)
    read_all(function := cache.function(block))
    for path in list(folder.iterdir()):
        DAMAGE[damage](path, draw)
    if not while_open:
        cache.close()
        function = (cache := stoker.Cache(folder)).function(block)
    with cache:
        read_all(function)
        read_all(function)  # what was read from a file before it was found to be cut
        assert hits_of(cache, read_all, function) == 50


def test_a_file_that_was_cut_does_not_keep_the_cache_full(tmp_path):
    def second_pass():
        with stoker.Cache(tmp_path, max_bytes=200_000) as cache:
            read_all(function := cache.function(block))
            return hits_of(cache, read_all, function)

    hits = second_pass()
    os.truncate(max(tmp_path.iterdir(), key=lambda path: path.stat().st_size), 2000)
    assert second_pass() == hits > 30


def test_a_full_disk_costs_only_misses(tmp_path):
    with stoker.Cache(tmp_path) as cache:
        function = cache.function(block)

        def with_little_room():
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            read_all(function)
            assert 10 < hits_of(cache, read_all, function) < 17

        assert in_child(with_little_room) == 0
        read_all(function)
        assert hits_of(cache, read_all, function) == 50


def signal_at_write(number, which):
    """Has this process send itself a signal half-way through one of its writes to a table."""
    writes, write = iter(range(number)), os.pwritev

    def cut_short(descriptor, parts, offset):
        if next(writes, None) is None:
            data = b"".join(parts)
            write(descriptor, [data[: len(data) // 2 * (len(data) > 1024)]], offset)  # a page is whole
            os.kill(os.getpid(), which)
        return write(descriptor, parts, offset)

    os.pwritev = cut_short


@pytest.mark.parametrize("number", [*range(6), *range(49, 58)])  # making the table, and its first split
def test_a_killed_writer_leaves_the_table_whole(make_cache, number):
    cache = make_cache()
    function = cache.function(block)
    assert in_child(lambda: (signal_at_write(number, signal.SIGKILL), read_all(function))) == -signal.SIGKILL
    assert hits_of(cache, read_all, function) >= min(16, (number - 2) // 3)
    assert hits_of(cache, read_all, function) == 50


def test_a_stopped_writer_stalls_no_one(make_cache, monkeypatch):
    monkeypatch.setattr(files, "_PATIENCE", 0.05)
    cache = make_cache()
    function = cache.function(block)
    process = FORK.Process(target=lambda: (signal_at_write(32, signal.SIGSTOP), read_all(function)))
    process.start()
    try:
        os.waitpid(process.pid, os.WUNTRACED)
        assert [hits_of(cache, read_all, function) for _ in range(2)] == [10, 10]
    finally:
        process.kill()
        process.join()
    read_all(function)
    assert hits_of(cache, read_all, function) == 50


def test_entries_that_were_found_wrong_are_not_served_while_they_cannot_be_dropped(cache, monkeypatch):
    function = cache.function(lambda index: os.environ.get("SIZE"))
    list(map(function, range(20)))
    monkeypatch.setenv("SIZE", "2")

    def never(*_):
        raise TimeoutError

    with monkeypatch.context() as stuck:
        stuck.setattr(files.WriterLock, "call", never)
        assert list(map(function, range(20))) == ["2"] * 20
    assert list(map(function, range(20))) == ["2"] * 20
    assert hits_of(cache, lambda: list(map(function, range(20)))) == 20


@pytest.mark.foreign_resources  # as in any Python code, a descriptor that was just opened is lost
def test_ctrl_c_at_any_moment_leaves_no_lock_and_no_wrong_value(make_cache):
    cache = make_cache()
    function, kept = cache.function(block), []
    function(0)

    def interrupt_at(events):
        left = iter(range(events))

        def profile(frame, event, argument):
            if event == "call" and "stoker" in frame.f_code.co_filename and next(left, None) is None:
                raise KeyboardInterrupt

        return profile

    for index in range(1, 100_000):
        try:
            sys.setprofile(interrupt_at(index))
            function(index)
            sys.setprofile(None)
            break
        except KeyboardInterrupt as error:
            kept.append(error)  # with its frames, as a notebook does
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(read_all, function, 200).result(60)
    assert hits_of(cache, read_all, function, 200) == 200
    assert len(kept) > 20
    kept.clear()


def test_many_writers_lose_no_entry(make_cache):
    cache = make_cache()
    function = cache.function(lambda index: -index)

    def fill(seed):
        assert all(function(index) == -index for index in random.Random(seed).sample(range(3000), 3000))

    processes = [FORK.Process(target=fill, args=(seed,)) for seed in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    stats = cache.stats()
    assert [process.exitcode for process in processes] == [0] * 4
    assert (stats.entries, stats.hits + stats.misses) == (3000, 12_000)
    assert hits_of(cache, fill, 0) == 3000
