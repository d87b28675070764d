"""Restore or replay, for each way in which an iterable may keep its state."""

import dataclasses
import datetime
import io
import pathlib
import types

import numpy as np
import pytest
import torch
from PIL import Image

from stoker import StateMismatch
from stoker.state import digest
from stoker.state.progress import advance
from stoker.state.resumable import END, Resumable
from stoker.state.serialize import deserialize, serialize
from stoker.state.user_states import LoadedState
from support.resuming import Cursor, SavesAt

ITEMS = list("abcdef")


class Items(Resumable):
    def __init__(self, source):
        super().__init__(source, "source", "the source")

    def read(self):
        return next(self.iterator, END)


class Rewinds(SavesAt):
    def __iter__(self):
        while self.at < len(ITEMS):
            self.at += 1
            yield ITEMS[self.at - 1]
        self.at = 0


class LoadsLazily(Rewinds):
    start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        for item in ITEMS[self.at :]:
            self.at += 1
            yield item

    def load_state_dict(self, state):
        self.start = state["at"]


class HasCursor:
    def __iter__(self):
        return Cursor(ITEMS, str)


class StateOnlyOnceOpened:
    def __iter__(self):
        self.file = io.StringIO("".join(ITEMS))
        return self

    def __next__(self):
        if letter := self.file.read(1):
            return letter
        raise StopIteration

    def state_dict(self):
        return {"at": self.file.tell()}

    def load_state_dict(self, state):
        self.file.seek(state["at"])


KINDS = [ITEMS.copy, Rewinds, LoadsLazily, HasCursor, StateOnlyOnceOpened]


def points_of(source):
    """The count, the digest and the snapshot after each item."""
    items = Items(source)
    items.open()
    return [(items.count, items.digest, items.snapshot()) for _ in iter(items.next, END)]


@pytest.mark.parametrize("kind", KINDS)
def test_any_snapshot_leads_to_any_later_item(kind):
    points = points_of(kind())
    for first, (count, so_far, snapshot) in enumerate(points):
        for target, wanted, _ in points[first:]:
            items = Items(kind())
            if snapshot:
                items.count, items.digest = count, so_far
            items.open(snapshot, is_midway=True)
            assert len(list(items.replay(target, wanted))) == target - (count if snapshot else 0)
            assert list(iter(items.next, END)) == ITEMS[target:]


@pytest.mark.parametrize("kind", [Rewinds, LoadsLazily, StateOnlyOnceOpened])
def test_an_exhausted_state_does_not_empty_the_next_pass(kind):
    snapshot, items = points_of(kind())[-1][2], Items(kind())
    items.maybe_exhausted, items.follows_cut_pass = (snapshot,), True
    items.open(snapshot)
    assert list(iter(items.next, END)) == ITEMS


@pytest.mark.parametrize(("source", "message"), [("abxdef", "digest"), ("ab", "number of items")])
def test_a_replay_that_differs_is_refused(source, message):
    items = Items(source)
    items.open()
    with pytest.raises(StateMismatch, match=message):
        list(items.replay(*points_of(ITEMS)[3][:2]))


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int


class Private:
    def __init__(self, value):
        self._value = value


VALUES = {
    "float": float,
    "negative": lambda n: -1.0 * n + 1.5,
    "late key": lambda n: {**dict.fromkeys("abcdefgh", 0), "z": n},
    "namespace": lambda n: types.SimpleNamespace(id=n),
    "slots": Slotted,
    "private": Private,
    "set": lambda n: {n, "a"},
    "path": lambda n: pathlib.Path(str(n)),
    "date": lambda n: datetime.date(2020, 1, n),
    "image": lambda n: Image.new("L", (40, 40), n),
    "array": lambda n: np.full((300, 300), n, np.float32)[::-1, ::2],
    "objects": lambda n: np.array([{"id": n}]),
    "tensor": lambda n: torch.full((300, 300), n, dtype=torch.bfloat16).T,
}


@pytest.mark.parametrize("kind", VALUES)
def test_the_digest_tells_values_apart(kind):
    first, again, other = (digest.extend(0, VALUES[kind](n)) for n in (1, 1, 2))
    assert first == again != other


def test_the_digest_ignores_addresses_and_the_order_of_keys():
    first, second = {"a": object(), "b": 1}, {"b": 1, "a": object()}
    assert digest.extend(0, first) == digest.extend(0, second)


def test_a_loaded_state_keeps_what_was_changed_since_even_if_the_object_hides_it():
    load = LoadedState(serialize({"at": 0, "epoch": 1}), serialize({"at": 5, "epoch": 0}))
    assert load.updated(load.shown) == load.given
    assert deserialize(load.updated(serialize({"at": 5, "epoch": 2}))) == {"at": 0, "epoch": 2}


def test_holes_are_the_numbers_that_were_overtaken():
    high, holes, seen = 0, (), set()
    for number in np.random.default_rng(0).permutation(30).tolist():
        high, holes = advance(high, holes, number)
        seen.add(number)
        assert (high, holes) == (max(seen) + 1, tuple(sorted(set(range(high)) - seen)))
