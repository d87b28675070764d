"""What a trainer and its actors say to each other, beyond `engine.protocol`."""

from __future__ import annotations

import socket
from pickle import PickleBuffer
from typing import Any, NamedTuple

from stoker.engine.protocol import Reply
from stoker.engine.remote.pool import Pool
from stoker.transport.names import Peer
from stoker.transport.parcel import pickle_job, unpickle_job


class Hello(NamedTuple):
    node: str
    host: str
    pid: int
    folder: str
    clock: float  # the worker's time.monotonic()


class Answer(NamedTuple):
    """An order's results from its first on, so one that comes later repeats an earlier one."""

    first_ticket: int
    reply: Reply  # only the trainer knows its `worker`
    clock: float


class Parcel(NamedTuple):
    """An object that Ray does not look into, so that a failure to unpickle it is ours to explain."""

    body: bytes
    buffers: list[Any]

    @classmethod
    def of(cls, value: object) -> Parcel:
        try:
            body, buffers, _ = pickle_job(value, Peer.REMOTE)
        except Exception as error:
            raise TypeError(
                f"What Ray workers run must be pickled, which failed: {error}. "
                "Open files, locks and connections inside each worker, as cluster.dataset() does."
            ) from error
        return cls(body, [PickleBuffer(buffer) for buffer in buffers])

    def open(self) -> Any:
        try:
            # Copies, since the object store is read-only and a dataset may write to its arrays.
            return unpickle_job(self.body, list(map(Pool().copy, self.buffers)), [])
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"{error} on the Ray node {socket.gethostname()}. Install it on every node, or send it with "
                'actor_options={"runtime_env": ...} or ray.init(runtime_env={"py_modules": [...]}).',
                name=error.name,
            ) from error
