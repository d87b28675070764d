"""Datasets that a cache would and would not help. Also a FILE.py for `stoker profile`."""

import functools
import multiprocessing
import os
import random
import time

import numpy as np
import torch
from torch.utils.data import Dataset

import stoker

SIDE = 100


def work(seconds=0.003):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return 0


def decode(index, side=SIDE):
    work()
    return np.full((side, side), index % 256, np.uint8)


class Decoded(Dataset):
    def __init__(self, transform=None, size=64, read=decode):
        self.transform, self.size, self.read = transform, size, read

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        image = self.read(index)
        if self.transform:
            image = self.transform(image)  # the random line
        return image


class Crop:
    """Draws in the given way, and keeps a quarter."""

    def __init__(self, draw):
        self.draw = draw

    def __call__(self, image):
        left = int(self.draw() * SIDE / 2)
        return image[: SIDE // 2, left : left + SIDE // 2].copy()


def from_context():
    return stoker.context().rng.random()


DRAWS = {
    "random": lambda: random.random,
    "numpy": lambda: np.random.rand,
    "cached Gaussian": lambda: lambda: abs(np.random.standard_normal()) % 1,
    "torch": lambda: lambda: torch.rand(()).item(),
    "Generator": lambda: np.random.default_rng(0).random,
    "RandomState": lambda: np.random.RandomState(0).rand,
    "Random": lambda: random.Random(0).random,
    "context": lambda: from_context,
}


class Shrunk(Decoded):
    def __getitem__(self, index):
        large = decode(index, 10 * SIDE)
        small = large[::10, ::10].copy()
        shift = random.randrange(SIDE)
        return np.roll(small, shift)[:10]


class RandomFirst(Decoded):
    def __getitem__(self, index):
        return decode(random.randrange(self.size))


class Unseeded(Decoded):
    def __getitem__(self, index):
        return decode(index) + np.random.default_rng().random() + random.random()


class Counts(Decoded):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return decode(self.calls)


class WithEpoch(Decoded):
    def set_epoch(self, epoch):
        pass


class WithState(Decoded):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class QuickInBatches(Decoded):
    def __getitems__(self, indices):
        return [np.full((SIDE, SIDE), index % 256, np.uint8) for index in indices]


class OtherInBatches(Decoded):
    def __getitems__(self, indices):
        return [decode(index) + len(indices) for index in indices]


def with_shared_value():
    dataset = Decoded()
    dataset.scale = multiprocessing.RawValue("i", 1)
    return dataset


def augmented():
    return Decoded(Crop(random.random))


def cached():
    return stoker.Cache().dataset(Decoded())


def logged(index):
    with open(os.environ["DECODED_LOG"], "a") as file:
        print(index, file=file)
    return decode(index)


def cached_and_logged():
    return stoker.DataLoader(stoker.Cache().dataset(Decoded(read=logged)), 4)


def cached_decoding():
    return Decoded(Crop(random.random), read=stoker.Cache().function(decode))


NO_GAIN = {
    "cheap": lambda: torch.utils.data.TensorDataset(torch.zeros(64, 100)),
    "cheap and random": lambda: Decoded(Crop(random.random), read=lambda _: np.zeros((SIDE, SIDE))),
    "random from the start": RandomFirst,
    "mostly after the draw": lambda: Decoded(
        lambda _: (random.random(), work(0.01)), read=lambda _: work(2e-4)
    ),
    "unseeded generator": Unseeded,
    "counter": Counts,
    "set_epoch": WithEpoch,
    "set_epoch inside": lambda: torch.utils.data.Subset(WithEpoch(), range(32)),
    "state inside": lambda: torch.utils.data.Subset(WithState(), range(32)),
    "shared value": with_shared_value,
    "quick in batches": QuickInBatches,
    "other in batches": OtherInBatches,
    "its own cache": lambda: Decoded(read=functools.cache(decode)),
    "too large to fit": lambda: Decoded(size=10**12),
    "cached": cached,
    "cached inside": lambda: torch.utils.data.ConcatDataset([cached(), Decoded()]),
    "cached decoding": cached_decoding,
}
