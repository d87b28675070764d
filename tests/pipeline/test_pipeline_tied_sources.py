"""Sources that are tied to one thread, and sources that reading uses up."""

import itertools
import multiprocessing
import queue
import random
import sqlite3
import threading
import weakref
from contextlib import closing
from functools import partial

import pytest
import torch
from pipeline_parts import Cursor, resumed, run_with_states

import stoker
from stoker import Pipeline

QUERY = "select number from numbers"


def database(**options):
    connection = sqlite3.connect(":memory:", **options)
    connection.row_factory = lambda _, row: row[0]
    connection.execute("create table numbers (number)")
    connection.executemany("insert into numbers values (?)", [(number,) for number in range(12)])
    return connection


@pytest.fixture
def db():
    with closing(database()) as connection:
        yield connection


class Table:
    def __init__(self, connection):
        self.connection = connection

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.connection.execute(f"{QUERY} where number = ?", [index]).fetchone()


class Owned:
    def __init__(self, _):
        self.owner = threading.get_ident()

    def __iter__(self):
        for number in range(12):
            assert threading.get_ident() == self.owner
            yield number


def rows(connection):
    yield from connection.execute(QUERY)


SOURCES = {
    "cursor": lambda db: db.execute(QUERY),
    "generator": rows,
    "expression": lambda db: (row for row in db.execute(QUERY)),
    "itertools": lambda db: itertools.islice(map(int, db.execute(QUERY)), 12),
    "dataset": Table,
    "torch's loader": lambda db: torch.utils.data.DataLoader(Table(db), None),
    "loader": lambda db: stoker.DataLoader(Table(db), None),
    "pipeline": lambda db: Pipeline(db.execute(QUERY)).map(abs, 1),
    "owned": Owned,
}
CHAINS = {
    "threads": lambda source: Pipeline(source).map(abs, 2),
    "processes": lambda source: Pipeline(source).map(abs, 2, "process"),
    "prefetch": stoker.prefetch,
    "long": lambda source: Pipeline(source).map(abs, 2).batch(5).prefetch().unbatch().map_batches(list, 2),
    "device": lambda source: Pipeline(source).to("cpu"),
}
each_chain = pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)


@pytest.mark.parametrize(
    ("source", "chain"),
    [*((name, "threads") for name in SOURCES), *(("cursor", name) for name in list(CHAINS)[1:])],
)
def test_a_tied_source_feeds_threads_and_resumes(db, source, chain):
    def build():
        return CHAINS[chain](SOURCES[source](db))

    items, states = run_with_states(build())
    assert items == list(range(12))
    for received in (0, 1, 7, 12):
        assert list(resumed(build, states[received])) == items[received:]


def test_a_generator_that_names_a_global_connection(db, monkeypatch):
    def source():
        yield from CONNECTION.execute(QUERY)  # noqa: F821

    monkeypatch.setitem(globals(), "CONNECTION", db)
    assert list(Pipeline(source()).map(abs, 2)) == list(range(12))


@each_chain
def test_closing_closes_the_cursor(db, chain, caplog):
    pipeline = chain(cursor := db.execute(QUERY))
    items = iter(pipeline)
    assert next(items) == 0
    assert pipeline.close()
    assert not caplog.records
    with pytest.raises(sqlite3.ProgrammingError, match="closed cursor"):
        cursor.fetchone()


