"""Ctrl-C, signal handlers, forks and the garbage collector."""

import gc
import itertools
import multiprocessing
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
from pipeline_parts import Cursor, Packer, Stream, resumed, stored

import stoker
from stoker import Pipeline

BUILDS = {
    "inline": lambda: Pipeline(Cursor(6)).filter(bool).batch(2).unbatch().apply(Packer()),
    "replayed": lambda: Pipeline(Stream(6)).window(2),
    "prefetch": lambda: stoker.prefetch(Cursor(6)),
    "threads": lambda: Pipeline(range(6)).map(abs, 2),
    "map_batches": lambda: Pipeline(range(6)).map_batches(list, 2),
}
each_build = pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)


def at_moment(moment, action, function, *args):
    """Call a function, with `action` at the nth place in Stoker where a handler could run."""
    moments, has_acted = itertools.count(), []

    def hook(frame, event, arg):
        is_ours = frame.f_globals["__name__"].startswith("stoker") and frame.f_code.co_name != "__del__"
        if event in ("call", "c_return") and is_ours and next(moments) == moment:
            has_acted.append(True)
            action()

    sys.setprofile(hook)
    try:
        return [function(*args)], has_acted
    except KeyboardInterrupt:
        return [], has_acted
    finally:
        sys.setprofile(None)


def ctrl_c():
    raise KeyboardInterrupt


@each_build
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_next_leaves_the_item_owed(build):
    expected = list(build())
    for moment in itertools.count():
        with build() as pipeline:
            iterator = iter(pipeline)
            first = next(iterator)
            second, has_acted = at_moment(moment, ctrl_c, next, iterator)
            assert [first, *second, *resumed(build, stored(pipeline))] == expected
            assert [first, *second, *iterator] == expected
        if not has_acted:
            break
    assert moment > 3


def test_a_one_shot_iterator_goes_on_after_a_handler_raised_in_the_wait():
    go, main = threading.Event(), threading.get_ident()

    def source():
        while sys._current_frames()[main].f_code.co_name != "wait" or not waiting.is_set():
            go.wait(0.001)
        go.wait(0.05)
        signal.pthread_kill(main, signal.SIGUSR1)
        go.wait()
        yield from range(3)

    def handler(*_):
        raise TimeoutError

    waiting, earlier = threading.Event(), signal.signal(signal.SIGUSR1, handler)
    try:
        with stoker.prefetch(source()) as items:
            with pytest.raises(TimeoutError):
                waiting.set()
                next(items)
            go.set()
            assert list(items) == [0, 1, 2]
    finally:
        signal.signal(signal.SIGUSR1, earlier)


@pytest.mark.parametrize("build", [BUILDS["inline"], lambda: Pipeline(Cursor(6)).map(abs, 1).prefetch()])
def test_a_handler_may_save_or_close_anywhere_in_iter(build):
    expected = list(build())
    for moment in itertools.count():
        pipeline, states = build(), []
        (iterator,), has_acted = at_moment(moment, lambda: states.append(stored(pipeline)), iter, pipeline)  # noqa: B023
        if not has_acted:
            break
        assert list(iterator) == list(resumed(build, states[0])) == expected
        pipeline = build()
        (iterator,), _ = at_moment(moment, lambda: pipeline.close(0), iter, pipeline)  # noqa: B023
        assert list(iterator) in ([], expected)
        assert pipeline.close()


@pytest.mark.parametrize(
    "add",
    [
        lambda p, fn: p.map(fn).prefetch(),
        lambda p, fn: p.map(fn, 2),
        lambda p, fn: p.map(fn, 1, "process", in_order=False),
        lambda p, fn: p.map_batches(fn, 2),
    ],
)
def test_an_owner_whose_method_is_a_stage_is_collected_in_mid_pass(add):
    class Owner:
        def __init__(self):
            self.items = iter(add(Pipeline(itertools.count()), self.same))

        def same(self, item):
            return item

    owner, freed = Owner(), threading.Event()
    next(owner.items)
    weakref.finalize(owner, freed.set)
    del owner
    assert any(gc.collect() is not None and freed.wait(0.05) for _ in range(50))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("workers", ["thread", "process"])
def test_a_forked_child_has_passes_of_its_own(workers):
    def child():
        assert list(iterator) == list(range(1, 2000))
        assert next(iter(pipeline)) == 0
        assert pipeline.close()

    with Pipeline(range(2000)).map(abs, 2, workers).prefetch() as pipeline:
        iterator = iter(pipeline)
        next(iterator)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(30)
        process.kill()
        assert process.exitcode == 0
        process.close()
        assert list(iterator) == list(range(1, 2000))


@pytest.mark.parametrize(
    "add", [Pipeline.prefetch, lambda p: p.map(abs, 1), lambda p: p.map_batches(list, 2)]
)
def test_a_falsy_exception_and_an_infinite_timeout(add):
    class Errors(Exception):
        def __len__(self):
            return 0

    def source():
        yield 1
        raise Errors

    pipeline, items = add(Pipeline(source())), []
    with pytest.raises(Errors):
        items.extend(pipeline)
    assert items == [1]
    assert iter(add(Pipeline(range(9)))).close(float("inf"))
    assert pipeline.close(float("inf"))


def test_the_inputs_of_a_map_are_bounded_in_bytes():
    alive, counts = weakref.WeakValueDictionary(), []

    def frames():
        for number in range(300):
            alive[number] = frame = np.empty(8 << 20, np.uint8)
            counts.append(len(alive))
            yield frame

    assert len(list(Pipeline(frames()).map(len, 2))) == 300
    assert max(counts) <= 14


@each_build
def test_a_handler_may_save_and_close_anywhere_in_next(build):
    expected = list(build())

    def save_and_close():
        states.append(stored(pipeline))
        pipeline.close(0)

    for moment in itertools.count():
        pipeline, states = build(), []
        iterator = iter(pipeline)
        first = next(iterator)
        second, has_acted = at_moment(moment, save_and_close, next, iterator, None)
        assert pipeline.close()
        if not has_acted:
            break
        assert [first, *resumed(build, states[0])] == expected
        received = [first] if second == [None] else [first, *second]
        assert [*received, *resumed(build, stored(pipeline))] == expected
