"""`@cache.function` on a method."""

import copy
import dataclasses
import gc
import sqlite3
import weakref

import cloudpickle
import numpy as np
import pytest
from cached_things import CHECKS, LOADERS


@pytest.fixture
def reader(cache):
    class Reader:
        def __init__(self, factor):
            self.factor, self.labels = factor, np.zeros(100, int)

        def __len__(self):
            return 100

        def __getitem__(self, index):
            return self.load(index)

        @cache.function
        def load(self, index):
            return index * self.factor + int(self.labels[index])

    return Reader


def test_each_instance_has_its_own_results(cache, reader):
    two, three = reader(2), reader(3)
    assert [two[5], three[5], reader.load(two, 5), reader(3)[5]] == [10, 15, 10, 15]
    assert cache.stats().hits == 2


@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda each: cloudpickle.loads(cloudpickle.dumps(each))]
)
def test_a_copy_has_its_own_too(reader, copied):
    first = reader(2)
    expected = [first[index] for index in range(20)]
    second = copied(first)
    second.factor = 3
    assert [(first[index], second[index]) for index in range(20)] == [(n, n * 3 // 2) for n in expected]


@pytest.mark.fork
@pytest.mark.parametrize("library", LOADERS)
def test_new_workers_follow_a_change_and_the_old_entries_go(cache, reader, library):
    dataset = reader(0)
    loader = LOADERS[library](dataset, 10, num_workers=2)
    for label in (0, 0, 1, 1):
        dataset.labels[77] = label
        assert sum(batch.sum() for batch in loader) == label
    assert (cache.stats().hits, cache.stats().entries) == (200, 100)


@pytest.mark.fork
def test_workers_share_the_results_of_an_instance_that_cannot_be_compared(cache, reader):
    class Connected(reader):
        @cache.function
        def load(self, index):
            return self.connection.total_changes

    dataset = Connected(0)
    dataset.connection = sqlite3.connect(":memory:")
    for _ in range(2):
        list(LOADERS["stoker"](dataset, 10, num_workers=2))
    dataset.connection.close()
    assert cache.stats().hits == 100


@pytest.mark.parametrize("slots", [False, True])
def test_many_small_instances(cache, calls, slots):
    @dataclasses.dataclass(slots=slots)
    class Record:
        number: int

        @cache.function
        def load(self):
            calls.note()
            return -self.number

    records = list(map(Record, range(1000)))
    for _ in range(2):
        assert [record.load() for record in records] == list(range(0, -1000, -1))
    assert cache.stats().hits == 1000
    assert calls.take() < 1000 + 64 + CHECKS + 20


def test_an_instance_that_refers_to_itself_is_freed(reader):
    instance = reader(1)
    instance.method = instance.load
    assert instance[1] == 1
    reference = weakref.ref(instance)
    del instance
    gc.collect()
    assert reference() is None
