"""The other side of `cli.host`."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import shutil
import signal
import sys
import threading
import time
import warnings
from importlib import import_module
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

import psutil
import torch

from stoker.cli.host import Answer, BadTarget, ending
from stoker.cli.subject import Subject, described
from stoker.order import generators


def main() -> None:
    channel, lifeline = map(int, sys.argv[2:])
    for descriptor in (channel, lifeline):
        os.set_inheritable(descriptor, False)
    command = Connection(channel)
    scratch = multiprocessing.util.get_temp_dir()  # jobs inherit it, and are killed before they can tidy up
    watch = threading.Thread(target=_end_with_command, args=(lifeline, scratch), daemon=True)
    watch.start()
    import_module("stoker.engine.process.executor")  # here, and not in the first batch of every job
    command.send(Answer())
    target, builds = command.recv()
    # OpenMP's threads do not survive a fork, and a child that waits for them hangs.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        subject = Subject(target)
        if builds:
            subject.build()
    except BadTarget as error:
        command.send(Answer(error=str(error)))
    else:
        command.send(Answer())
        threads = threads if torch.get_num_threads() == 1 else torch.get_num_threads()
        with contextlib.suppress(EOFError, OSError):
            while True:
                command.send(_run(subject, threads, *command.recv()))
    watch.join()


def _end_with_command(lifeline: int, scratch: str) -> None:
    os.read(lifeline, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _run(subject: Subject, threads: int, job: str, seconds: float, arguments: tuple[Any, ...]) -> Answer:
    deadline = time.monotonic() + seconds
    module, _, name = job.rpartition(".")
    function = getattr(import_module(f"stoker.cli.{module}"), name)
    results, sender = Pipe(duplex=False)
    states = generators.capture()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about our thread, which holds no lock
        pid = os.fork()
    if not pid:
        generators.restore(states)  # a fork reseeds `random`
        torch.set_num_threads(threads)
        _work(function, subject, sender, arguments)
    sender.close()
    ended = _ended(pid)
    value, answer = None, None
    with results, ended:
        while answer is None:
            left = deadline - time.monotonic()
            ready = wait([results, ended], left) if left > 0 else []
            if not ready:
                answer = Answer(value, timed_out=True)
            elif (message := _next(results)) is None:
                break
            elif isinstance(message, Answer):
                answer = Answer(value, message.error)
            else:
                value = message
        _kill_tree(pid)
        status = ended.recv()
    return answer or Answer(value, f"its process {ending(status)}")


def _ended(pid: int) -> Connection:
    """Gives the exit status. The job's own pipe would not show its death while its workers live."""
    receiver, sender = Pipe(duplex=False)

    def reap() -> None:
        with sender:
            sender.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    threading.Thread(target=reap, daemon=True).start()
    return receiver


def _next(results: Connection) -> Any:
    try:
        return results.recv() if results.poll() else None
    except (EOFError, OSError):
        return None


def _work(function: Any, subject: Subject, sender: Connection, arguments: tuple[Any, ...]) -> NoReturn:
    try:
        try:
            function(subject, sender.send, *arguments)
            sender.send(Answer())
        except BaseException as error:
            sender.send(Answer(error=str(error) if isinstance(error, BadTarget) else described(error)))
        threading.Event().wait()  # to be killed along with the workers, which would be orphaned otherwise
    finally:
        os._exit(1)


def _kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        root.suspend()  # or it would replace the workers
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.Error):
                process.kill()
