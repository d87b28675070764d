"""This process's connection to Ray, shared by all that use it, and the one thread that serves it.

Ray runs callbacks on a thread of its own, where a call back into Ray can deadlock, and the garbage
collector can run a finalizer there too. So both only post their work to our thread. That thread also
starts a local Ray, whose processes the kernel kills as soon as the thread that started them ends.
"""

from __future__ import annotations

import atexit
import functools
import logging
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, Generic, TypeVar

from stoker.engine.ray import startup
from stoker.engine.ray.folders import private_folders
from stoker.errors import StokerError
from stoker.interrupts import Bell, sigterm_handler_kept
from stoker.resources import join, start_thread

logger = logging.getLogger("stoker")

_JOIN_SECONDS = 60.0
_EXIT_SECONDS = 30.0
_SHUT_DOWN = "Ray was shut down while workers were in use. Close loaders before Ray."
_Value = TypeVar("_Value")
_lock = threading.Lock()
_current: RayConnection | None = None


class Pending(Generic[_Value]):
    """A value or an error that is yet to come. Unlike a `Future` it has no lock for Ctrl-C to leak."""

    def __init__(self) -> None:
        self.is_done = False
        self.error: BaseException | None = None
        self._value: _Value
        self._bell = Bell()

    def set(self, value: Any = None, error: BaseException | None = None) -> None:
        self._value, self.error, self.is_done = value, error, True
        self._bell.ring()

    def wait(self, timeout: float | None) -> bool:
        if not self.is_done:
            self._bell.wait(timeout)
        if self.is_done:
            self._bell.ring()  # for any other waiter
        return self.is_done

    def result(self) -> _Value:
        self.wait(None)
        if self.error:
            raise self.error
        return self._value


def acquire(address: str | None) -> RayConnection:
    """The Ray that is joined already, or the one at the address, or a new local one. Call `release` once."""
    global _current
    ray = startup.import_ray()
    startup.check_usable(ray)
    with nullcontext() if ray.is_initialized() else sigterm_handler_kept():
        while True:
            with _lock:
                found = _current
                if found is None or found.pid != os.getpid() or not found.thread.is_alive() or found.is_lost:
                    found = _current = RayConnection(ray, startup.chosen_address(address))
                if not found.is_ending:
                    found.users += 1
                    break
            found.thread.join()
        try:
            found.wait_until_joined(address)
        except BaseException:
            found.release()
            raise
    return found


class RayConnection:
    """The connection. Once it has no user and no actor, it leaves a Ray that Stoker has joined or started."""

    def __init__(self, ray: Any, address: str) -> None:
        self.ray, self.pid = ray, os.getpid()
        self.remote: Callable[[type], Any] = functools.cache(ray.remote)
        self.users, self.is_ending = 0, False
        self.actors: set[Any] = set()  # the handle of each, until it is known to be gone
        self.agents: dict[str, Any] = {}  # by node
        self.suspect_nodes: set[str] = set()  # they seem lost, which Ray takes a while to confirm
        self._address = None if ray.is_initialized() else address  # None: the program's own Ray
        self.is_own_cluster = self._address == "local"
        self._identity: tuple[str, str] | None = None
        self._calls: queue.SimpleQueue[tuple[Pending[Any], Callable[..., Any], Any]] = queue.SimpleQueue()
        self._has_ended = False
        self._files = ExitStack()  # of a local Ray
        self._joined = self.post(self._connect)
        atexit.register(self._stop_at_exit)  # runs before the hook that Ray registered as it was imported
        self.thread = start_thread("ray", self._serve)

    @property
    def is_lost(self) -> bool:
        """The program has shut this Ray down. Most calls would now silently start another."""
        return self._identity is not None and not self.is_ending and self._identify() != self._identity

    def check(self) -> None:
        if self.is_ending or self.is_lost:
            raise StokerError(_SHUT_DOWN)

    def live_actors(self) -> list[Any]:
        return [handle for handle in list(self.actors) if not handle.is_ending]

    def post(self, function: Callable[..., Any], *args: Any) -> Pending[Any]:
        """Run it on our thread. Any thread and any finalizer may call this."""
        pending: Pending[Any] = Pending()
        self._calls.put((pending, function, args))
        if self._has_ended:
            self._drop_calls()
        return pending

    def when_done(self, reference: Any, function: Callable[[Future[Any]], None]) -> None:
        """Call `function` on our thread once the object has reached this node, or has failed to."""
        reference.future().add_done_callback(lambda done: self.post(function, done))

    def kill(self, actor: Any) -> None:
        if not self.is_lost:
            self.ray.kill(actor)

    def release(self) -> Pending[None]:
        return self.post(self._release)

    def end_if_unused(self, *, at_exit: bool = False) -> None:
        """On our thread."""
        with _lock:
            is_lost = self.is_lost
            if not at_exit and (self.users or (self.actors and not is_lost)):
                return
            self.is_ending = True
        with self._files:
            if self._address and not is_lost:
                self.ray.shutdown()

    def wait_until_joined(self, address: str | None) -> None:
        if not self._joined.wait(None if self.is_own_cluster else _JOIN_SECONDS):
            raise ConnectionError(f"No Ray cluster at {self._address} answered in {_JOIN_SECONDS:g} seconds.")
        self._joined.result()
        if address is None or address in ("auto", "local", self._address):
            return
        joined = self.ray.get_runtime_context().gcs_address
        if not startup.is_same_head(self.ray, joined, address):
            logger.warning("This program has joined Ray at %s already, so %s is not used.", joined, address)

    def _identify(self) -> tuple[str, str] | None:
        if not self.ray.is_initialized():
            return None
        context = self.ray.get_runtime_context()
        return context.get_node_id(), context.get_job_id()

    def _connect(self) -> None:
        try:
            if self.is_own_cluster:
                startup.start_local(self.ray, self._files.enter_context(private_folders()))
            elif self._address:
                startup.join(self.ray, self._address)
        except BaseException:
            self.is_ending = True
            with self._files:
                self.ray.shutdown()
            raise
        self._identity = self._identify()

    def _release(self) -> None:
        with _lock:
            self.users -= 1
        self.end_if_unused()

    def _serve(self) -> None:
        while not self.is_ending:
            pending, function, args = self._calls.get()
            try:
                pending.set(function(*args))
            except BaseException as error:
                logger.debug("A call to Ray failed.", exc_info=True)
                pending.set(error=error)
            del pending, function, args  # they may pin an object in Ray's store
        atexit.unregister(self._stop_at_exit)
        self._has_ended = True
        self._drop_calls()
        for handle in list(self.actors):
            handle.ended.set(error=StokerError(_SHUT_DOWN))

    def _drop_calls(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._calls.get_nowait()[0].set()

    def _stop_at_exit(self) -> None:
        """Ray ends the process if a thread is inside it as it shuts down. It then frees the actors itself."""
        if os.getpid() == self.pid:
            self.post(lambda: self.end_if_unused(at_exit=True))
            join(self.thread, _EXIT_SECONDS)
