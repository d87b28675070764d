"""Random walks over all that a trainer can do, against a model that is one table and a position."""

import functools
import random
import warnings

import pytest

from support.resuming import Case, plain, steps, through_json

CASES = {
    "seeded shuffle": Case("map", "shuffle"),
    "distributed": Case("map", "distributed", size=13),
    "torch distributed": Case("map", "torch distributed", size=13),
    "weighted": Case("map", "weighted"),
    "stream": Case("stateful iterator"),
}


@functools.cache
def epoch_of(name, epoch, repeats):
    loader = CASES[name].loader()
    loader.set_epoch(epoch)
    return [list(steps(loader)) for _ in range(1 + repeats)][-1]


class Walk:
    """The model is `(epoch, done, is_pinned)`, where `done` is None between epochs.

    While an epoch is pinned, `repeats` counts its earlier passes.
    """

    def __init__(self, name, seed):
        self.name, self.draws = name, random.Random(seed)
        self.loader, self.iterator, self.saved = None, None, []
        self.new_loader()

    def new_loader(self):
        if self.loader is not None:
            self.loader.close()
        workers = 0 if self.name == "stream" else self.draws.choice([0, 0, 0, 1, 2])
        persistent = bool(workers) and self.draws.random() < 0.5
        case = CASES[self.name].with_options(num_workers=workers, persistent_workers=persistent)
        self.loader, self.iterator, self.waiting = case.loader(), None, None
        self.unfinished, self.repeats = None, 0
        self.epoch, self.done, self.is_pinned = 0, None, "distributed" in self.name

    def next(self):
        if self.iterator is None:
            if self.waiting and self.waiting[0] == self.epoch:
                _, self.done, self.repeats = self.waiting
            else:
                self.end_pass()
                self.done = 0
            self.iterator, self.waiting = iter(self.loader), None
        batch, expected = next(self.iterator, None), epoch_of(self.name, self.epoch, self.repeats)
        if self.done == len(expected):
            assert batch is None
            self.end_pass()
        else:
            assert plain(batch) == expected[self.done]
            self.done, self.unfinished = self.done + 1, self.epoch

    def end_pass(self):
        self.epoch += self.done is not None and not self.is_pinned
        self.repeats += self.done is not None and self.is_pinned
        self.iterator = self.done = self.unfinished = None

    def leave_loop(self):
        self.iterator = None

    def unused_iter(self):
        if self.iterator is None and self.done is None:
            iter(self.loader)

    def set_epoch(self):
        epoch = self.draws.choice([epoch for epoch in range(4) if self.done is None or epoch != self.epoch])
        if epoch == self.unfinished:
            return  # its state would again be the rest of that pass, which the model has forgotten
        self.loader.set_epoch(epoch)
        self.epoch, self.done, self.iterator, self.repeats = epoch, None, None, 0
        self.is_pinned |= self.name == "seeded shuffle"

    def save(self):
        is_waiting = self.waiting and self.waiting[0] == self.epoch
        done, repeats = self.waiting[1:] if is_waiting else (self.done, self.repeats)
        self.saved.append((through_json(self.loader.state_dict()), self.epoch, done, self.is_pinned, repeats))

    def load(self):
        if not self.saved:
            return
        state, epoch, done, is_pinned, repeats = self.draws.choice(self.saved)
        if done is None or self.draws.random() < 0.5:
            self.new_loader()  # an old one that is set to the following epoch would rightly stay there
        self.loader.load_state_dict(state)
        self.epoch, self.done, self.is_pinned, self.iterator = epoch, None, is_pinned, None
        self.waiting, self.repeats = None if done is None else (epoch, done, repeats), repeats


MOVES = {
    "next": 10,
    "save": 4,
    "load": 2,
    "set_epoch": 1,
    "leave_loop": 1,
    "unused_iter": 1,
    "new_loader": 0.3,
}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 5))])
@pytest.mark.parametrize("name", CASES)
def test_a_random_walk(name, seed):
    walk = Walk(name, seed)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(second pass|another epoch)")
            for move in walk.draws.choices(list(MOVES), list(MOVES.values()), k=300):
                print(move, end=" ")
                getattr(walk, move)()
    finally:
        walk.loader.close()
