"""One call of a cached function: the look-up, the computing of a miss, and the checks of hits."""

from __future__ import annotations

import logging
import os
import sys
import weakref
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_digest

from stoker import job
from stoker._compat.callers import torch_fetcher
from stoker.cache import values
from stoker.cache.addresses import forget_addresses
from stoker.cache.draws import DrawGuard
from stoker.cache.files import process_lock
from stoker.cache.identity import Identity
from stoker.cache.keys import are_same, key_of
from stoker.cache.storage import Storage
from stoker.cache.store import Store
from stoker.cache.table import MOST_BYTES, Entry
from stoker.call_context import CacheUse, this_thread
from stoker.checks import warn_user
from stoker.errors import NotCacheable
from stoker.interrupts import is_interrupt
from stoker.resources import this_process

logger = logging.getLogger("stoker")
_FIRST_CHECKS, CHECK_EVERY = 4, 100
_MOST_WARNINGS = 3
# The code that writes and reads entries. It is part of a table's name, so another release's are never read.
_FORMAT = ("cache/table.py", "cache/values.py", "transport/codec.py", "transport/tensors.py")
_torch_uses: weakref.WeakKeyDictionary[Any, CacheUse] = weakref.WeakKeyDictionary()


class Memo:
    """The entries of one function in one cache. Any thread may call it.

    A hit is *checked* by computing it again: the first four that a process gets from a table in each pass,
    and one in a hundred after those.
    """

    def __init__(self, storage: Storage, identity: Identity | None = None, original: bytes = b"") -> None:
        self._storage, self._identity, self._guard = storage, identity or Identity(), DrawGuard()
        self._id, self._original = os.urandom(8), original  # the id of the one that this is a copy of
        self._name = b""  # of its table
        self._changes = self._warnings = 0
        self._start_process()

    def _start_process(self) -> None:
        self._pid, self._outside_loaders = this_process.pid, CacheUse()
        self._computing: list[None] = []  # an item for each call under way
        self._has_computed = False

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (store := self._storage.store()) is None:
            return function(*args, **kwargs)
        if self._pid != this_process.pid:
            self._start_process()
        use = self._use()
        if self._id not in use.served:
            use.served[self._id] = (None, 0)
            self.look_before_pass(function)
        if self._identity.has_changed(is_own=bool(self._computing)):
            self._look(function, is_whole=False)
        name = self._name
        key, generators = key_of(name, args, kwargs)
        generation, stored = _read(store, name, key)
        if generation and not self._is_check_due(use, generation):
            return self._counted(use, stored, is_hit=True)
        value = self._compute(function, partial(function, *args, **kwargs), generators)
        if generation:
            if are_same(stored, value):
                return self._counted(use, stored, is_hit=True)
            self._drop(name, function, "one of them now comes out differently", generation)
        _write(store, name, key, value)
        return self._counted(use, value, is_hit=False)

    def look_before_pass(self, function: Any) -> None:
        """A worker leaves this to the trainer, since reading long lists would copy their pages."""
        if not job.is_worker():
            self._look(function, is_whole=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self._storage, self._identity, self._id)

    def _use(self) -> CacheUse:
        if (context := this_thread.context) and context.cache_use:
            return context.cache_use
        if (fetcher := torch_fetcher()) is None:
            return self._outside_loaders
        return _torch_uses.get(fetcher) or _torch_uses.setdefault(fetcher, CacheUse())

    def _look(self, function: Any, *, is_whole: bool) -> None:
        identity, storage = self._identity, self._storage
        with process_lock.held:
            before, is_own = self._name, bool(self._computing) and self._pid == this_process.pid
            changed = identity.look(function, is_whole=is_whole, is_own=is_own)
            self._changes += bool(changed)
            release = (_format(), sys.version_info[:2])
            self._name = xxh3_128_digest(identity.digest + ascii((release, storage.version)).encode())
        if not before and job.is_in_ray():  # a trainer cannot drop what is on other nodes
            before, changed = storage.latest_tables.get(self._original, b""), ["it"]
            storage.latest_tables[self._original or self._id] = self._name
        if before not in (b"", self._name):
            self._drop(before, function, f"{_spelled(changed[0])} has changed")
        elif not before and identity.opaque and storage.folder and not job.is_worker():
            path, kind = next(iter(identity.opaque.items()))
            warn_user(
                f"The cached results of {_name_of(function)} will serve no later run, since Stoker cannot "
                f"tell whether {_spelled(path)}, a {kind}, will be the same. Make it on first use, "
                "or leave it out in __getstate__."
            )

    def _is_check_due(self, use: CacheUse, generation: bytes) -> bool:
        earlier, count = use.served[self._id]
        context = this_thread.context  # a pipeline shows its passes only by their epochs
        present = (generation, self._changes, context and context.epoch)
        count = count + 1 if earlier == present else 1
        use.served[self._id] = (present, count)
        return count <= _FIRST_CHECKS or (count - _FIRST_CHECKS) % CHECK_EVERY == 0

    def _compute(self, function: Any, call: Any, generators: list[Any]) -> Any:
        with process_lock.held:  # so that no look under way takes its changes for another's
            self._computing.append(None)
        try:
            forget_addresses(value := self._guard.call(function, call, generators))
            return value
        except NotCacheable:
            self._drop(self._name, function)  # it may have drawn before without showing
            raise
        finally:
            try:
                is_first, self._has_computed = not (self._has_computed or job.is_worker()), True
                if self._identity.has_changed(is_own=True) or is_first:
                    self._look(function, is_whole=is_first)
            finally:
                self._computing.pop()

    def _drop(self, name: bytes, function: Any, reason: str = "", generation: bytes | None = None) -> None:
        with suppress(OSError):
            store = self._storage.store()
            if store and (entries := store.drop(name, generation)) and reason:
                self._warnings += 1
                level = logging.WARNING if self._warnings <= _MOST_WARNINGS else logging.INFO
                message = "The cache dropped the %d results of %s, since %s."
                logger.log(level, message, entries, _name_of(function), reason)

    def _counted(self, use: CacheUse, value: Any, *, is_hit: bool) -> Any:
        use.hits += is_hit
        use.misses += not is_hit
        self._storage.count(is_hit=is_hit)
        return value


def _read(store: Store, name: bytes, key: bytes) -> tuple[bytes, Any]:
    """The table's generation and the value. On a miss the first is empty."""
    try:
        if found := store.get(name, key):
            return found[0], values.decode(found[1])
    except Exception as error:  # the disk, or a pickle that names what is no longer there
        if is_interrupt(error):
            raise
    return b"", None


def _write(store: Store, name: bytes, key: bytes, value: Any) -> None:
    with suppress(OSError, values.NotWhole):
        if not store.is_full() and (entry := Entry(key, _encoded(value, name))).size <= MOST_BYTES:
            store.put(name, key, entry)


@cache
def _format() -> list[bytes]:
    package = Path(__file__).parents[1]
    return [xxh3_128_digest((package / name).read_bytes()) for name in _FORMAT]


def _encoded(value: Any, scope: bytes) -> list[Any]:
    try:
        return values.encode(value, scope)
    except Exception as error:
        if is_interrupt(error) or isinstance(error, values.NotWhole):
            raise
        raise NotCacheable(
            f"A result of type {type(value).__name__} cannot be cached, since it cannot be pickled: {error}"
        ) from error


def _name_of(function: Any) -> str:
    return str(getattr(function, "__qualname__", type(function).__name__))


def _spelled(path: str) -> str:
    return ".".join(part for part in path.split("/") if part) or "its code"
