"""The main function of a worker process."""

from __future__ import annotations

import errno
import os
import socket
from collections import deque
from operator import attrgetter
from typing import Any

from stoker._compat import av, lmdb
from stoker.call_context import this_thread
from stoker.engine.encoding import EncodingLoop
from stoker.engine.process import thread_pools, tuning
from stoker.engine.process.inspection import Reporter
from stoker.engine.process.sockets import WorkerEnds, keep_private, watch_parent
from stoker.engine.protocol import Job, Request, Result, StartPass, WorkerEnv
from stoker.engine.worker import ReplyBatcher
from stoker.interrupts import outlive_group_signals
from stoker.transport import job_pickle
from stoker.transport.channel import Channel
from stoker.transport.segment_store import WORKER_FILES

GAVE_UP = "cannot go on: "  # begins the last text of a worker that the system has refused something
sent_fields = attrgetter(*Result.SENT)
_HOLD_SECONDS = 0.02


def main(
    ends: WorkerEnds,
    job: Job | job_pickle.Contents,
    pools: list[Any] | None,
    threads: int | None,
    worker_id: int,
    num_workers: int,
) -> None:
    """A forked worker inherits the job and the trainer's scan for thread `pools`. Others have neither.

    `threads` is the trainer's `lowered_count`.
    """
    tuning.freeze_inherited_objects()
    outlive_group_signals()
    this_thread.context, this_thread.background = None, False
    connection, parent_watch, refresh = map(keep_private, ends)
    connection.setblocking(True)
    # The status file, the pickled job unless it is inherited, and the segments of a former worker.
    _, descriptors, flags, _ = socket.recv_fds(connection, 1, 2 + WORKER_FILES)
    if flags & socket.MSG_CTRUNC:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    if not descriptors:
        return
    watch_parent(parent_watch)
    reporter = Reporter(descriptors[0], refresh.detach())
    tuning.tune_process()
    lmdb.allow_reopening()
    av.forget_scaler()

    def load_job() -> Job:
        loaded: Job = job_pickle.read(descriptors[1], job) if isinstance(job, job_pickle.Contents) else job
        thread_pools.limit_threads(thread_pools.pools_to_limit(threads) if pools is None else pools, threads)
        return loaded

    channel = Channel(connection)
    if segments := descriptors[2 if isinstance(job, job_pickle.Contents) else 1 :]:
        channel.arena.adopt(segments)
    env = WorkerEnv(worker_id, num_workers, True, reporter.status, channel.arena)
    loop = EncodingLoop(load_job, env, channel.arena.place)
    try:
        _serve(channel, loop, reporter)
    except (OSError, MemoryError) as error:  # Stoker's own, since a user's becomes a task's result
        loop.rest()
        reporter.write(f"{GAVE_UP}{error!r}.")
    finally:
        parent_watch.detach()  # it stays open until the process ends
        connection.close()


def _serve(channel: Channel, loop: EncodingLoop, reporter: Reporter) -> None:
    request: Request

    def send(results: list[Result], handed_back: bool) -> None:
        channel.send((request.generation, list(map(sent_fields, results)), handed_back), block=True)

    replies = ReplyBatcher(send, _HOLD_SECONDS)
    messages: deque[StartPass | Request] = deque()
    while True:
        # Reading even while there is work picks up the blocks that the trainer has returned.
        for received in channel.receive(block=not messages):
            messages.append(Request(*received) if type(received) is tuple else received)
        if channel.ended:
            loop.close()
            return
        message = messages.popleft() if messages else None
        if isinstance(message, StartPass):
            loop.start_pass(message)
        elif message is not None:
            reporter.note_memory(at_once=message.deaths > 0)
            replies.open(request := message)
            replies.flush(handed_back=loop.serve(request, replies.hold, messages[0] if messages else None))
            loop.rest()
