"""A pass that is left early leaves its source as if nothing had been read ahead."""

import itertools
import threading

import pytest
import torch
from pipeline_parts import Cursor, FromTheTop, OwnIterator, resumed, stored
from stored_chains import Padded

import stoker
from stoker import Pipeline

AHEAD = {
    "prefetch": stoker.prefetch,
    "nested": lambda source: stoker.prefetch(Pipeline(source).prefetch()),
    "threads": lambda source: Pipeline(source).map(abs, 2),
    "map_batches": lambda source: Pipeline(source).map_batches(list, 4),
}
each_way = pytest.mark.parametrize("build", AHEAD.values(), ids=AHEAD)
each_source = pytest.mark.parametrize("source", [Cursor, OwnIterator, FromTheTop, Padded])


def take(iterable, count):
    """Some items of a new pass, which is left once a thread has read further."""
    iterator = iter(iterable)
    items = list(itertools.islice(iterator, count))
    if isinstance(iterable, Pipeline):
        while (stages := iterable.stats().stages)[0].items <= stages[-1].items and len(items) == count:
            threading.Event().wait(0.001)
    return items


@each_way
@each_source
@pytest.mark.parametrize("counts", [(3, 2, 1, 1, 2), (0, 2, 0, 0, 3), (20, 0, 2)])
def test_later_passes_give_what_they_would_without_a_pipeline(build, source, counts):
    plain, pipeline = source(14), build(source(14))
    assert [take(pipeline, count) for count in counts] == [take(plain, count) for count in counts]


@each_source
@pytest.mark.parametrize("counts", [(3, 0, 2), (20, 0, 2)])
def test_a_new_pipeline_for_each_pass(source, counts):
    plain, shared = source(14), source(14)
    assert [take(stoker.prefetch(shared), n) for n in counts] == [take(plain, n) for n in counts]


def test_a_new_iter_and_close_lose_nothing_either():
    source = Cursor(50)
    pipeline = Pipeline(source).map(abs, 2)
    first = iter(pipeline)
    assert next(first) == 0
    second = iter(pipeline)
    assert next(second) == 1
    assert pipeline.close()
    assert source.state == {"at": [2]}


@pytest.mark.parametrize("add", [lambda p: p.window(3), lambda p: p.batch(4).unbatch()])
def test_prefetch_changes_nothing_after_a_stage_that_holds_items(add):
    inline, ahead = add(Pipeline(Cursor(50))), add(Pipeline(Cursor(50))).prefetch(3)
    for count in (2, 1, 3):
        assert take(ahead, count) == list(itertools.islice(inline, count))


@each_source
def test_states_around_a_pass_that_was_left(source):
    def build():
        return Pipeline(source(14)).prefetch()

    unbroken = build()
    take(unbroken, 3)
    left = stored(unbroken)
    unbroken.set_epoch(1)
    between, following = stored(unbroken), list(unbroken)
    assert following == list(range(0 if source is FromTheTop else 3, 14))
    assert list(resumed(build, between)) == following
    assert list(resumed(build, left)) == list(range(3, 14))
    again = resumed(build, left)
    with pytest.warns(UserWarning, match="discards"):
        again.set_epoch(1)
    assert list(again) == following


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_over_a_stateful_stream(workers):
    class Dataset(Cursor, torch.utils.data.IterableDataset):
        pass

    def build():
        return stoker.DataLoader(Dataset(50), None, num_workers=workers, persistent_workers=workers > 0)

    with build() as plain, stoker.prefetch(build()) as pipeline:
        assert [take(pipeline, 3) for _ in range(3)] == [take(plain, 3) for _ in range(3)]


def test_a_loader_over_a_plain_stream_is_not_read_again():
    class Dataset(torch.utils.data.IterableDataset):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(range(50))

    with stoker.prefetch(stoker.DataLoader(dataset := Dataset(), None)) as pipeline:
        assert take(pipeline, 3) == take(pipeline, 3) == [0, 1, 2]
    assert dataset.passes == 2


@pytest.mark.parametrize("is_reused", [True, False])
def test_a_thread_that_is_inside_the_source_rewinds_it_on_its_way_out(is_reused):
    inside, go = threading.Event(), threading.Event()

    class Gated(Cursor):
        def __iter__(self):
            for number in super().__iter__():
                if number == 2:
                    inside.set()
                    go.wait()
                yield number

    pipeline = Pipeline(source := Gated(5)).prefetch(3)
    iterator = iter(pipeline)
    assert next(iterator) == 0
    assert inside.wait(5)
    assert not iterator.close(0)
    go.set()
    assert list(pipeline if is_reused else Pipeline(source)) == [1, 2, 3, 4]
