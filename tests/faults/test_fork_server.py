"""Under fork, replacements come from a fork server, which can itself be stopped or killed."""

import multiprocessing
import os
import signal
import socket

import psutil
import pytest

from stoker.engine.process import fork_server
from stoker.engine.process.launch import Launcher
from stoker.engine.process.processes import ChildProcess
from stoker.engine.process.sockets import WorkerEnds
from support import faults
from support.faults import Fault, Faulty

pytestmark = pytest.mark.fork


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
@pytest.mark.parametrize("after", [1, 6], ids=["unused", "used"])
def test_recovery_outlives_the_fork_server(tmp_path, number, after):
    deaths = [Fault(tmp_path, "exit", index=index) for index in (13, 37)]
    before, workers, found = set(psutil.Process().children()), set(), []
    options = {"prefetch_factor": 1, "batch_transform": lambda batch: {**batch, "pid": os.getpid()}}
    with faults.loader(Faulty(*deaths), **options) as loader, faults.logged_warnings() as warnings:
        for batch in loader:
            found.append(faults.plain(batch))
            workers.add(batch["pid"])
            if len(found) == after:
                (server,) = (
                    child for child in set(psutil.Process().children()) - before if child.pid not in workers
                )
                server.send_signal(number)
    assert found == faults.run(Faulty())
    assert sum("is being replaced" in text for text in warnings) == 2
    assert any("spare process" in text for text in warnings) == (number == signal.SIGKILL)


def test_a_replacement_that_the_server_forks_as_it_dies_does_no_work(tmp_path, monkeypatch):
    start = Launcher._start_here

    def start_and_die(*arguments):
        started = start(*arguments)
        if multiprocessing.current_process().name == "StokerSpare":
            os.kill(os.getpid(), signal.SIGKILL)
        return started

    monkeypatch.setattr(Launcher, "_start_here", start_and_die)
    with faults.loader(Faulty(Fault(tmp_path, "sigkill")), prefetch_factor=2, timeout=30) as loader:
        assert faults.outcomes(loader) == faults.run(Faulty())
        assert loader.stats().restarts == 1


def test_a_late_answer_is_not_taken_for_the_next(monkeypatch):
    """Each child exits with its worker's number. The first is not forked before we say so."""

    def start(ends, worker):
        if worker == 1:
            os.read(gate, 1)
        if (pid := os.fork()) == 0:
            os._exit(worker)
        return ChildProcess(pid)

    gate, opener = os.pipe()
    server = fork_server.ForkServer(start)
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            ends = WorkerEnds(connection, connection, connection)
            with monkeypatch.context() as patches, pytest.raises(fork_server.ForkServerLost):
                patches.setattr(fork_server, "_LOOK_SECONDS", 0.001)
                server.start(ends, 1)
            os.write(opener, b".")
            second = server.start(ends, 2)
        assert second.wait(30)
        assert second.exit_code == 2
    finally:
        server.close()
        os.close(gate)
        os.close(opener)


def test_a_process_that_something_else_has_reaped_is_not_signalled(monkeypatch):
    if (pid := os.fork()) == 0:
        os._exit(0)
    process, signalled = ChildProcess(pid), []
    os.waitpid(pid, 0)
    monkeypatch.setattr(os, "kill", lambda *arguments: signalled.append(arguments))
    process.send_signal()
    assert not signalled
    assert process.find() is None
