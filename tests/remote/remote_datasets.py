"""Datasets for the tests on Ray, which its workers import."""

import fcntl
import os
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from remote.parts import node_id, note, wait_for_note
from support.faults import Faulty

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32),
    *(torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn),
    *(torch.float8_e5m2, torch.complex64, torch.complex128),
]


class EveryDtype(Dataset):
    def __init__(self, width):
        self.width = width

    def __len__(self):
        return 4

    def __getitem__(self, index):
        numbers = (torch.arange(self.width) + index) % 7
        return {str(dtype): numbers.to(dtype) for dtype in DTYPES}


class Oddities(EveryDtype):
    def __getitem__(self, index):
        numbers = np.arange(self.width * 2).reshape(2, -1) % 100 + index
        tensor = torch.from_numpy(numbers)
        return {
            "arrays": [numbers.astype(kind) for kind in ("i1", "f2", "c16", "M8[s]", "U3", "O")],
            "strided": (numbers.T, tensor.T, tensor[:, ::2]),
            "sparse": tensor.to_sparse(),
            "empty": torch.empty(0, 3),
            "plain": ("text", b"bytes", None, 1.5),
        }


class Logged(Dataset):
    """Notes each time that it is built, unpickled or read. From `gate` on, samples wait to be let go."""

    def __init__(self, folder, length=12, width=1, gate=None):
        self.folder, self.length, self.width, self.gate = folder, length, width, gate
        note(folder, "built", os.getpid())

    def __setstate__(self, state):
        vars(self).update(state)
        note(self.folder, "unpickled", os.getpid())

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        note(self.folder, "read", index)
        if self.gate is not None and index >= self.gate:
            note(self.folder, "waiting", index)
            wait_for_note(self.folder, "go")
        return torch.full((self.width,), index, dtype=torch.int32), os.getpid(), torch.rand(())


class Informed(Dataset):
    offset = None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        info = get_worker_info()
        return index, info.id, info.num_workers, info.seed, info.dataset is self, self.offset


def set_offset(worker):
    get_worker_info().dataset.offset = 100 * worker + np.random.randint(100)


class Span(IterableDataset):
    """Divided among the workers by `narrow`, as torch's documentation does it."""

    def __init__(self, start, end):
        self.start, self.end, self.epoch = start, end, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (100 * self.epoch + number for number in range(self.start, self.end))


def narrow(worker):
    info = get_worker_info()
    share = (info.dataset.end - info.dataset.start) // info.num_workers
    info.dataset.start += worker * share
    info.dataset.end = info.dataset.start + share


class Located(Faulty):
    """Notes the nodes that read it. On the node `doomed`, the second half never comes."""

    def __init__(self, folder, doomed=None, **options):
        super().__init__(**options)
        self.folder, self.doomed = folder, doomed

    def __getitem__(self, index):
        note(self.folder, "nodes", node_id())
        if node_id() == self.doomed and index >= self.length // 2:
            note(self.folder, "waiting")
            wait_for_note(self.folder, "never")
        return super().__getitem__(index)


class Writing(Dataset):
    def __init__(self):
        self.array, self.tensor = np.zeros(100_000), torch.zeros(100_000)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        self.array += 1
        self.tensor += 1
        return self.array[-1], self.tensor[-1].item()


class Listed(IterableDataset):
    """Divided among the workers in place, by `keep_own`."""

    def __init__(self, how):
        self.how, self.numbers, self.inner = how, list(range(8)), Span(0, 8)
        self.is_own = np.ones(8, bool)

    def __iter__(self):
        return (n for n in self.numbers if self.is_own[n] and self.inner.start <= n < self.inner.end)


def keep_own(worker):
    dataset = get_worker_info().dataset
    if dataset.how == "list":
        dataset.numbers[:] = dataset.numbers[worker::2]
    elif dataset.how == "array":
        dataset.is_own[np.flatnonzero(dataset.is_own)[worker::2]] = False
    else:
        dataset.inner.start += 4 * worker
        dataset.inner.end = dataset.inner.start + 4


class Changing(IterableDataset):
    """Each epoch changes it in one way, which a new local worker would not see."""

    def __init__(self, folder, how):
        note(folder, "built", os.getpid())
        self.how, self.reader, self.start = how, SimpleNamespace(files=list(range(8))), 0
        self.files, self.cache, self.rng = list(range(8)), {}, random.Random(0)

    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.reader.files)
        self.files = list(self.reader.files)

    def __iter__(self):
        files = self.files[self.start :]
        if self.how == "pops":
            files = [self.reader.files.pop() for _ in range(4)]
        elif self.how == "counts":
            self.start += 1
        for file in files:
            yield file, self.rng.random(), self.cache.setdefault(file, -file)


def keep_half(worker):
    dataset = get_worker_info().dataset
    dataset.files = dataset.files[worker::2]


class Running(IterableDataset):
    """It holds a generator, which cannot be rewound, and a lock that one process can take only once."""

    def __init__(self, folder):
        self.lock = Path(folder, f"lock{os.getpid()}").open("w")  # noqa: SIM115
        fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        info = get_worker_info()
        self.numbers = (number for number in range(0, 4, info.num_workers if info else 1))

    def __iter__(self):
        return self.numbers
