"""What reaches a worker, and comes back from it, under fork, forkserver and spawn."""

import ctypes
import gc
import multiprocessing
import os
import threading
import weakref

import numpy as np
import psutil
import pytest
import threadpoolctl
import torch
from loader_datasets import Calls, Noisy, identity, worker_id
from loader_scripts import assert_clean, run_python

import stoker
from support.matrix import sampled
from support.torch_oracle import assert_same, seed_all

full = pytest.mark.full
METHODS = ["fork", pytest.param("forkserver", marks=full), "spawn"]
THREAD_VARIABLES = [f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMEXPR")]

MAIN_DEFINITIONS = """
    import collections, dataclasses, enum, sys
    import torch, stoker

    OFFSET = 0
    Pair = collections.namedtuple("Pair", "image label")

    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Batch:
        pair: Pair
        extras: list

    class Broken(Exception):
        pass

    def set_offset(worker):
        global OFFSET
        OFFSET = 100

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            if index == 2:
                raise Broken("no")
            return Pair(torch.full((9000,), index), index + OFFSET)

    def train(method, guarded):
        class Local:
            scale = 3

        loader = stoker.DataLoader(
            Data(), 2, num_workers=1, multiprocessing_context=method, worker_init_fn=set_offset,
            collate_fn=lambda samples: Batch(
                torch.utils.data.default_collate(samples),
                [Colour.RED, Local(), guarded(), lambda: Local.scale]
            ),
        )
        iterator = iter(loader)
        batch = next(iterator)
        assert (type(batch), type(batch.pair)) == (Batch, Pair)
        assert batch.pair.label.tolist() == [100, 101] and batch.pair.image.sum() == 9000
        colour, local, inner, function = batch.extras
        assert colour is Colour.RED and type(local) is Local and type(inner) is guarded and function() == 3
        try:
            next(iterator)
        except Broken:
            print("ok")

    if __name__ == "__main__":
        class Guarded:
            pass

        for method in sys.argv[1:]:
            train(method, Guarded)
"""


@pytest.mark.parametrize(
    ("how", "methods"),
    [
        ("script", ["fork", "forkserver"]),
        ("stdin", ["fork", "spawn"]),
        pytest.param("script", ["spawn"], marks=full),
        pytest.param("stdin", ["forkserver"], marks=full),
        *(
            pytest.param(how, ["fork", "forkserver", "spawn"], marks=full)
            for how in ("command", "exec", "module")
        ),
    ],
)
def test_definitions_of_main_go_to_workers_and_come_back_as_themselves(how, methods, tmp_path):
    assert_clean(run_python(MAIN_DEFINITIONS, tmp_path, how, methods), "ok\n" * len(methods))


class Connected(Noisy):
    """It holds each thing that only multiprocessing can pass on."""

    pickled = 0

    def __init__(self, context):
        super().__init__(4)
        self.lock, self.queue, self.barrier = context.Lock(), context.SimpleQueue(), context.Barrier(2)
        self.count, self.raw = context.Value("i", 0), context.RawArray(ctypes.c_int, 4)
        self.tensor = torch.zeros(4).share_memory_()
        self.table = np.arange(20_000)
        self.view = torch.arange(20_000)[5:]

    def __getstate__(self):
        Connected.pickled += 1
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)
        self.barrier.wait(100)  # both workers are starting at once

    def __getitem__(self, index):
        with self.lock:
            self.count.value += 1
        self.queue.put(index)
        self.raw[index] = self.tensor[index] = index + 1
        self.table[0] += 1
        pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        return (
            super().__getitem__(index),
            int(self.table[0]),
            int(self.view[0]),
            {*pools, torch.get_num_threads()},
        )


@pytest.mark.foreign_resources
@pytest.mark.parametrize("method", METHODS)
def test_a_dataset_is_pickled_once_and_keeps_its_links_to_the_trainer(method, monkeypatch):
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(Connected, "pickled", 0)
    dataset = Connected(multiprocessing.get_context(method))
    seed_all()
    options = {"batch_size": None, "num_workers": 2, "collate_fn": identity}
    noise, writes, views, threads = zip(
        *stoker.DataLoader(dataset, multiprocessing_context=method, **options), strict=True
    )
    seed_all()
    assert_same(list(noise), list(torch.utils.data.DataLoader(Noisy(4), **options)))
    assert Connected.pickled == (method != "fork")
    assert dataset.count.value == 4
    assert sorted(dataset.queue.get() for _ in range(4)) == [0, 1, 2, 3]
    assert list(dataset.raw) == dataset.tensor.tolist() == [1, 2, 3, 4]
    assert (writes, dataset.table[0], views) == ((1, 1, 2, 2), 0, (5,) * 4)
    assert threads == ({1},) * 4


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_dataset_that_cannot_be_pickled_says_what_to_do(method):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot pickle.*LazyDataset"):
        iter(stoker.DataLoader(Calls(lambda _: lock), num_workers=1, multiprocessing_context=method))


