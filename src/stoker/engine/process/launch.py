"""Starting worker processes."""

from __future__ import annotations

import errno
import gc
import logging
import multiprocessing
import os
import pickle
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker
from typing import Any

from stoker._compat.multiprocessing import without_missing_script
from stoker.engine.process import child, thread_pools
from stoker.engine.process.fork_server import ForkServer, ForkServerLost
from stoker.engine.process.inherited_files import own_offsets
from stoker.engine.process.processes import ChildProcess, MultiprocessingChild
from stoker.engine.process.sockets import WorkerEnds, passing_on
from stoker.engine.protocol import Job
from stoker.interrupts import group_signals_held
from stoker.job import before_workers
from stoker.transport import job_pickle

logger = logging.getLogger("stoker")
_LIMITS = {
    errno.EAGAIN: "processes or threads: see `ulimit -u`, and a container's limit on pids",
    errno.EMFILE: "file descriptors: raise `ulimit -n`",
    errno.ENOMEM: "memory or address space: see `ulimit -v`",
}


class Launcher:
    """Starts the workers of one job, each with the job as it first was. It holds the job weakly."""

    def __init__(self, context: Any, job: Job, num_workers: int) -> None:
        for prepare in before_workers:
            prepare()
        self._context, self._job, self._num_workers = context, weakref.ref(job), num_workers
        self.method: str = context.get_start_method()
        self.descriptors: list[int] = []  # what each worker is sent: the pickled job, unless it is forked
        self.fork_server: ForkServer | None = None
        self._contents: job_pickle.Contents | None = None
        self._threads = thread_pools.lowered_count()
        self._pools = thread_pools.pools_to_limit(self._threads) if self.method == "fork" else None
        self._needs_fork_server = self.method == "fork"
        if self.method != "fork":
            self._prepare_to_spawn(job)

    def start(self, ends: WorkerEnds, worker: int) -> ChildProcess:
        """After `ForkServerLost`, try again with new sockets: it may have given these to a process."""
        if self.fork_server is None:
            return self._start_here(ends, worker)
        try:
            return self.fork_server.start(ends, worker)
        except ForkServerLost:
            logger.warning(
                "The spare process that replaces workers (the fork server) is gone. Replacements are now "
                "forked from the trainer, and see any change made to the dataset since the workers started."
            )
            self.fork_server.close()
            self.fork_server = None
            raise

    def start_fork_server(self) -> None:
        """Call it with the first workers, before the user's code can have changed the job."""
        if self._needs_fork_server:
            with starting("the fork server"):
                self.fork_server, self._needs_fork_server = ForkServer(self._start_here), False

    def close(self) -> None:
        if self.fork_server:
            self.fork_server.close()
        self.fork_server = self._contents = None
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _start_here(self, ends: WorkerEnds, worker: int) -> ChildProcess:
        job = self._contents or self._job()
        arguments = (ends, job, self._pools, self._threads, worker, self._num_workers)
        name = f"StokerWorker-{worker}"
        process = self._context.Process(target=child.main, args=arguments, name=name, daemon=True)
        for_method = own_offsets() if self.method == "fork" else without_missing_script()
        with passing_on(*ends), _children_allowed(), for_method:
            process.start()
        return MultiprocessingChild(process, is_child=self.method != "forkserver")

    def _prepare_to_spawn(self, job: Job) -> None:
        # Started here, these two do not inherit the signals that are blocked around a worker's start.
        resource_tracker.ensure_running()
        if self.method == "forkserver":
            with without_missing_script():
                forkserver.ensure_running()
        try:
            descriptor, self._contents = job_pickle.write(job)
        except Exception as error:
            advice = f"Workers started by {self.method} need a dataset and functions that can be pickled. "
            advice += "Open files, locks and connections inside each worker, as stoker.LazyDataset does."
            is_refusal = type(error) in (TypeError, pickle.PicklingError)
            raise type(error)(f"{error}. {advice}") if is_refusal else error from None
        self.descriptors.append(descriptor)


@contextmanager
def _children_allowed() -> Iterator[None]:
    """multiprocessing denies a daemon children, lest they be orphaned. Workers die with their parent."""
    process = multiprocessing.current_process()
    if not process.daemon:
        yield
        return
    try:
        process.daemon = False
        yield
    finally:
        process.daemon = True


@contextmanager
def starting(what: str) -> Iterator[None]:
    """Start a process and record it, undisturbed by Ctrl-C. Names the limit if the system refuses.

    The child is safe from signals and the garbage collector until it has set itself up.
    """
    was_collecting = gc.isenabled()
    with group_signals_held():
        try:
            gc.disable()
            yield
        except OSError as error:
            if error.errno not in _LIMITS:
                raise
            reason = f"{os.strerror(error.errno)}. The host is out of {_LIMITS[error.errno]}"
            raise OSError(error.errno, f"Cannot start {what}: {reason}, or use fewer workers.") from error
        finally:
            if was_collecting:
                gc.enable()
