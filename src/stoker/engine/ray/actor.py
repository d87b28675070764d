"""A worker as a Ray actor, and what it is sent and returns beyond `engine.protocol`."""

from __future__ import annotations

import os
import pickle
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from stoker.diagnostics.monitor import Monitor
from stoker.diagnostics.outside import OutsideWatcher
from stoker.engine.encoding import EncodingLoop
from stoker.engine.failure import Failure
from stoker.engine.process import thread_pools, tuning
from stoker.engine.process.child import sent_fields
from stoker.engine.process.inspection import STATUS_BYTES, Reporter
from stoker.engine.protocol import Job, Request, Result, StartPass, WorkerEnv
from stoker.engine.ray import built
from stoker.engine.ray.agent import REFRESH_PIPE, STATUS_FILE
from stoker.engine.ray.pool import Pool
from stoker.engine.status import Phase
from stoker.engine.worker import ReplyBatcher
from stoker.job import adopt as adopt_job_name
from stoker.resources import Finalizer
from stoker.transport.arena import Arena
from stoker.transport.job_pickle import pickle_job, unpickle_job
from stoker.transport.names import Peer

_AGENT_LOOKS, _AGENT_PAUSE = 1500, 0.01
_HOLD_SECONDS = 0.25


class Location(NamedTuple):
    """Where an actor runs."""

    node: str
    host: str
    pid: int
    folder: str  # of its files for the node's agent


class ActorReply(NamedTuple):
    """Results of one request. The call returns them all; a partial reply brings some ahead, by the agent."""

    generation: int
    first_seq: int  # of the request
    skipped: int  # the request's results before these
    rows: list[Any]  # the `Result.SENT` of each
    handed_back: bool
    clock: float  # the worker's time.monotonic(), to put the results' times on the trainer's


class SerializedJob(NamedTuple):
    """A pickle that Ray does not look into, so that a failure to unpickle it is ours to explain."""

    body: bytes
    buffers: list[Any]

    @classmethod
    def of(cls, value: object) -> SerializedJob:
        try:
            body, buffers, _ = pickle_job(value, Peer.REMOTE)
        except Exception as error:
            raise TypeError(
                f"What Ray workers run must be pickled, which failed: {error}. "
                "Open files, locks and connections inside each worker, as cluster.dataset() does."
            ) from error
        return cls(body, [pickle.PickleBuffer(buffer) for buffer in buffers])

    def load(self) -> Any:
        try:
            # Copies, since the object store is read-only and a dataset may write to its arrays.
            return unpickle_job(self.body, list(map(Pool().copy, self.buffers)), [])
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"{error} on the Ray node {socket.gethostname()}. Install it on every node, or send it with "
                'actor_options={"runtime_env": ...} or ray.init(runtime_env={"py_modules": [...]}).',
                name=error.name,
            ) from error


