"""Starting and stopping worker processes on a host that is short of something, and under Ctrl-C."""

import contextlib
import errno
import gc
import multiprocessing
import os
import resource
import signal
import socket
import threading
import weakref

import psutil
import pytest

import stoker
from stoker.engine.process.executor import ProcessExecutor
from stoker.transport.channel import Channel
from support import faults
from support.faults import Faulty


def failing(function, code, at):
    """The function, but that the system refuses its call of that number."""
    calls = iter(range(1000))

    def call(*arguments):
        if next(calls) == at:
            raise OSError(code, os.strerror(code))
        return function(*arguments)

    return call


@pytest.mark.fork
def test_a_worker_needs_no_thread(monkeypatch):
    def start_only_in_the_trainer(thread):
        if os.getpid() != trainer:
            raise RuntimeError("can't start new thread")
        start(thread)

    trainer, start = os.getpid(), threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", start_only_in_the_trainer)
    with stoker.DataLoader(range(300), None, num_workers=1) as loader:
        assert list(loader) == list(range(300))
        assert loader.stats().restarts == 0


@pytest.mark.foreign_resources  # multiprocessing leaves its pipes open when a fork fails
@pytest.mark.parametrize("at", [0, 1, 2], ids=["first worker", "second worker", "fork server"])
@pytest.mark.fork
def test_a_host_that_is_out_of_processes(monkeypatch, at):
    monkeypatch.setattr(os, "fork", failing(os.fork, errno.EAGAIN, at))
    with stoker.DataLoader(range(9), num_workers=2) as loader, pytest.raises(OSError, match="ulimit -u"):
        list(loader)


@pytest.mark.parametrize("at", range(1, 6))
@pytest.mark.fork
def test_a_trainer_that_is_out_of_descriptors(monkeypatch, at):
    monkeypatch.setattr(socket, "socketpair", failing(socket.socketpair, errno.EMFILE, at))
    with stoker.DataLoader(range(9), num_workers=1) as loader, pytest.raises(OSError, match="ulimit -n"):
        list(loader)


@pytest.mark.fork
def test_a_worker_that_the_system_does_not_let_reply_ends_the_pass_with_the_cause(monkeypatch):
    def send_only_in_the_trainer(*arguments, **options):
        if os.getpid() != trainer:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return send(*arguments, **options)

    trainer, send = os.getpid(), Channel.send
    monkeypatch.setattr(Channel, "send", send_only_in_the_trainer)
    with stoker.DataLoader(range(9), num_workers=1) as loader:
        with pytest.raises(stoker.WorkerDied, match="Too many open files"):
            list(loader)
        assert loader.stats().restarts == 0


def test_a_worker_whose_dataset_takes_every_descriptor_is_still_measured_and_goes_on():
    def take_all(worker):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))

    def slow_then_fast(item):
        threading.Event().wait(0.06 if item == 0 else 0)  # past the age at which memory is read again
        return item

    options = {"worker_init_fn": take_all, "collate_fn": slow_then_fast, "prefetch_factor": 1}
    with stoker.DataLoader(range(3), None, num_workers=1, **options) as loader:
        assert list(loader) == [0, 1, 2]
        assert loader.stats().restarts == 0


@pytest.mark.parametrize("at", [0, 1, 2], ids=["first worker", "second worker", "fork server"])
@pytest.mark.fork
def test_ctrl_c_during_a_fork_leaves_no_process(monkeypatch, at):
    def fork_then_ctrl_c():
        pid = fork()
        if pid and next(forks) == at:
            # As when another thread takes the signal, which this one has blocked.
            signal.getsignal(signal.SIGINT)(signal.SIGINT, None)
        return pid

    fork, forks, before = os.fork, iter(range(9)), set(psutil.Process().children())
    monkeypatch.setattr(os, "fork", fork_then_ctrl_c)
    with stoker.DataLoader(range(9), num_workers=2) as loader, pytest.raises(KeyboardInterrupt):
        list(loader)
    assert set(psutil.Process().children()) <= before
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert gc.isenabled()


class Job:
    pass


def test_an_executor_does_not_keep_its_job_and_closes_twice():
    job = Job()
    executor, reference = ProcessExecutor(None, job, 1, None), weakref.ref(job)
    executor.start_worker(0)
    executor.primed()
    del job
    assert reference() is None
    assert executor.close(None)
    assert executor.close(0)
    reference = weakref.ref(executor)
    del executor
    assert reference() is None


def test_workers_stop_when_an_owner_in_a_cycle_is_collected():
    class Experiment:
        def __init__(self):
            options = {"num_workers": 1, "persistent_workers": True, "collate_fn": self.collate}
            self.loader = stoker.DataLoader(range(8), 4, **options)

        def collate(self, samples):
            return samples

    before = set(psutil.Process().children())
    list(Experiment().loader)
    gc.collect()
    assert set(psutil.Process().children()) <= before


def test_closing_in_a_forked_child_leaves_the_workers_alone():
    with faults.loader(Faulty(), prefetch_factor=1) as loader:
        batches = iter(loader)
        first = faults.plain(next(batches))

        def close_all():
            for executor in list(ProcessExecutor._running):
                executor.close(0)

        with contextlib.closing(multiprocessing.get_context("fork").Process(target=close_all)) as child:
            child.start()
            child.join()
            assert child.exitcode == 0
        assert [first, *map(faults.plain, batches)] == faults.run(Faulty())
        assert loader.stats().restarts == 0
