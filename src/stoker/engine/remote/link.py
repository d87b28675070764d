"""This process's connection to Ray, shared by all that use it, and the one thread that serves it.

Ray runs callbacks on a thread of its own, where a call back into Ray can deadlock, and the garbage
collector can run a finalizer there too. So both only post their work to our thread. That thread also
starts a local Ray, whose processes the kernel kills as soon as the thread that started them ends.
"""

from __future__ import annotations

import atexit
import logging
import os
import queue
import signal
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from stoker.engine.background import join, start_thread
from stoker.engine.remote import startup
from stoker.errors import StokerError

logger = logging.getLogger("stoker")

_JOIN_SECONDS = 60.0
_EXIT_SECONDS = 30.0
_lock = threading.Lock()
_current: Link | None = None


def acquire(address: str | None) -> Link:
    """The Ray that is joined already, or the one at the address, or a new local one. Call `release` once."""
    global _current
    ray = startup.import_ray()
    while True:
        with _lock:
            link = _current
            if link is None or link.pid != os.getpid() or not link.thread.is_alive() or link.is_lost:
                link = _current = Link(ray, address or os.environ.get("RAY_ADDRESS") or "local")
            if not link.is_ending:
                link.users += 1
                break
        link.thread.join()
    try:
        link.wait_until_joined()
        link.check_address(address)
    except BaseException:
        link.release()
        raise
    return link


class Link:
    def __init__(self, ray: Any, address: str) -> None:
        self.ray, self.pid = ray, os.getpid()
        self.users, self.is_ending = 0, False
        self.handles: weakref.WeakSet[Any] = weakref.WeakSet()  # the live actors
        self.witnesses: dict[str, Any] = {}  # by node
        self.suspects: set[str] = set()  # nodes that seem lost, which Ray takes a while to confirm
        self._address = None if ray.is_initialized() else address  # None: the program's own Ray
        self._identity: tuple[str, str] | None = None
        self._remote_classes: dict[type, Any] = {}
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = (
            queue.SimpleQueue()
        )
        self._on_sigterm = signal.getsignal(signal.SIGTERM) if self._address else None
        self._joined = self.post(self._connect)
        self.thread = start_thread("ray", self._serve)
        atexit.register(self._stop_at_exit)  # after Ray's own, so it runs before it

    @property
    def is_own_cluster(self) -> bool:
        return self._address == "local"

    @property
    def is_lost(self) -> bool:
        """The program has shut this Ray down. Most calls would now silently start another."""
        return self._identity is not None and not self.is_ending and self._identify() != self._identity

    def check(self) -> None:
        if self.is_ending or self.is_lost:
            raise StokerError("Ray was shut down while workers were in use. Close loaders before Ray.")

    def remote(self, kind: type) -> Any:
        if kind not in self._remote_classes:
            self._remote_classes[kind] = self.ray.remote(kind)
        return self._remote_classes[kind]

    def post(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Run it on our thread. Any thread and any finalizer may call this."""
        future: Future[Any] = Future()
        self._calls.put((future, function, args))
        return future

    def when_done(self, reference: Any, function: Callable[[Future[Any]], None]) -> None:
        """Call `function` on our thread once the object has reached this node, or has failed to."""
        reference.future().add_done_callback(lambda done: self.post(function, done))

    def kill(self, actor: Any) -> None:
        if not self.is_lost:
            self.ray.kill(actor)

    def release(self) -> Future[Any]:
        """The last user's release leaves a Ray that Stoker joined, and stops one that it started."""
        return self.post(self._release)

    def wait_until_joined(self) -> None:
        if not wait([self._joined], None if self.is_own_cluster else _JOIN_SECONDS).done:
            raise ConnectionError(f"No Ray cluster at {self._address} answered in {_JOIN_SECONDS:g} seconds.")
        self._joined.result()
        handler, self._on_sigterm = self._on_sigterm, None
        if handler is not None:
            with suppress(ValueError):  # not the main thread
                signal.signal(signal.SIGTERM, handler)  # Ray has put its crash reporter there

    def check_address(self, address: str | None) -> None:
        if address in (None, "auto", "local", self._address):
            return
        assert address is not None
        joined = self.ray.get_runtime_context().gcs_address
        if startup.split_address(joined)[1] != startup.split_address(address)[1]:
            logger.warning("This program has joined Ray at %s already, so %s is not used.", joined, address)

    def _identify(self) -> tuple[str, str] | None:
        if not self.ray.is_initialized():
            return None
        context = self.ray.get_runtime_context()
        return context.get_node_id(), context.get_job_id()

    def _connect(self) -> None:
        try:
            if self._address == "local":
                startup.start_local(self.ray)
            elif self._address:
                startup.join(self.ray, self._address)
        except BaseException:
            self.is_ending = True
            self.ray.shutdown()
            raise
        self._identity = self._identify()

    def _release(self, by_all: bool = False) -> None:
        with _lock:
            self.users -= 1
            if self.users and not by_all:
                return
            is_lost, self.is_ending = self.is_lost, True
        if self._address and not is_lost:
            self.ray.shutdown()

    def _serve(self) -> None:
        while not self.is_ending:
            future, function, args = self._calls.get()
            try:
                future.set_result(function(*args))
            except BaseException as error:
                logger.debug("A call to Ray failed.", exc_info=True)
                future.set_exception(error)
            del future, function, args  # they may pin an object in Ray's store
        atexit.unregister(self._stop_at_exit)

    def _stop_at_exit(self) -> None:
        """Ray ends the process if a thread is inside it as it shuts down. It then frees the actors itself."""
        if os.getpid() == self.pid:
            self.post(self._release, True)
            join(self.thread, _EXIT_SECONDS)
