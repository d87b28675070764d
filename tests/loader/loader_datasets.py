"""Datasets that several test files use, importable by spawned workers."""

import itertools
import os

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from support.torch_oracle import draws

LARGE = 16 << 10  # int32 elements: a sample of this size is written straight into its batch


def worker_id():
    info = get_worker_info()
    return -1 if info is None else info.id


class Noisy(Dataset):
    """Each sample shows its index, its worker and the state of all three generators."""

    def __init__(self, size=23):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, worker_id(), draws()


class NoisyStream(IterableDataset):
    """Worker `i` yields `sizes[i]` samples."""

    def __init__(self, sizes=(3, 7, 0)):
        self.sizes = sizes

    def __iter__(self):
        opening = draws()
        return ((n, worker_id(), opening, draws()) for n in range(self.sizes[max(0, worker_id())]))


class Calls(Dataset):
    """Sample `i` is `function(i)`."""

    def __init__(self, function, size=8):
        self.function, self.size = function, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


def filled(index):
    return torch.full((LARGE,), index, dtype=torch.int32)


def pid_of(_):
    return os.getpid()


def identity(value):
    return value


def take(batches, count):
    return list(itertools.islice(batches, count))
