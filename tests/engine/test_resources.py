"""The owner of threads and finalizers, and the thread that reads ahead."""

import gc
import os
import threading

import pytest

from stoker.engine.read_ahead import ReadAhead
from stoker.resources import Deadline, Finalizer, Resources, ThreadPool


class Part:
    def __init__(self, log, name, refusals=0):
        self.log, self.name, self.refusals = log, name, refusals

    def close(self, timeout):
        self.log.append(self.name)
        self.refusals -= 1
        return self.refusals < 0


def test_parts_close_newest_first_and_one_that_lingers_is_waited_for_by_the_parent():
    log, parent = [], Resources()
    child = Resources(parent)
    child.add(Part(log, "old"))
    child.add(Part(log, "slow", refusals=2))
    assert [child.close(0), parent.close(0), parent.close(0), parent.close(0)] == [False, False, True, True]
    assert log == ["slow", "old", "slow", "slow"]


def test_a_finalizer_runs_once_although_it_refers_to_its_owner():
    class Owner:
        def __init__(self):
            self.finalizer = Finalizer(lambda: calls.append(type(self)))

    calls = []
    Owner()
    gc.collect()
    assert calls == [Owner]


def test_a_forked_child_runs_no_finalizer():
    finalizers = [Finalizer(lambda: os.getpid() == parent or os._exit(1))]
    parent = os.getpid()
    if (pid := os.fork()) == 0:
        finalizers.clear()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("timeout", [None, float("inf"), 1e300])
def test_a_deadline_may_be_unlimited(timeout):
    assert Deadline(timeout).left() is None


def test_a_stuck_thread_is_reported_and_can_be_waited_for_again():
    pool, release = ThreadPool("test", 2), threading.Event()
    pool.run(release.wait)
    pool.run(int)
    assert not pool.close(0)
    release.set()
    assert pool.close(None)


def test_an_error_comes_after_the_items_before_it_even_if_it_is_falsy():
    class Falsy(Exception):
        def __len__(self):
            return 0

    def items():
        yield from range(5)
        raise Falsy

    reader = ReadAhead(items().__next__, 2)
    assert [reader.get() for _ in range(5)] == list(range(5))
    with pytest.raises(Falsy):
        reader.get()
    assert reader.close(None)
