"""Windows, lengths, errors and bad input."""

import logging
import math
import os
import signal
import subprocess
import sys
import threading
from collections import deque

import pytest
from pipeline_parts import Packer, Stream, resumed, run_with_states

import stoker
from stoker import Pipeline, StokerError
from stoker.pipeline import parallel

ONE_TO_ONE = {
    "inline": lambda p, fn: p.map(fn),
    "prefetch": lambda p, fn: p.map(fn).prefetch(),
    "threads": lambda p, fn: p.map(fn, 2),
    "unordered": lambda p, fn: p.map(fn, 3, in_order=False),
    "processes": lambda p, fn: p.map(fn, 2, "process"),
    "map_batches": lambda p, fn: p.map_batches(lambda xs: [fn(x) for x in xs], 5),
}
each_way = pytest.mark.parametrize("add", ONE_TO_ONE.values(), ids=ONE_TO_ONE)


@pytest.mark.parametrize(
    ("items", "width", "step", "expected"),
    [
        (7, 3, 1, "012 123 234 345 456 56 6"),
        (7, 3, 2, "012 234 456 6"),
        (9, 2, 4, "01 45 8"),
        (2, 5, 1, "01 1"),
    ],
)
@pytest.mark.parametrize("partial", [False, True])
def test_windows(items, width, step, expected, partial):
    seen = []
    pipeline = Pipeline(range(items)).map(lambda x: seen.append(x) or str(x)).window(width, step, partial)
    windows = [window for window in expected.split() if partial or len(window) == width]
    assert ["".join(window) for window in pipeline] == windows
    assert len(pipeline) == len(windows)
    assert len(seen) == len(set(seen))
    if step > width:
        assert "".join(map(str, seen)) == "".join(windows)


@pytest.mark.parametrize("skip_gaps", [True, False])
def test_gaps_never_reach_the_costly_stages(skip_gaps):
    seen = []
    pipeline = Pipeline(Stream(9)).map(lambda x: seen.append(x) or x, 1).map_batches(list, 2).prefetch()
    assert list(pipeline.window(2, 4, True, skip_gaps)) == [[0, 1], [4, 5], [8]]
    assert seen == ([0, 1, 4, 5, 8] if skip_gaps else list(range(9)))


def test_a_sequence_is_sought():
    class Frames:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            read.append(index)
            return index

    def build():
        return Pipeline(Frames()).window(1, 4 * 10**8)

    read = []
    state = run_with_states(build())[1][2]
    assert list(resumed(build, state)) == [[8 * 10**8]]
    assert read == [0, 4 * 10**8, 8 * 10**8, 8 * 10**8]


def test_len():
    assert len(Pipeline(range(7)).map(abs).batch(2).prefetch()) == 4
    assert len(Pipeline(range(7)).batch(2, drop_last=True)) == 3
    for pipeline in (Pipeline(range(7)).filter(bool), Pipeline(Stream(7))):
        assert pipeline
        with pytest.raises(TypeError):
            len(pipeline)


class Interrupt(BaseException):
    pass


@each_way
@pytest.mark.parametrize("kind", [KeyError, Interrupt, SystemExit, StopIteration])
def test_the_first_error_comes_after_the_items_before_it(add, kind):
    def fail(number):
        if number >= 5:
            raise kind(f"number {number}")
        return number

    iterator, items = iter(add(Pipeline(range(20)), fail)), []
    with pytest.raises(RuntimeError if kind is StopIteration else kind, match="number 5|StopIteration"):
        while True:
            items.append(next(iterator))
    assert sorted(items) == list(range(5))
    assert next(iterator, None) is None


@each_way
def test_an_error_upstream_comes_after_the_items_before_it(add):
    def source():
        yield from range(7)
        raise Interrupt

    items = []
    with pytest.raises(Interrupt):
        items.extend(add(Pipeline(source()), abs))
    assert sorted(items) == list(range(7))