class StokerWorker:
    """The actor. It runs one job after another. Ray makes its calls in order, on the main thread."""

    def __init__(self, trainers_path: list[str], job_name: str) -> None:
        adopt_job_name(job_name, is_in_ray=True)
        # Where the file system is shared, the trainer's modules are found without further ado.
        sys.path += [entry for entry in trainers_path if entry not in sys.path and os.path.isdir(entry)]
        self._folder = folder = Path(tempfile.mkdtemp(prefix="stoker-"))  # the agent removes it once it comes
        self._finalizer = Finalizer(partial(shutil.rmtree, folder, ignore_errors=True))
        (folder / STATUS_FILE).write_bytes(bytes(STATUS_BYTES))
        os.mkfifo(folder / REFRESH_PIPE)
        self._reporter = Reporter(
            *(os.open(folder / name, os.O_RDWR) for name in (STATUS_FILE, REFRESH_PIPE))
        )
        tuning.tune_process()
        self._pool, self._arena = Pool(), Arena()
        self._replies = ReplyBatcher(self._post_partial_reply, _HOLD_SECONDS)
        self._request: Request
        self._posted: list[Result] = []  # of that request
        self._agent: Any = None
        self._agent_looks = iter(range(_AGENT_LOOKS))
        self._loop: EncodingLoop | None = None
        self._monitored: tuple[int, OutsideWatcher] | None = None

    def locate(self) -> Location:
        import ray

        node = ray.get_runtime_context().get_node_id()
        return Location(node, socket.gethostname(), os.getpid(), str(self._folder))

    def set_agent(self, agent: Any) -> None:
        self._agent = agent

    def ask(self, question: SerializedJob) -> Any:
        """The result of calling it, or a Failure."""
        try:
            return self._load(question)()
        except Exception as error:
            return Failure.of(error, f"a Ray worker on {socket.gethostname()}")

    def open(
        self, job: SerializedJob, worker_id: int, num_workers: int, monitor: tuple[Monitor, int, int] | None
    ) -> None:
        status = self._reporter.status
        status.start(-1, Phase.STARTING)
        env = WorkerEnv(worker_id, num_workers, True, status, self._arena)
        load_job: Callable[[], Job] = partial(self._load, job)
        self._loop = EncodingLoop(load_job, env, self._arena.place, Peer.REMOTE)
        if monitor and not (self._monitored and self._monitored[0] == worker_id):
            self._stop_monitor()
            self._monitored = (worker_id, OutsideWatcher(monitor[0], monitor[1], worker_id, monitor[2]))

    def start_pass(self, message: StartPass) -> None:
        assert self._loop is not None
        self._loop.start_pass(StartPass(self._pool.own(message.config)))
        built.job_has_started()

    def serve(self, request: Request) -> ActorReply:
        assert self._loop is not None
        self._reporter.note_memory(at_once=request.deaths > 0)
        if type(request.payloads) is not bytes:
            request = request._replace(payloads=[self._pool.own(payload) for payload in request.payloads])
        self._request = request
        self._replies.open(request)
        handed_back = self._loop.serve(request, self._replies.hold)
        self._loop.rest()
        rest = self._replies.take()
        results, self._posted = self._posted + rest, []  # a partial reply may be late or lost
        # Ray copies the reply and drops it, which frees its blocks. No other process maps the segments.
        for descriptor in self._arena.end_message(sum(result.nbytes for result in results)):
            os.close(descriptor)
        return self._reply(0, results, handed_back)

    def release(self, for_good: bool) -> None:
        """Drop the job. Datasets from `cluster.dataset` stay."""
        loop, self._loop = self._loop, None
        if loop:
            loop.close()
        if for_good:
            self._stop_monitor()
            sys.stdout.flush()

    def _reply(self, skipped: int, results: list[Result], handed_back: bool) -> ActorReply:
        request, rows = self._request, list(map(sent_fields, results))
        return ActorReply(request.generation, request.seqs[0], skipped, rows, handed_back, time.monotonic())

    def _post_partial_reply(self, results: list[Result], handed_back: bool) -> None:
        if self._agent is not None:
            # As bytes, or the agent would import torch to pass it on.
            reply = pickle.dumps(self._reply(len(self._posted), results, handed_back), 5)
            self._agent.post.remote(str(self._folder), reply)
        self._posted += results

    def _load(self, job: SerializedJob) -> Any:
        self._reporter.note_memory()
        thread_pools.limit_threads(thread_pools.pools_to_limit())
        loaded = job.load()
        thread_pools.limit_threads(thread_pools.pools_to_limit())  # those that it has brought in
        # The agent has been starting meanwhile. It could not explain a death before it has our files.
        while self._folder.exists() and next(self._agent_looks, None) is not None:
            time.sleep(_AGENT_PAUSE)
        return loaded

    def _stop_monitor(self) -> None:
        monitored, self._monitored = self._monitored, None
        if monitored:
            monitored[1].close()