def test_under_fork_nothing_needs_to_be_picklable():
    lock = threading.Lock()
    loader = stoker.DataLoader(
        Calls(lambda _: lock.locked(), 1), None, num_workers=1, multiprocessing_context="fork"
    )
    assert list(loader) == [False]


def blas_threads(_):
    pools = threadpoolctl.threadpool_info()
    return {pool["num_threads"] for pool in pools if pool["internal_api"] == "openblas"}


@sampled(variable=[None, "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"])
@pytest.mark.fork
def test_a_thread_count_that_the_user_set_is_kept(variable, monkeypatch):
    if not blas_threads(0):
        pytest.skip("numpy does not use OpenBLAS here")
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, "2")
    before = dict(os.environ), torch.get_num_threads()
    with threadpoolctl.threadpool_limits(2, "blas"):
        assert list(stoker.DataLoader(Calls(blas_threads, 1), None, num_workers=1)) == [
            {2 if variable else 1}
        ]
        assert blas_threads(0) == {2}
    assert (dict(os.environ), torch.get_num_threads()) == before


def test_worker_init_fn_has_the_last_word_on_threads():
    def init(_):
        threadpoolctl.threadpool_limits(2, "blas")

    expected = {2} if blas_threads(0) else set()
    assert list(stoker.DataLoader(Calls(blas_threads, 1), None, num_workers=1, worker_init_fn=init)) == [
        expected
    ]


def test_a_forked_worker_collects_only_its_own_garbage():
    class Cycle:
        def __init__(self):
            self.me = self

    def survivors(_):
        own = weakref.ref(Cycle())
        gc.collect()
        return inherited() is not None, own() is not None, gc.isenabled()

    frozen = gc.get_freeze_count()
    gc.disable()
    try:
        inherited = weakref.ref(Cycle())
        found = list(
            stoker.DataLoader(Calls(survivors, 1), None, num_workers=1, multiprocessing_context="fork")
        )
        assert not gc.isenabled()
    finally:
        gc.enable()
    assert found == [[True, False, True]]
    assert gc.get_freeze_count() == frozen


@pytest.mark.fork
def test_a_worker_may_use_and_drop_another_loaders_iterator():
    with stoker.DataLoader(range(200), None, num_workers=1, persistent_workers=True) as other:
        holder = [iter(other)]
        first = next(holder[0])

        def drop(index):
            holder.clear()
            other.close()
            gc.collect()
            return index, sum(stoker.DataLoader(range(3), None))

        assert list(stoker.DataLoader(Calls(drop, 1), None, num_workers=1)) == [[0, 3]]
        assert [first, *holder[0]] == list(range(200))
        assert other.stats().restarts == 0


def train_in_child(results):
    loader = stoker.DataLoader(
        Calls(lambda _: (worker_id(), os.getpid())), None, num_workers=2, persistent_workers=True
    )
    train_in_child.unfinished = iterator = iter(loader)
    results.send([next(iterator), next(iterator)])


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=full)])
def test_the_trainer_may_be_a_multiprocessing_child(method, capfd):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    with ours, theirs:
        trainer = context.Process(target=train_in_child, args=(theirs,))
        trainer.start()
        trainer.join(100)
        assert trainer.exitcode == 0
        trainer.close()
        workers = dict(ours.recv())
    assert list(workers) == [0, 1]
    for pid in workers.values():
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.fork
def test_capping_blas_starts_no_threads_in_a_forked_worker(monkeypatch):
    pools = threadpoolctl.ThreadpoolController().select(internal_api="openblas").lib_controllers
    if not all(hasattr(pool.dynlib, "blas_cpu_number") for pool in pools):
        pytest.skip("this OpenBLAS has only the setter that starts threads")
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def native_threads(_):
        np.ones((300, 300)) @ np.ones((300, 300))
        return psutil.Process().num_threads() - threading.active_count()

    loader = stoker.DataLoader(Calls(native_threads, 1), None, num_workers=1, multiprocessing_context="fork")
    assert list(loader) == [0]
