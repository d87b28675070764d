"""A dataset that each process builds for itself."""

import multiprocessing
import os
import pickle
import threading
import weakref

import pytest
import torch
from loader_datasets import Noisy, NoisyStream, identity
from torch.utils.data import Subset, get_worker_info

import stoker
from support.inner_state import Counter
from support.torch_oracle import LOADERS, draws, same_as_torch, seed_all


class Handle:
    """Like an open file, it cannot be pickled and belongs to one process."""

    def __init__(self, size, *, events=None):
        self.size, self.pid, self.lock, self.events = size, os.getpid(), threading.Lock(), events
        self.note("opened")

    def note(self, event):
        if self.events is not None:
            self.events.append(event)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        assert self.pid == os.getpid()
        return index, self.pid

    def __del__(self):
        self.note("closed")


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_those_of_the_dataset_itself(workers):
    def run(loader_class):
        dataset = stoker.LazyDataset(Noisy, (9,)) if loader_class is stoker.DataLoader else Noisy(9)
        return list(loader_class(dataset, 2, True, num_workers=workers))

    same_as_torch(run)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.full)])
def test_with_a_length_only_workers_build_it(method):
    events = []
    dataset = stoker.LazyDataset(Handle, (6,), {"events": events}, length=6)
    indices, pids = zip(
        *stoker.DataLoader(dataset, None, num_workers=2, multiprocessing_context=method), strict=True
    )
    assert indices == tuple(range(6))
    assert len(set(pids) - {os.getpid()}) == 2
    assert events == []


@pytest.mark.parametrize("length", [None, 6])
def test_the_trainer_and_all_its_threads_share_one_copy(length):
    events = []
    dataset = stoker.LazyDataset(Handle, (6,), {"events": events}, length=length)
    for options in ({"num_workers": 1}, {"num_workers": 3, "executor": "thread"}, {"concurrency": 2}, {}):
        with stoker.DataLoader(dataset, 2, **options) as loader:
            assert len([*loader, *loader]) == 6
    assert (len(dataset), dataset[5][0], events) == (6, 5, ["opened"])


class OnlyOnce:
    """Like LMDB, it refuses a second open, and a forked child inherits the refusal."""

    open_now = weakref.WeakSet()

    def __init__(self):
        if self.open_now:
            raise OSError("already open")
        self.open_now.add(self)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return os.getpid()


@pytest.mark.parametrize("loader_class", LOADERS)
def test_a_handle_that_opens_once_is_opened_by_a_worker_after_the_trainer(loader_class):
    dataset = stoker.LazyDataset(OnlyOnce)
    assert dataset[0] == os.getpid()
    assert os.getpid() not in list(loader_class(dataset, None, num_workers=1, multiprocessing_context="fork"))
    assert dataset[0] == os.getpid()


def test_a_copy_gives_way_to_another_datasets_only_until_it_is_read():
    train, valid = stoker.LazyDataset(OnlyOnce), stoker.LazyDataset(lambda: OnlyOnce())  # noqa: PLW0108
    assert (len(train), len(valid), train[0]) == (2, 2, os.getpid())
    with pytest.raises(OSError, match="already open"):
        valid[0]


class Counting(Counter):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.count += 1
        return self.count


def test_on_a_thread_its_state_is_that_of_the_dataset_itself():
    def run(make):
        first, second = (stoker.DataLoader(make(), None, num_workers=1, executor="thread") for _ in range(2))
        with first, second:
            seen = [*first, next(iter(first))]
            second.load_state_dict(first.state_dict())
            return [*seen, *second, *second]

    assert run(lambda: stoker.LazyDataset(Counting)) == run(Counting) == list(range(1, 25))


def test_asking_for_the_length_leaves_the_generators_alone():
    seed_all()
    expected = draws()
    seed_all()
    assert len(stoker.LazyDataset(lambda: [draws()])) == 1
    assert draws() == expected


@pytest.mark.parametrize("wrap", [identity, lambda dataset: Subset(dataset, [0, 1])], ids=["bare", "subset"])
def test_a_worker_neither_uses_nor_closes_the_trainers_copy(wrap):
    events = []
    dataset = stoker.LazyDataset(Handle, (2,), {"events": events})
    assert dataset[0] == (0, os.getpid())
    loader = stoker.DataLoader(
        wrap(dataset), 2, num_workers=1, collate_fn=lambda _: events, multiprocessing_context="fork"
    )
    assert list(loader) == [["opened", "opened"]]


def test_a_built_copy_is_left_out_of_a_pickle():
    dataset = stoker.LazyDataset(Handle, (2,))
    assert dataset[1] == pickle.loads(pickle.dumps(dataset))[1]


def test_workers_see_the_built_dataset_and_use_its_getitems():
    class Whole(Noisy):
        def __getitems__(self, indices):
            return self.mark, indices

    def init(_):
        get_worker_info().dataset.mark = "marked"

    loader = stoker.DataLoader(
        stoker.LazyDataset(Whole, (2,)), 2, num_workers=1, worker_init_fn=init, collate_fn=identity
    )
    assert list(loader) == [("marked", [0, 1])]


def test_persistent_workers_build_it_once():
    builds = multiprocessing.Value("i", 0)

    def factory():
        with builds.get_lock():
            builds.value += 1
        return range(4)

    with stoker.DataLoader(
        stoker.LazyDataset(factory, length=4), None, num_workers=2, persistent_workers=True
    ) as loader:
        assert [*loader, *loader] == [0, 1, 2, 3] * 2
    assert builds.value == 2


def test_it_works_under_torchs_loader_too():
    assert list(torch.utils.data.DataLoader(stoker.LazyDataset(range, (3,)), None, num_workers=1)) == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("factory", "kind", "words"),
    [
        (NoisyStream, TypeError, "map-style"),
        (lambda: None, TypeError, "NoneType"),
        (lambda: 1 / 0, ZeroDivisionError, "zero"),
    ],
)
def test_a_bad_factory_raises(factory, kind, words, workers):
    with pytest.raises(kind, match=words):
        list(stoker.DataLoader(stoker.LazyDataset(factory, length=2), num_workers=workers))


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"factory": Noisy()}, TypeError, "factory must be"),
        ({"factory": Noisy, "length": -1}, ValueError, "negative"),
        ({"factory": Noisy, "length": 2.0}, TypeError, "integer"),
        ({"factory": Noisy, "args": "data.h5"}, TypeError, "tuple"),
    ],
)
def test_bad_arguments_are_refused(arguments, kind, words):
    with pytest.raises(kind, match=words):
        stoker.LazyDataset(**arguments)
