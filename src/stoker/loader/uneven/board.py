"""Keys in a process group's store, used with calls that never block.

The store's own `get` and `wait` would hold the client's lock, and nothing could interrupt them.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Any

from stoker.engine import supervisor

_ABSENT = "?"  # no key ever has this value
_CLOSED = "closed"
_SECONDS_A_RANK = 2e-5  # between two polls, so that all ranks together make at most 50,000 a second
_LONGEST_PAUSE, _SHORTEST_SLEEP = 0.05, 1e-4


class Board:
    """The keys under one prefix, which some ranks share.

    Attributes:
        timeout: The seconds for which a rank waits for the others.
    """

    def __init__(self, store: Any, prefix: str, ranks: int, timeout: float) -> None:
        self._store, self._prefix, self.ranks, self.timeout = store, prefix, ranks, timeout

    def under(self, name: str) -> Board:
        return Board(self._store, f"{self._prefix}{name}/", self.ranks, self.timeout)

    def has(self, key: str) -> bool:
        return bool(self._store.check([self._prefix + key]))

    def read(self, key: str) -> str:
        """Empty if there is no such key."""
        value = self._replace(key, _ABSENT, _ABSENT)
        return "" if value == _ABSENT else value

    def write(self, key: str, value: object = 1) -> None:
        self._store.set(self._prefix + key, str(value))

    def write_once(self, key: str, value: str) -> str:
        """The first value that any rank gave."""
        return self._replace(key, "", value)

    def raise_to(self, key: str, number: int, seen: int | None = None) -> int:
        """The highest number that any rank gave. `seen` is an earlier answer, which saves a call."""
        while seen is None or seen < number:
            seen = int(self._replace(key, "" if seen is None else str(seen), str(number)))
        return seen

    def add(self, key: str, amount: int = 1) -> int:
        return int(self._store.add(self._prefix + key, amount))

    def is_last_at(self, key: str) -> bool:
        """Count this rank there. True for the one that makes them complete."""
        return self.add(key) == self.ranks

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._store.delete_key(self._prefix + key)

    def close(self, keys: Iterable[str]) -> None:
        """This rank will not come back. The last one deletes these keys."""
        if self.is_last_at(_CLOSED):
            self.delete([*keys, _CLOSED])

    @property
    def is_still_read(self) -> bool:
        """After `close`: another rank has yet to call it."""
        return self.has(_CLOSED)

    def wait_until(self, is_done: Callable[[], bool], timeout: float | None = None) -> bool:
        """False if the time ran out."""
        patience = Patience(self.ranks, self.timeout if timeout is None else timeout)
        while not is_done():
            if not patience.pause():
                return False
        return True

    def _replace(self, key: str, expected: str, value: str) -> str:
        return str(self._store.compare_set(self._prefix + key, expected, value).decode())


class Patience:
    """The pauses between the polls of one wait. They grow with the wait and with the number of ranks."""

    def __init__(self, ranks: int, timeout: float) -> None:
        self._ranks, self._timeout, self._started = ranks, timeout, time.monotonic()
        self._has_warned = False

    def pause(self) -> bool:
        """False once the time has run out."""
        waited = time.monotonic() - self._started
        if waited > self._timeout:
            return False
        if waited > supervisor.LONG_WAIT_SECONDS and not self._has_warned:
            self._has_warned = True
            supervisor.warn_of_long_wait("A loader with uneven= is waiting for another rank.")
        seconds = min(waited / 8, _LONGEST_PAUSE) + self._ranks * _SECONDS_A_RANK
        if seconds > _SHORTEST_SLEEP:
            time.sleep(seconds)
        return True
