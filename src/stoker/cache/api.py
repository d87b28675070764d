"""`stoker.Cache`."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from stoker.cache.function import CachedFunction, watch_for_workers
from stoker.cache.storage import Storage
from stoker.cache.store import make_private_folder
from stoker.checks import check_callable, checked_int
from stoker.diagnostics.findings import format_bytes
from stoker.diagnostics.stats import share
from stoker.state.code_variables import module_name

if TYPE_CHECKING:
    from stoker.cache.dataset import CachedDataset

P = ParamSpec("P")
R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class CacheStats:
    """A cache's totals, over the job's processes on this host. `bytes` includes the index."""

    hits: int = 0
    misses: int = 0
    entries: int = 0
    bytes: int = 0
    max_bytes: int = 0

    @property
    def hit_rate(self) -> float:
        return share(self.hits, self.hits + self.misses)

    def __str__(self) -> str:
        return (
            f"{self.hit_rate:.0%} hit rate ({self.hits:,} hits, {self.misses:,} misses); "
            f"{self.entries:,} entries in {format_bytes(self.bytes)} of {format_bytes(self.max_bytes)}"
        )


class Cache:
    """A cache for the work that gives the same result in every epoch, such as decoding an image.

    One copy serves all workers, loaders and ranks of a host. It fills as samples are read, and stops adding
    when it is full. It changes no batch, and refuses a function that draws random numbers.

    Args:
        folder: Where to keep the entries, for later runs too. By default they are in memory, and end with
            the job.
        max_bytes: The bound on their size. By default a quarter of the host's or the container's memory, or
            half of the folder's free space.
        version: A string or a number that is part of every key. Change it when the data changes in a way
            that Stoker cannot see.

    Example:
        >>> cache = stoker.Cache()
        >>> train = ImageFolder(root, augment, loader=cache.function(read_and_shrink))
        >>> valid = cache.dataset(valid)
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        max_bytes: float | None = None,
        version: str | float | tuple[Any, ...] | None = None,
    ) -> None:
        if folder is None and sys.platform != "linux":
            raise ValueError("Only on Linux can processes share a Cache in memory. Give it a folder.")
        if folder is not None and (not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder)):
            raise TypeError(f"folder must be a path, or None for memory, got {folder!r:.80}")
        if isinstance(folder, str) and "://" in folder:
            raise ValueError(f"folder must be on a mounted file system, got {folder!r:.80}")
        if not _is_plain(version):
            raise TypeError(f"version must be a string, a number or a tuple of them, got {version!r:.80}")
        if isinstance(max_bytes, float) and max_bytes >= 1 and max_bytes % 1 < 1:  # as in 8e9, but not inf
            max_bytes = int(max_bytes)
        bound = None if max_bytes is None else checked_int("max_bytes", max_bytes, 0)
        path = None if folder is None else Path(folder).expanduser().resolve()
        if path:
            make_private_folder(path)
        caller = sys._getframe(1)  # noqa: SLF001 (documented)
        line = f"{module_name(caller.f_globals.get('__name__'))}:{caller.f_lineno}"
        self._storage = Storage.made_at(line, path, bound, version)
        self._last_stats = CacheStats()
        watch_for_workers()

    def function(self, fn: Callable[P, R]) -> Callable[P, R]:
        """`fn`, with its results cached by its arguments. It also decorates a function or a method.

        Args:
            fn: A function that draws no random numbers, and whose arguments and result can be pickled.

        Example:
            >>> @cache.function
            ... def read(path):
            ...     return Image.open(path).convert("RGB")
        """
        check_callable("fn", fn)
        return CachedFunction(self._storage, fn)

    def dataset(self, dataset: Any, transform: Callable[[Any], Any] | None = None) -> CachedDataset:
        """`dataset`, with its samples cached by their index. The result has its attributes and its length.

        Args:
            dataset: A map-style dataset that draws no random numbers, and has no `set_epoch`.
            transform: Applied to the whole sample each time that it is read: the place for augmentation.

        Example:
            >>> train = cache.dataset(decoded, transform=lambda sample: (augment(sample[0]), sample[1]))
        """
        from stoker.cache.dataset import CachedDataset

        if self._storage.folder and self._storage.version is None:
            raise ValueError(
                "An index does not show which files it reads, so with a folder, cache.dataset needs a "
                'version: pass Cache(folder, version="1"), and change it whenever the data changes.'
            )
        if transform is not None:
            check_callable("transform", transform)
        return CachedDataset(self._storage, dataset, transform)

    def stats(self) -> CacheStats:
        """The `hits`, `misses`, `hit_rate`, `entries`, `bytes` and `max_bytes`, over this host's processes.

        Example:
            >>> print(cache.stats())
        """
        if (store := self._storage.store()) and (memory := self._storage.memory):
            self._last_stats = CacheStats(*memory.counts(), *store.sizes(), store.limit)
        return self._last_stats

    def clear(self) -> None:
        """Remove all entries on this host, also those that other runs left in the folder.

        Example:
            >>> cache.clear()
        """
        if store := self._storage.store():
            store.clear()

    def close(self) -> None:
        """Let go of the entries. From now on this process computes every result. A folder keeps its files.

        Example:
            >>> cache.close()
        """
        if self._storage.memory:
            self._last_stats = dataclasses.replace(self.stats(), entries=0, bytes=0)
        self._storage.close()

    def __enter__(self) -> Cache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def cache_identity(self) -> object:
        """What stands for it in the identity of a cached function that refers to it."""
        return self._storage.version


def _is_plain(version: object) -> bool:
    if isinstance(version, tuple):
        return all(map(_is_plain, version))
    return version is None or isinstance(version, (str, bytes, int, float))
