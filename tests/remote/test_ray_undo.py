"""Putting a built dataset back between epochs. No Ray is started."""

import collections
import functools
import gzip
import io
import logging
import operator
import random
import socket
import sqlite3
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from remote.parts import ON_RAY
from stoker.engine.ray import undo_records
from stoker.engine.ray.undo import Undo

pytestmark = ON_RAY


class Slotted:
    __slots__ = ("count", "late")

    def __init__(self):
        self.count = 0

    def use(self):
        self.count += 1
        was_set, self.late = hasattr(self, "late"), True
        return self.count, was_set


def counting_class():
    class Counting:
        count, files = 0, [1, 2]

        def use(self):
            Counting.count += 1
            return self.count, self.files.pop()

    return Counting()


def counting_function():
    count = 0

    def use():
        nonlocal count
        count += 1
        return count

    return use


def thread_local():
    local = threading.local()
    local.files = [1, 2]
    return local


def doubled(array):
    array *= 2
    return array.tolist()


def visit(visits):
    visits["a"] += 1
    return dict(visits)


def rotated(ordered):
    ordered.move_to_end(next(iter(ordered)))
    return list(ordered)


def nested():
    value = [1, 2]
    for _ in range(3000):
        value = ({"inner": value},)
    return value


def pop_innermost(value):
    while isinstance(value, tuple):
        value = value[0]["inner"]
    return value.pop()


use = operator.methodcaller("use")
# How to make each part of a dataset, and a use of it that gives another result the second time.
PARTS = {
    "list": (lambda: [1, 2], list.pop),
    "deque": (lambda: collections.deque([1, 2]), collections.deque.popleft),
    "defaultdict": (lambda: collections.defaultdict(int), visit),
    "counter": (collections.Counter, visit),
    "ordered": (lambda: collections.OrderedDict(a=1, b=2), rotated),
    "set": (set, lambda seen: (len(seen), seen.add(1))),
    "deep": (nested, pop_innermost),
    "last record": (lambda: [{"boxes": [1, 2]} for _ in range(5000)], lambda all: all[-1]["boxes"].pop()),
    "slots": (Slotted, use),
    "class": (counting_class, use),
    "closure": (counting_function, lambda function: function()),
    "method": (lambda: Slotted().use, lambda method: method()),
    "partial": (lambda: functools.partial(list.pop, [1, 2]), lambda function: function()),
    "thread local": (thread_local, lambda local: local.files.pop()),
    "one element": (lambda: np.ones(100_000), lambda array: doubled(array[777:778])),
    "view": (lambda: np.ones((4, 4))[::2].T, doubled),
    "objects": (lambda: np.array([[1, 2], None], object), lambda array: array[0].pop()),
    "tensor": (lambda: torch.ones(3, dtype=torch.bfloat16), doubled),
    "module": (lambda: torch.nn.BatchNorm1d(1), lambda m: (m(torch.ones(2, 1)).sum(), m.running_mean.item())),
    "random": (lambda: random.Random(0), lambda rng: rng.gauss(0, 1)),
    "numpy": (lambda: np.random.default_rng(0), lambda rng: rng.random()),
    "legacy": (lambda: np.random.RandomState(0).rand, lambda draw: draw()),
    "torch": (torch.Generator, lambda rng: torch.rand((), generator=rng).item()),
    "text": (lambda: io.StringIO("a\nb\n"), next),
    "gzip": (lambda: gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(b"a\nb\n"))), next),
}


@pytest.mark.parametrize("name", PARTS)
def test_a_change_is_undone_in_place(name):
    make, change = PARTS[name]
    dataset = SimpleNamespace(part=make())
    undo = Undo(dataset)
    first = change(dataset.part)
    assert change(dataset.part) != first
    for _ in range(2):
        assert undo.run()
        assert change(dataset.part) == first


def test_attributes_that_were_added_replaced_or_deleted():
    dataset = SimpleNamespace(a=1, b=[2], handle=None)
    dataset.itself = dataset
    before, undo = list(vars(dataset).items()), Undo(dataset)
    del dataset.a
    dataset.b, dataset.c, dataset.handle = [], 3, object()
    assert undo.run()
    assert list(vars(dataset).items()) == before


def test_a_file_goes_back_unless_it_is_written_to_or_closed(tmp_path):
    (tmp_path / "data").write_text("head\na\nb\n")
    with (tmp_path / "data").open() as data, (tmp_path / "log").open("w") as log:
        data.readline()
        undo = Undo([data, log])
        for _ in range(2):
            log.write(next(data))
            assert undo.run()
    assert (tmp_path / "log").read_text() == "a\na\n"
    assert not undo.run()


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: bytearray(2), bytearray.pop),
        (lambda: np.ones(1000), doubled),
        (lambda: torch.ones(2), lambda tensor: tensor.resize_(1000)),
        (lambda: torch.ones(2), lambda tensor: tensor.unsqueeze_(0)),
        (lambda: torch.ones(2).to_sparse(), lambda tensor: tensor.mul_(2)),
        (lambda: np.random.default_rng(0), lambda rng: rng.spawn(1)),
    ],
)
def test_a_change_that_cannot_be_undone_is_noticed(monkeypatch, make, change):
    monkeypatch.setattr(undo_records, "COPY_BYTES", 100)
    undo = Undo([part := make()])
    assert undo.run()
    change(part)
    assert not undo.run()


def test_a_table_may_be_read_but_not_changed():
    table = pytest.importorskip("pandas").DataFrame({"path": ["a", "b"], "label": [0, 1]}, index=[5, 7])
    undo = Undo([table])
    assert table.iloc[1].path == table.loc[7, "path"] == table["path"][7]
    assert undo.run()
    table.loc[5, "label"] = 2
    assert not undo.run()


def test_a_running_generator_cannot_be_put_back():
    assert not Undo([(number for number in range(2))]).run()


def test_a_handle_is_kept_but_not_brought_back_once_it_was_let_go():
    dataset = SimpleNamespace(database=sqlite3.connect(":memory:"), start=0)
    undo = Undo(dataset)
    dataset.start = 1
    assert undo.run()
    dataset.database.close()
    dataset.database = None
    assert not undo.run()


def test_what_talks_over_a_socket_is_not_taken_back_alone():
    with socket.socket() as connection:
        dataset = SimpleNamespace(connection=connection, sent=0)
        undo = Undo(dataset)
        assert undo.run()
        dataset.sent = 1
        assert not undo.run()


def test_what_local_workers_share_and_declared_caches_are_left_alone(tmp_path):
    mapped, shared = np.memmap(tmp_path / "file", mode="w+", shape=2), torch.zeros(2).share_memory_()
    cached, logger = functools.cache(abs), logging.getLogger("undo")
    undo = Undo([mapped, np.asarray(mapped), shared, cached, logger, threading.Lock(), np.random.rand])
    mapped += 1
    shared += 1
    cached(-1)
    np.random.rand()
    assert undo.run()
    assert (mapped[0], shared[0], cached.cache_info().currsize) == (1, 1, 1)
