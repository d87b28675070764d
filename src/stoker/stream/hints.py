"""The points from which each partition can be resumed, and passing them between ranks.

Every rank knows every partition's count from its own step. A hint only shortens the way there, so one that
is stale or missing costs time and nothing else. That is why no rank ever waits for another's.
"""

from __future__ import annotations

import json
import time
from contextlib import suppress

import torch.distributed as dist

from stoker._compat.torch import default_store
from stoker.checks import group_rank
from stoker.state.progress import MOST_LAG
from stoker.state.stream_position import Hint, parse_hint

Key = tuple[str, int]  # a source's name and a partition

_KEPT_BATCHES = MOST_LAG + 64  # a device's thread is ahead of the trainer
_SHARED_BEHIND, _SHARED_AHEAD = 8, 32  # hints of one partition
_PAUSE = 30  # after using the store, for this many times as long


class Hints:
    """The hints that one rank knows in one pass. The plan's thread adds, and any may ask.

    Args:
        name: The same on all ranks, and only for streams that give the same samples. None shares nothing.
        rank, world: The stream's.
    """

    def __init__(self, name: str | None, rank: int, world: int) -> None:
        self._keys = [f"stoker/stream/{name}/{each}" for each in range(world)]
        self._own_key = self._keys.pop(rank)
        self._keys = self._keys if name else []
        self._own: dict[Key, list[tuple[int, Hint]]] = {}  # each with the batch that first needed it
        self._others: dict[Key, list[Hint]] = {}
        self._chosen: dict[Key, Hint] = {}
        self._delivered = 0
        self._is_stale = False  # the store lacks some of our own
        self._publish_at = self._fetch_at = 0.0

    def add(self, key: Key, hint: Hint, batch: int) -> None:
        hints = self._own.get(key, [])
        old = sum(first < self._delivered - _KEPT_BATCHES for first, _ in hints[1:4])
        self._own[key], self._is_stale = [*hints[old:], (batch, hint)], bool(self._keys)

    def delivered(self, batches: int) -> None:
        self._delivered = batches
        if self._is_stale and time.monotonic() >= self._publish_at:
            self.publish()

    def publish(self) -> None:
        if not (self._is_stale and group_rank()):
            return
        started, self._is_stale, entries = time.monotonic(), False, []
        for key, hints in list(self._own.items()):
            passed = sum(batch < self._delivered for batch, _ in hints)
            near = hints[max(0, passed - _SHARED_BEHIND) : passed + _SHARED_AHEAD]
            entries.append([*key, [hint for _, hint in near]])
        with suppress(dist.DistError):  # the store went with a rank that has exited
            default_store().set(self._own_key, json.dumps(entries))
        self._publish_at = started + _PAUSE * (time.monotonic() - started)

    def fetch(self) -> None:
        started = time.monotonic()
        if started < self._fetch_at or not (self._keys and group_rank()):
            return
        with suppress(dist.DistError):
            store, keys = default_store(), self._keys
            keys = keys if store.check(keys) else [key for key in keys if store.check([key])]
            others: dict[Key, list[Hint]] = {}
            for text in store.multi_get(keys) if keys else ():
                for name, partition, hints in json.loads(text):
                    others.setdefault((name, partition), []).extend(map(parse_hint, hints))
            self._others = others
        self._fetch_at = started + _PAUSE * (time.monotonic() - started)

    def ends(self) -> dict[int, int]:
        """The lengths of the partitions of a finite pass that are known to have ended."""
        own = [(key, hints[-1][1]) for key, hints in list(self._own.items())]
        others = [(key, hint) for key, hints in self._others.items() for hint in hints]
        return {partition: hint.start for (_, partition), hint in own + others if not hint.size}

    def best(self, key: Key, count: int, start: Hint | None) -> Hint | None:
        """The latest before sample number `count`. One at that very sample may not have been loaded yet."""
        own = next((hint for _, hint in reversed(self._own.get(key, ())) if hint.start < count), None)
        known = [own, self._chosen.get(key), *self._others.get(key, ())]
        usable = [hint for hint in known if hint and hint.start < count]
        if not usable:
            return start
        best = self._chosen[key] = max(usable, key=lambda hint: hint.start)
        return start if start and start.start > best.start else best
