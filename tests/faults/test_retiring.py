"""Workers that are retired and added while an executor runs."""

import multiprocessing
import os

import psutil
import pytest
import torch

from stoker.engine.encoding import decode_result
from stoker.engine.process import executor as process_executor
from stoker.engine.process.executor import ProcessExecutor
from stoker.engine.protocol import Reply, Request, Result, StartPass

pytestmark = pytest.mark.fork


class Job:
    """Its own runner. A task gives a large tensor of `value`, and the task "hang" never ends."""

    def __init__(self):
        self.value, self.is_hanging = 1, multiprocessing.Event()

    def open(self, env):
        return self

    def run(self, payload, deaths):
        if payload == "hang":
            self.is_hanging.set()
            multiprocessing.Event().wait()
        return Result((torch.full((20_000,), self.value), os.getpid()))

    def start_pass(self, config): ...

    def expect(self, payloads): ...

    def close(self): ...


class Watcher(dict):
    def __bool__(self):
        return True

    def watch(self, worker, pid):
        self[worker] = pid

    def unwatch(self, worker, pid):
        assert self.pop(worker) == pid


def ask(executor, worker, payload=None):
    executor.send(worker, StartPass(None))
    executor.send(worker, Request(0, [0], [payload], 0, 1e9, 1e9))


def result_of(executor, worker):
    ask(executor, worker)
    while not (events := executor.receive(60)):
        pass
    (reply,) = events
    assert isinstance(reply, Reply)
    return reply.results[0]


def receive_until_reaped(executor, pid):
    while psutil.pid_exists(pid):
        assert executor.receive(0.01) == []


@pytest.mark.parametrize("worker", [0, 5], ids=["first", "added"])
def test_a_retired_worker_goes_unreported_and_its_number_is_free_at_once(worker):
    job, watcher = Job(), Watcher()
    executor = ProcessExecutor(None, job, 1, watcher)
    try:
        executor.start_worker(0)
        executor.primed()
        job.value = 2
        before, pid = result_of(executor, worker), watcher[worker]
        ask(executor, worker)
        executor.retire(worker)
        assert worker not in watcher
        executor.start_worker(worker)
        receive_until_reaped(executor, pid)
        after = result_of(executor, worker)
        for result, source in ((before, pid), (after, watcher[worker])):
            decode_result(result)
            assert (result.value[0] == 1).all()
            assert result.value[1] == source
    finally:
        assert executor.close(None)


def test_a_retired_worker_that_is_stuck_is_killed(monkeypatch):
    monkeypatch.setattr(process_executor, "_GRACE_SECONDS", 0)
    job, watcher = Job(), Watcher()
    executor = ProcessExecutor(None, job, 1, watcher)
    try:
        ask(executor, 0, "hang")
        assert job.is_hanging.wait(60)
        pid = watcher[0]
        executor.retire(0)
        receive_until_reaped(executor, pid)
    finally:
        assert executor.close(None)
