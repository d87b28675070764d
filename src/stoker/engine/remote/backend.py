"""The actors of one loader or stage, which outlive its epochs."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextvars import ContextVar
from typing import Any, NamedTuple

from stoker.engine.background import Deadline
from stoker.engine.protocol import Watcher
from stoker.engine.remote import link as links
from stoker.engine.remote.executor import RayExecutor
from stoker.engine.remote.handle import Handle
from stoker.engine.remote.link import Link
from stoker.engine.remote.messages import Parcel
from stoker.engine.remote.placement import Placement
from stoker.engine.remote.pool import Pool
from stoker.fetch.job import Job
from stoker.observe.monitor import Recording

FINISH_SECONDS = 10.0  # for the last task of an abandoned pass, before its actor counts as stuck
_GRACE_SECONDS = 1.0  # for an actor to close its job, before it is killed


class Settings(NamedTuple):
    address: str | None
    hosts: tuple[str, ...] | None
    actor_options: Mapping[str, Any]


# While a job is pickled, each dataset in it adds the actor that has built it already.
offered: ContextVar[list[tuple[Settings, Handle]] | None] = ContextVar("offered", default=None)


class _Resting(NamedTuple):
    handle: Handle
    released: Future[None]
    since: float


class RayBackend:
    def __init__(self, settings: Settings, watcher: Watcher | None) -> None:
        self.pool = Pool()
        self.monitor = (
            (watcher.monitor, watcher.rank, watcher.loader_id) if isinstance(watcher, Recording) else None
        )
        self._settings = settings
        self._joined: tuple[Link, Placement] | None = None
        self._handles: list[Handle] = []  # all that may be alive
        self._resting: list[list[_Resting]] = []  # a team of each executor that has been closed
        self._extras: set[Handle] = set()
        self._closing: tuple[Link, Future[Any]] | None = None

    def start(self, job: Job, num_workers: int) -> RayExecutor:
        spares: list[tuple[Settings, Handle]] = []
        token = offered.set(spares)
        try:
            parcel = Parcel.of(job)
        finally:
            offered.reset(token)
        link, placement = self._join()
        reference = link.ray.put(parcel)
        is_first = not self._resting
        team = self._rested_team(num_workers)
        # A second iterator at the same time shares the cores that the first has reserved.
        is_extra = any(h in link.handles and h not in team and h not in self._extras for h in self._handles)
        try:
            for settings, spare in spares:
                if not spare.claim():
                    continue
                self._handles.append(spare)
                if None in team and settings == self._settings and spare in link.handles:
                    team[team.index(None)] = spare
                else:
                    spare.dismiss().result()
            if is_first:
                nodes = [handle.node for handle in team if handle]
                for spot in placement.choose(team.count(None), nodes, reserve_cpus=not is_extra):
                    team[team.index(None)] = self._add(Handle(link, spot), is_extra=is_extra)
            while None in team:
                team[team.index(None)] = self.replacement(None, [handle for handle in team if handle])
            return RayExecutor(self, [handle for handle in team if handle], reference)
        except BaseException:
            for handle in filter(None, team):
                handle.dismiss()
            raise

    def replacement(self, dead: Handle | None, siblings: Sequence[Handle]) -> Handle:
        link, placement = self._join()
        is_extra = dead in self._extras
        spot = placement.replacement([handle.node for handle in siblings], reserve_cpus=not is_extra)
        return self._add(Handle(link, spot), is_extra=is_extra)

    def take_back(self, team: list[Handle]) -> None:
        """A finalizer may call this, so Ray is called from the link's thread."""
        resting = [_Resting(handle, Future(), time.monotonic()) for handle in team]
        for handle, released, _ in resting:
            handle.bell = None
            if handle in self._extras:
                handle.dismiss()
            else:
                handle.link.post(_release, handle, released, False)
        if any(handle not in self._extras for handle in team):
            self._resting.append([entry for entry in resting if entry.handle not in self._extras])

    def close(self, timeout: float | None) -> bool:
        deadline = Deadline(timeout)
        joined, self._joined = self._joined, None
        if joined and joined[0].pid == os.getpid() and not joined[0].is_ending:
            handles, self._handles = self._handles, []
            self._resting.clear()
            self._closing = (joined[0], _stop(joined[0], handles, timeout))
        self.pool.close()
        if self._closing is None:
            return True
        link, stopped = self._closing
        return not link.thread.is_alive() or bool(wait([stopped], deadline.left()).done)

    def _join(self) -> tuple[Link, Placement]:
        if self._joined and self._joined[0].is_lost:
            self.close(0)
        if self._joined is None:
            link = links.acquire(self._settings.address)
            try:
                self._joined = (link, Placement(link, self._settings.hosts, self._settings.actor_options))
            except BaseException:
                link.release().result()
                raise
        return self._joined

    def _add(self, handle: Handle, *, is_extra: bool) -> Handle:
        self._handles = [*(known for known in self._handles if not known.ended.done()), handle]
        self._extras.intersection_update(self._handles)
        if is_extra:
            self._extras.add(handle)
        return handle

    def _rested_team(self, size: int) -> list[Handle | None]:
        """The last executor's actors in their old places, with None for those that are dead or stuck."""
        team: list[Handle | None] = []
        for handle, released, since in self._resting.pop() if self._resting else ():
            has_rested = handle.wait(released, max(0.0, since + FINISH_SECONDS - time.monotonic()))
            is_usable = has_rested and handle in handle.link.handles and len(team) < size
            team.append(handle if is_usable else None)
            if not is_usable:
                handle.dismiss().result()
        return (team + [None] * size)[:size]


def _release(handle: Handle, released: Future[None], for_good: bool) -> None:
    handle.call("release", for_good=for_good).add_done_callback(lambda _: released.set_result(None))


def _stop(link: Link, handles: list[Handle], timeout: float | None) -> Future[Any]:
    """Give the actors a moment, kill them, and let go of Ray once they are gone. That needs no waiter."""
    live = [handle for handle in handles if handle in link.handles]
    grace = Deadline(_GRACE_SECONDS if timeout is None else min(_GRACE_SECONDS, timeout / 2))
    releases: dict[Handle, Future[None]] = {handle: Future() for handle in live if not handle.is_starting}
    stopped: Future[Any] = Future()
    awaited = (handle for handle in handles if not handle.ended.done())

    def await_the_next(_: object = None) -> None:
        if handle := next(awaited, None):
            handle.ended.add_done_callback(await_the_next)
        else:
            link.release().add_done_callback(stopped.set_result)

    try:
        if not link.is_lost:
            for handle, released in releases.items():
                link.post(_release, handle, released, True)
            for handle, released in releases.items():
                handle.wait(released, grace.left())
    finally:  # also on a second Ctrl-C
        for handle in handles:
            handle.dismiss()
        await_the_next()
    return stopped