def test_its_error_comes_after_the_items_before_it(db):
    items = []
    with pytest.raises(ZeroDivisionError):
        items.extend(Pipeline(6 // (3 - row) for row in db.execute(QUERY)).map(abs, 2))
    assert items == [2, 3, 6]


def test_the_workers_overlap_with_the_loop(db):
    def work(number):
        if number == 1:
            together.wait()
        return number

    together = threading.Barrier(2, timeout=20)
    for number in Pipeline(rows(db)).map(work, 1):
        work(number + 1)


def test_later_stages_stay_on_its_thread(db):
    assert list(Pipeline(rows(db)).map(abs, 2).map(Table(db).__getitem__)) == list(range(12))


def test_a_connection_that_allows_it_is_still_read_on_a_thread():
    with closing(database(check_same_thread=False)) as connection:
        threads = Pipeline(threading.get_ident() for _ in connection.execute(QUERY)).map(int, 1)
        assert threading.get_ident() not in list(threads)


class Fed:
    """Takes its items from a queue, and tells when it has taken a number of them."""

    def __init__(self, awaited):
        self.queue, self.awaited, self.has_taken = queue.SimpleQueue(), awaited, threading.Event()
        for number in range(2000):
            self.queue.put(number)

    def __iter__(self):
        while not self.queue.empty():
            number = self.queue.get()
            if number + 1 >= self.awaited:
                self.has_taken.set()
            yield number


AHEAD = {
    "threads": (lambda p: p.map(abs, 2), 1, 4),
    "processes": (lambda p: p.map(abs, 2, "process"), 1, 4),
    "unordered": (lambda p: p.map(abs, 2, in_order=False), 1, 4),
    "batches": (lambda p: p.map(abs, 2).batch(8), 8, 32),
    "asked for": (lambda p: p.map(abs, 2, prefetch_factor=10), 1, 20),
    "map_batches": (lambda p: p.map_batches(list, 4), 4, 8),
}


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(("add", "size", "ahead"), AHEAD.values(), ids=AHEAD)
def test_a_queue_is_read_as_far_ahead_as_torch_reads_it(add, size, ahead, steps):
    source = Fed(steps * size + ahead)
    items = iter(add(Pipeline(source)))
    list(itertools.islice(items, steps))
    assert source.has_taken.wait(20)
    assert items.close()
    assert source.queue.get() == source.awaited


def test_a_generator_is_read_further_unless_it_holds_a_queue():
    def numbers():
        yield from range(100)
        is_far.set()

    is_far = threading.Event()
    with Pipeline(numbers()).map(abs, 2) as pipeline:
        items = iter(pipeline)
        assert is_far.wait(20)
        assert next(items) == 0
    items = iter(Pipeline(iter(source := Fed(4))).map(abs, 2))
    assert source.has_taken.wait(20)
    assert items.close()
    assert source.queue.get() == 4


def test_a_source_that_loses_nothing_is_read_further():
    class Watched(Cursor):
        def state_dict(self):
            if self.reads > 100:
                is_far.set()
            return self.state

    is_far = threading.Event()
    with Pipeline(Watched(2000)).map(abs, 2) as pipeline:
        items = iter(pipeline)
        assert is_far.wait(20)
        assert next(items) == 0


@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_epoch_or_a_fresh_state_costs_a_started_prefetch_no_item(is_loaded):
    with stoker.prefetch(source := Fed(2)) as items:
        assert source.has_taken.wait(20)
        if is_loaded:
            items.load_state_dict(Pipeline(Fed(0)).state_dict())
        items.set_epoch(3)
        assert list(items) == list(range(2000))


def test_a_replay_that_differs_stops_at_its_first_item():
    pipeline = Pipeline(source := Fed(0))
    list(itertools.islice(pipeline, 100))
    with pytest.warns(UserWarning, match="from the queue"):
        state = pipeline.state_dict()
    with pytest.raises(stoker.StateMismatch, match="replay"):
        list(resumed(lambda: Pipeline(source), state))
    assert source.queue.get() == 101


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_change_to_a_shared_value_shows_as_soon_as_under_torch(executor):
    size = multiprocessing.RawValue("i", 0)
    items = iter(Pipeline(range(2000)).map(lambda _: size.value, 2, executor))
    list(itertools.islice(items, 500))
    size.value = 1
    assert sum(items) >= 1500 - 4


def test_an_error_that_was_read_ahead_does_not_keep_a_dropped_pass(db):
    items = iter(Pipeline(6 // (2 - row) for row in db.execute(QUERY)).map(abs, 1).batch(1))
    next(items)
    reference = weakref.ref(items)
    del items
    assert reference() is None


def test_a_seeded_loader_without_workers_gives_its_own_batches():
    class Noisy(Table):
        def __getitem__(self, index):
            return torch.rand(()).item()

    def loader():
        return stoker.DataLoader(Noisy(None), None, seed=0)

    assert list(stoker.prefetch(loader())) == list(loader())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_seeded_loaders_device_transform_draws_as_it_does_outside_a_pipeline(workers):
    threads = set()

    class Watched(stoker.DataLoader):
        def state_dict(self, *args, **kwargs):  # the pipeline takes it right after each batch
            threads.add(threading.current_thread())
            return super().state_dict(*args, **kwargs)

    def loader():
        options = {"device": "cpu", "device_transform": lambda _: torch.rand(()).item()}
        return Watched(range(6), None, seed=0, num_workers=workers, **options)

    with stoker.prefetch(loader()) as pipeline:
        assert list(pipeline) == list(loader())
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_on_a_thread_leaves_the_trainers_draws_alone(workers, seed):
    has_begun, has_drawn = threading.Event(), threading.Event()

    def transform(batch):
        has_begun.set()
        assert has_drawn.wait(30)
        return batch

    loader = stoker.DataLoader(
        range(3), None, seed=seed, num_workers=workers, device="cpu", device_transform=transform
    )
    opened, expected = iter(loader), random.Random(1)
    random.seed(1)
    with loader, stoker.prefetch(iter(partial(next, opened, None), None)) as batches:
        assert has_begun.wait(30)
        drawn = random.random()
        has_drawn.set()
        assert list(batches) == [0, 1, 2]
    assert [drawn, random.random()] == [expected.random(), expected.random()]
