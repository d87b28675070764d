"""Map-style datasets that ignore their index and give their samples in turn."""

import itertools
import os
import random
import signal
from collections import deque
from functools import partial

import pytest
import torch
from torch.utils.data import Subset

import stoker
from stoker.state.cursors import unsaved_cursor

SETUPS = {
    "no workers": {},
    "seeded": {"seed": 0},
    "workers": {"num_workers": 2},
    "thread": {"num_workers": 1, "executor": "thread"},
}
setups = pytest.mark.parametrize("options", SETUPS.values(), ids=SETUPS)


class Sized:
    def __len__(self):
        return 48


class Counts(Sized):
    position = 0

    def __getitem__(self, index):
        self.position += 1
        return self.position


class Wraps(Sized):
    def __init__(self):
        self.data, self.offset = list(range(100)), 0

    def __getitem__(self, _):
        start = self.offset
        self.offset = (self.offset + 2) % 100
        window = self.data[start : start + 2]
        return torch.tensor(window)


class Pulls(Sized):
    def __init__(self):
        self.items = itertools.count()

    def __getitem__(self, index):
        try:
            item = next(self.items)
        except StopIteration:
            self.items = itertools.count()
            item = next(self.items)
        return item


class Refills(Sized):
    def __init__(self):
        self.buffer = deque()

    def __getitem__(self, index):
        return self.take()

    def take(self):
        if not self.buffer:
            self.buffer.extend(range(100))
        return self.buffer.popleft()


CURSORS = {
    "dataset.position": Counts,
    "dataset.offset": Wraps,
    "dataset.dataset.items": lambda: Subset(Pulls(), range(48)),
    "dataset.buffer": Refills,
    "dataset.items": partial(stoker.LazyDataset, Pulls, length=48),
}


class Saved(Counts):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Decodes(Sized):
    """It reads on from where it is, and seeks otherwise."""

    position = 0
    frames = None

    def __getitem__(self, index):
        if self.frames is None or index != self.position:
            self.frames, self.position = itertools.count(index), index
        self.position += 1
        return next(self.frames)


class RandomCrops(Sized):
    """It ignores its index, counts its loads and evicts from a cache."""

    def __init__(self):
        self.loads, self.order, self.shards, self.scale = 0, [], {}, 1.0

    def __getitem__(self, index):
        self.loads += 1
        self.scale = float(self.scale)
        if self.loads % 1000 == 0:
            print(self.loads)
        if (shard := random.randrange(6)) not in self.shards:
            self.order.append(shard)
            self.shards[shard] = 10 * shard
        if len(self.order) > 2:
            oldest = self.order.pop(0)
            del self.shards[oldest]
        return self.shards[shard] * self.scale


def values(batches):
    return [batch.tolist() for batch in batches]


def resumed(build, options, batches=3, **load):
    """A new loader that has been given a state, and the rest of the epoch as the first one gave it."""
    first, second = (stoker.DataLoader(build(), 4, shuffle=True, **options) for _ in range(2))
    rest = iter(first)
    for _ in range(batches):
        next(rest)
    state, draws = first.state_dict(), random.getstate()
    expected = values(rest)
    random.setstate(draws)
    second.load_state_dict(state, **load)
    return second, expected


@setups
@pytest.mark.parametrize("path", CURSORS)
@pytest.mark.fork
def test_a_resume_is_refused_and_names_the_cursor(path, options):
    loader, _ = resumed(CURSORS[path], options)
    with loader, pytest.raises(stoker.StateMismatch, match=f"takes its samples from {path},"):
        next(iter(loader))


@setups
def test_a_loop_that_catches_the_refusal_gets_no_repeated_sample(options):
    loader, _ = resumed(Counts, options)
    with loader:
        batches = iter(loader)
        for _ in range(4):
            with pytest.raises((stoker.StateMismatch, StopIteration)):
                next(batches)


def test_a_cursor_that_the_user_restores_goes_on_without_strict():
    loader, expected = resumed(Counts, {}, strict=False)
    loader.dataset.position = 12
    with pytest.warns(UserWarning, match="ignores its index"):
        assert values(loader) == expected


@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"num_workers": 2}], ids=str)
@pytest.mark.parametrize("kind", [Saved, Decodes, RandomCrops])
def test_a_saved_cursor_a_decoder_and_a_cache_resume_exactly(kind, options):
    assert unsaved_cursor(kind()) is None
    loader, expected = resumed(kind, options)
    assert values(loader) == expected


@setups
@pytest.mark.parametrize("batches", [0, 12])
def test_a_state_from_before_the_first_batch_or_after_the_last_is_not_refused(batches, options):
    loader, expected = resumed(Counts, options, batches)
    assert values(loader) == expected


def test_a_loader_goes_on_from_its_own_present_state_but_not_from_an_earlier_one():
    loader = stoker.DataLoader(Counts(), 4)
    next(iter(loader))
    earlier = loader.state_dict()
    loader.load_state_dict(earlier)
    assert next(iter(loader)).tolist() == [5, 6, 7, 8]
    loader.load_state_dict(earlier)
    with pytest.raises(stoker.StateMismatch, match=r"dataset\.position"):
        next(iter(loader))


@pytest.mark.fork
def test_a_dead_worker_is_not_replaced_by_one_that_starts_again(tmp_path):
    def die_once(batch):
        if stoker.context().batch == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    received = []
    loader = stoker.DataLoader(Pulls(), 4, num_workers=1, batch_transform=die_once)
    with loader, pytest.raises(stoker.WorkerDied, match=r"dataset\.items"):
        for batch in loader:
            received += batch.tolist()
    assert received == list(range(len(received)))
