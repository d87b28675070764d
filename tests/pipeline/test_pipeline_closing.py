"""Closing and dropping. The conftest checks that no thread or process stays behind."""

import itertools
import threading
import weakref

import pytest
from pipeline_parts import Cursor, resumed, stored

import stoker
from stoker import Pipeline, StokerError

BUILDS = {
    "prefetch": stoker.prefetch,
    "nested": lambda source: stoker.prefetch(stoker.prefetch(source)),
    "threads": lambda source: Pipeline(source).map(lambda x: x, 2),
    "processes": lambda source: Pipeline(source).map(lambda x: x, 2, "process"),
    "map_batches": lambda source: Pipeline(source).map_batches(list, 1),
}
each_build = pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)


def endless(closed):
    try:
        yield from itertools.count()
    finally:
        closed.set()


@each_build
def test_close_closes_the_source_and_keeps_the_state(build):
    source = Cursor(500)
    pipeline = build(source)
    iterator = iter(pipeline)
    assert [next(iterator), next(iterator)] == [0, 1]
    assert pipeline.close()
    assert source.closed
    assert next(iterator, None) is None
    assert list(resumed(lambda: build(Cursor(500)), stored(pipeline))) == list(range(2, 500))


@each_build
def test_dropping_the_iterator_stops_everything(build):
    closed = threading.Event()
    pipeline = build(endless(closed))
    assert next(iter(pipeline)) == 0
    assert closed.wait(5)


@each_build
def test_dropping_the_pipeline_closes_the_source(build):
    source = Cursor(10**6)
    assert next(iter(build(source))) == 0
    assert source.closed


@each_build
def test_a_stuck_source(build):
    stuck, go, closed, freed = (threading.Event() for _ in range(4))

    class Late:
        def __init__(self):
            weakref.finalize(self, freed.set)

    def source():
        try:
            yield 0
            stuck.set()
            go.wait()
            yield Late()
        finally:
            closed.set()

    pipeline = build(source())
    iterator = iter(pipeline)
    assert next(iterator) == 0
    assert stuck.wait(5)
    waiting = threading.Thread(target=next, args=(iterator, None))
    waiting.start()
    assert not pipeline.close(0.05)
    waiting.join()
    go.set()
    assert closed.wait(5)
    assert freed.wait(5)
    assert pipeline.close()


def test_close_frees_what_was_buffered():
    class Item:
        pass

    alive = weakref.WeakSet()

    def make(_):
        alive.add(item := Item())
        return item

    pipeline = Pipeline(range(1000)).map(make, 2).map_batches(list, 3).window(4).unbatch().prefetch(5)
    iterator = iter(pipeline)
    next(iterator)
    assert pipeline.close()
    assert not alive


def test_a_later_pass_ends_the_earlier():
    pipeline = Pipeline(range(5)).prefetch()
    earlier = iter(pipeline)
    next(earlier)
    later = iter(pipeline)
    with pytest.raises(StokerError, match="one pass at a time"):
        next(earlier)
    del earlier
    assert list(later) == list(range(5))
