"""The other side of `cli.host`."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
import warnings
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import psutil
import torch

from stoker import global_rng
from stoker._compat.multiprocessing import socket_folder
from stoker.cli.host import Answer, BadTarget, ending
from stoker.cli.subject import Subject, described
from stoker.resources import start_thread

_POLL_SECONDS = 0.02


def main() -> None:
    channel, command_pipe = map(int, sys.argv[1:])
    for descriptor in (channel, command_pipe):
        os.set_inheritable(descriptor, False)
    command = Connection(channel)
    scratch = socket_folder()  # jobs inherit it, and are killed before they can tidy up
    watch = start_thread("command-watch", _end_with_command, command_pipe, scratch)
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
        _prefer_fork()
        command.send(Answer())
        threads = threads if torch.get_num_threads() == 1 else torch.get_num_threads()
        with contextlib.suppress(EOFError, OSError):
            while True:
                command.send(_run(subject, threads, *command.recv()))
    watch.join()


def _prefer_fork() -> None:
    """Unless the user's file has chosen. Otherwise each job would spend its time on importing torch."""
    default = multiprocessing.get_all_start_methods()[0]
    if default == "forkserver" and multiprocessing.get_start_method(allow_none=True) is None:
        multiprocessing.set_start_method("fork")


def _end_with_command(command_pipe: int, scratch: str) -> None:
    os.read(command_pipe, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _run(subject: Subject, threads: int, job: str, seconds: float, arguments: tuple[Any, ...]) -> Answer:
    deadline = time.monotonic() + seconds
    module, _, name = job.rpartition(".")
    function = getattr(import_module(f"stoker.cli.{module}"), name)
    results, sender = Pipe(duplex=False)
    with warnings.catch_warnings(), global_rng.preserved():  # a fork reseeds `random`
        warnings.simplefilter("ignore", DeprecationWarning)  # about our thread, which holds no lock
        pid = os.fork()
    if not pid:
        torch.set_num_threads(threads)
        _work(function, subject, sender, arguments)
    sender.close()
    process, value, error = psutil.Process(pid), None, None
    with results, contextlib.suppress(EOFError, OSError):  # it died
        while error is None:
            # The pipe would not show the job's death while its workers live.
            has_died = process.status() == psutil.STATUS_ZOMBIE
            if time.monotonic() > deadline:
                error = ""
            elif results.poll(_POLL_SECONDS):
                message = results.recv()
                value, error = (value, message.error) if isinstance(message, Answer) else (message, None)
            elif has_died:
                break
    _kill_tree(process)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return Answer(value, f"its process {ending(status)}" if error is None else error)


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


def _kill_tree(root: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        root.suspend()  # or it would replace the workers
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.Error):
                process.kill()
