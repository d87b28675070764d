"""Datasets and functions for the cache's tests. Spawned workers import them."""

import os
import random
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

import stoker

CHECKS = 4  # the hits that each process computes again in each pass


class Calls:
    """Counts the calls of all processes, in a file."""

    def __init__(self, folder):
        self.path = str(Path(folder) / "calls")

    def note(self):
        with open(self.path, "a") as file:
            file.write(".")

    def take(self):
        """The count since it was last taken."""
        count = os.path.getsize(self.path) if os.path.exists(self.path) else 0
        Path(self.path).write_text("")
        return count


class Pictures(Dataset):
    """Samples that depend only on the index and on `size`."""

    def __init__(self, length=40, size=40, calls=None):
        self.length, self.size, self.calls = length, size, calls

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.calls:
            self.calls.note()
        return {"image": torch.full((3, self.size, self.size), float(index)), "label": index}


class Augment:
    """Draws from every kind of generator, and changes its sample in place."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, sample):
        sample["image"] += random.random() + np.random.rand() + torch.rand(()) + self.rng.random()
        return sample


class Transformed(Dataset):
    """What `cache.dataset(dataset, transform)` is without the cache."""

    def __init__(self, dataset, transform):
        self.dataset, self.transform = dataset, transform

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.transform(self.dataset[index])


class Through(Dataset):
    def __init__(self, function, length=40):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def epochs(loader, count=3):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return [list(loader) for _ in range(count)]


def stored_hit(cache, function, *args):
    """A result that was read from the store, and not computed again."""
    for _ in range(2 + CHECKS):
        before, result = cache.stats().hits, function(*args)
    assert cache.stats().hits == before + 1
    return result


LOADERS = {"stoker": stoker.DataLoader, "torch": torch.utils.data.DataLoader}
