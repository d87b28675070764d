"""Datasets and samplers whose length is given, and whose samples show their rank and place."""

import itertools

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


def own_places(size):
    info = get_worker_info()
    return range(info.id, size, info.num_workers) if info else range(size)


def sample(rank, place, is_noisy):
    return torch.tensor([rank, place, torch.rand(()).item() if is_noisy else 0.0])


class Stream(IterableDataset):
    def __init__(self, size, rank=0, is_noisy=False):
        self.size, self.rank, self.is_noisy = size, rank, is_noisy

    def __iter__(self):
        return (sample(self.rank, place, self.is_noisy) for place in own_places(self.size))


class StatefulStream(Stream):
    """It goes on from where it was, and starts again once it has been read to its end."""

    done = 0

    def __iter__(self):
        for place in own_places(self.size)[self.done :]:
            self.done += 1
            yield sample(self.rank, place, self.is_noisy)
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Endless(StatefulStream):
    def __iter__(self):
        for place in itertools.count(self.done):
            self.done += 1
            yield sample(self.rank, place, False)


class Rows(Dataset):
    def __init__(self, size, rank=0, is_noisy=False, bad=()):
        self.size, self.rank, self.is_noisy, self.bad = size, rank, is_noisy, bad

    def __len__(self):
        return self.size

    def __getitem__(self, place):
        if place in self.bad:
            raise ValueError("bad sample")
        return sample(self.rank, place, self.is_noisy)


class CountingRows(Rows):
    loads = 0

    def __getitem__(self, place):
        self.loads += 1
        return super().__getitem__(place)

    def state_dict(self):
        return {"loads": self.loads}

    def load_state_dict(self, state):
        self.loads = state["loads"]


class Batches:
    """A batch sampler with no length."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return ([place] for place in range(self.size))


class StatefulBatches(Batches):
    done = 0

    def __iter__(self):
        while self.done < self.size:
            self.done += 1
            yield [self.done - 1]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def shifted(batch):
    return batch + torch.tensor([0, 0, 1.0]) * torch.rand(())
