"""Bringing each rank's part of a checkpoint to the first rank, which writes the file.

The parts go through the process group's store, and not through a collective call. After an error or a signal
only some ranks save, while the others wait in a collective call of their own. The file must still be written.
"""

from __future__ import annotations

import itertools
import pickle
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from stoker._compat.torch import default_store
from stoker.checks import group_rank, warn_user
from stoker.resources import join, start_thread

_PATIENCE, _URGENT_PATIENCE = 60.0, 5.0  # seconds for which the first rank waits for the others
_ANSWER_EVERY = 0.5  # seconds
_CHUNK = 4 << 20  # a TCPStore refuses a value of over 8 MB

_runs = itertools.count()


class Exchange:
    """The parts of some checkpoints. A point is a string that names one, and is the same on all ranks.

    Args:
        rank, world: The framework's. One that runs on a single rank beside a process group has no exchange.
        name: The same on all ranks. By default, the count of the exchanges that have been made without one.
    """

    def __init__(self, rank: int, world: int, name: str | None = None) -> None:
        self.rank, self.world = (rank, world) if (rank, world) == group_rank() else (0, 1)
        self._prefix = f"stoker/checkpoint/{name or (self.world > 1 and next(_runs))}"
        self._answering: threading.Thread | None = None
        self._stopped = threading.Event()

    def gather(self, point: str, part: Any, *, is_urgent: bool) -> list[Any]:
        """The parts by rank, with None for each that did not come. The other ranks get only their own."""
        parts = {self.rank: part}
        with suppress(dist.DistError):  # the store went with a rank that failed
            if self.rank:
                self._offer(point, part)
            elif self.world > 1:
                self._collect(point, parts, _URGENT_PATIENCE if is_urgent else _PATIENCE)
        if not self.rank and (absent := set(range(self.world)) - set(parts)):
            warn_user(
                f"Rank {min(absent)} did not give its state in time, so a resume from this checkpoint will "
                "have other random numbers there, and is refused if that rank reads a stream."
            )
        return [parts.get(rank) for rank in range(self.world)]

    def start_answering(self, part_at: Callable[[str], Any]) -> None:
        """On a thread, give the first rank `part_at(point)` whenever it saves alone and that is not None."""
        if self.rank:
            self._answering = start_thread("checkpoint", self._answer, part_at)

    def stop_answering(self) -> None:
        self._stopped.set()
        if self._answering:
            join(self._answering, _URGENT_PATIENCE)

    def _answer(self, part_at: Callable[[str], Any]) -> None:
        store, wanted, answered = default_store(), f"{self._prefix}/wanted", b""
        with suppress(dist.DistError):
            while not self._stopped.wait(_ANSWER_EVERY):
                # Not a blocking wait, which would hold the client's lock against torch's own use of it.
                request = store.get(wanted) if store.check([wanted]) else b""
                point = request.decode().partition(" ")[2]
                if point and request != answered and (part := part_at(point)) is not None:
                    self._offer(point, part)
                    answered = request

    def _offer(self, point: str, part: Any) -> None:
        """Each offer has its own keys for the data, so the first rank never reads half of another."""
        store, data = default_store(), pickle.dumps(part)
        name = f"{self._prefix}/data/{self.rank}/{time.monotonic_ns()}"
        chunks = {f"{name}/{start}": data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK)}
        for key, chunk in chunks.items():
            store.set(key, chunk)
        store.set(f"{self._prefix}/{point}/{self.rank}", " ".join(chunks))

    def _collect(self, point: str, parts: dict[int, Any], patience: float) -> None:
        store, started = default_store(), time.monotonic()
        store.set(f"{self._prefix}/wanted", f"{time.monotonic_ns()} {point}")
        while True:
            for rank in set(range(self.world)) - set(parts):
                if store.check([index := f"{self._prefix}/{point}/{rank}"]):
                    keys = store.get(index).decode().split()
                    parts[rank] = pickle.loads(b"".join(map(store.get, keys)))
                    for key in (index, *keys):
                        store.delete_key(key)
            waited = time.monotonic() - started
            if len(parts) == self.world or waited > patience:
                break
            time.sleep(min(0.1, 0.001 + waited / 10))
        store.set(f"{self._prefix}/wanted", "none")