@each_way
def test_anything_may_be_an_item(add):
    items = [None, (), (1, 2, 3), StopIteration, StopIteration(), ValueError("x")]
    assert sorted(map(repr, add(Pipeline(iter(items)), lambda x: x))) == sorted(map(repr, items))


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda p: p.window(0), ValueError, "width"),
        (lambda p: p.window(2, 0), ValueError, "step"),
        (lambda p: p.batch(1.5), TypeError, "batch_size"),
        (lambda p: p.map(3), TypeError, "callable"),
        (lambda p: p.map(abs, -1), ValueError, "num_workers"),
        (lambda p: p.map(abs, 1, "gpu"), ValueError, "executor"),
        (lambda p: p.prefetch(-1), ValueError, "depth"),
        (lambda p: p.apply(Packer), TypeError, "push"),
        (lambda p: Pipeline(lambda: p), TypeError, "iterable"),
        (lambda p: list(p.unbatch()), TypeError, "unbatch"),
        (lambda p: list(p.map_batches(lambda xs: xs[1:], 2)), ValueError, "1 results for 2 items"),
        (lambda p: list(p.map_batches(lambda xs: None, 2)), TypeError, "must return a list"),
    ],
)
def test_bad_input(call, kind, text):
    with pytest.raises(kind, match=text):
        call(Pipeline(range(4)))


@pytest.mark.parametrize("build", [Pipeline, stoker.prefetch])
def test_a_second_pass_over_a_one_shot_iterator_raises(build):
    pipeline = build(x for x in range(3))
    assert list(pipeline) == [0, 1, 2]
    with pytest.raises(StokerError, match="one-shot"):
        iter(pipeline)


def test_stages_after_a_started_prefetch_lose_nothing():
    assert list(stoker.prefetch(x for x in range(5)).map(str).batch(5)) == [list("01234")]


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_blocked_source_holds_back_no_result(executor):
    received = threading.Semaphore(0)

    def source():
        for number in range(5):
            yield number
            received.acquire()

    for expected, item in enumerate(Pipeline(source()).map(abs, 2, executor)):
        assert item == expected
        received.release()


def test_an_item_read_while_the_last_one_is_taken_is_not_forgotten(monkeypatch):
    has_begun, is_taking, is_queued, is_delivered = (threading.Event() for _ in range(4))

    class InterruptedQueue(deque):
        def popleft(self):
            if has_begun.is_set():
                is_taking.set()
                assert is_queued.wait(20)
            return super().popleft()

    def source():
        yield 0
        has_begun.wait(20)  # a pass's first result makes the scheduler ask again in any case
        yield 1
        is_taking.wait(20)
        yield 2
        is_queued.set()
        assert is_delivered.wait(20), "only the end of the source would wake the scheduler"

    monkeypatch.setattr(parallel, "deque", InterruptedQueue)
    monkeypatch.setattr(parallel, "_SLOW_READ_SECONDS", math.inf)  # so that only the consumer takes
    items = iter(Pipeline(source()).map(abs, 2))
    assert next(items) == 0
    has_begun.set()
    assert [next(items), next(items)] == [1, 2]
    is_delivered.set()
    assert list(items) == []


def test_map_batches_overlaps_reading_processing_and_consuming():
    together = threading.Barrier(3, timeout=10)

    def meet_at(when):
        return lambda number: [together.wait()] if number == when else None

    def process(numbers):
        meet_at(1)(numbers[0])
        return numbers

    for number in Pipeline(range(4)).map(lambda x: (meet_at(2)(x), x)[1]).map_batches(process, 1):
        meet_at(0)(number)
    assert not together.broken


@pytest.mark.parametrize("in_order", [True, False])
def test_a_killed_worker_is_replaced(tmp_path, caplog, in_order):
    def die_once(number):
        if number % 15 == 7 and not (mark := tmp_path / str(number)).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return number, stoker.context().rng.random()

    pipeline = Pipeline(range(40), seed=0).map(die_once, 2, "process", in_order)
    with caplog.at_level(logging.WARNING, "stoker"):
        items = list(pipeline)
    assert caplog.text.count("being replaced") == 3
    assert (items if in_order else sorted(items)) == list(Pipeline(range(40), seed=0).map(die_once))


def test_an_item_that_kills_every_worker_is_named():
    items = []
    with pytest.raises(stoker.WorkerDied, match="item 3"):
        items.extend(Pipeline(range(9)).map(lambda x: os._exit(9) if x == 3 else x, 2, "process"))
    assert items == [0, 1, 2]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_no_torch_and_a_clean_exit_with_a_pass_running(method):
    code = f"""
import itertools, multiprocessing, sys, stoker
multiprocessing.set_start_method({method!r})
pipeline = stoker.Pipeline(itertools.count()).map(lambda x: x, 1, "process").map(abs, 2).map_batches(list, 2)
items = stoker.prefetch(pipeline.window(2))
assert next(items) == [0, 1] and items.state_dict() and "torch" not in sys.modules
"""
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=30, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
