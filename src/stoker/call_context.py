"""What user code can learn about the call that Stoker is making: `stoker.context()`."""

from __future__ import annotations

import hashlib
import os
import pickle
import struct
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch


def derive(*parts: object) -> bytes:
    """32 bytes that depend only on the parts. This is part of the stored format."""
    return hashlib.blake2b(b"|".join(map(canonical, parts)), digest_size=32).digest()


def derived_seed(*key: object) -> int:
    return int.from_bytes(derive(*key)[:7], "little")


def canonical(value: Any) -> bytes:
    """Bytes for an index or a list of them, equal in every process and for every integer type."""
    if isinstance(value, int):
        return b"%d" % value
    if isinstance(value, (list, tuple, range)):
        try:
            return b"[%d:" % len(value) + struct.pack(f"<{len(value)}q", *value)
        except (struct.error, TypeError):
            return b"(" + b",".join(map(canonical, value)) + b")"
    if hasattr(value, "tolist"):
        return canonical(value.tolist())
    if value is None or isinstance(value, (str, bytes, float, slice)):
        return ascii(value).encode()
    if isinstance(value, Mapping):
        return canonical(list(value.items()))
    if isinstance(value, (set, frozenset)):
        return b"{" + b",".join(sorted(map(canonical, value))) + b"}"
    if isinstance(value, os.PathLike):
        return canonical(os.fspath(value))
    kind: Any = type(value)
    if kind.__hash__ in (None, object.__hash__) and hasattr(value, "__dict__"):
        return canonical(vars(value))
    if kind.__repr__ is not object.__repr__:
        return ascii(value).encode()
    return pickle.dumps(value, 4)


def canonical_batches(indices: list[Any] | np.ndarray[Any, Any], size: int) -> list[bytes]:
    """`canonical` of each whole batch of `size` indices; of none unless they are all integers."""
    if isinstance(indices, np.ndarray):
        packed = indices.astype("<i8", copy=False).tobytes()
    else:
        try:
            packed = struct.pack(f"<{len(indices)}q", *indices)
        except (struct.error, TypeError):
            return []
    head, step = b"[%d:" % size, 8 * size
    return [head + packed[begin : begin + step] for begin in range(0, len(packed) - step + 1, step)]


class CacheUse:
    """One reader's use of any `Cache` in one pass."""

    def __init__(self) -> None:
        self.hits = self.misses = 0  # that have not been reported yet
        self.served: dict[bytes, tuple[object, int]] = {}  # by function: see `cache.memo`


class Context:
    """The position of one call into user code, and random generators keyed to it."""

    part = "sample"  # which user function is running: each gets its own random numbers
    slot: Callable[..., int] = int  # asked only when `rng` is used, so that cheap samples pay nothing for it
    device: Any = "cpu"
    has_drawn = False  # user code has asked for one of the generators
    cache_use: CacheUse | None = None
    _digest: bytes | None = None
    _rng: np.random.Generator | None = None
    _rng_place: tuple[str, int] | None = None
    _generator: torch.Generator | None = None

    def __init__(
        self, key: tuple[object, ...], epoch: int, batch: int, worker_id: int = 0, num_workers: int = 1
    ) -> None:
        self.key = key
        self.epoch = epoch
        self.batch = batch
        self.worker_id = worker_id
        self.num_workers = num_workers

    @property
    def digest(self) -> bytes:
        """The hash of `key`."""
        if self._digest is None:
            self._digest = derive(*self.key)
        return self._digest

    @property
    def rng(self) -> np.random.Generator:
        """A generator keyed to the sample inside a dataset, and to the batch elsewhere."""
        place = (self.part, self.slot())
        if self._rng is None or place != self._rng_place:
            entropy = int.from_bytes(derive(self.digest, *place), "little")
            self._rng, self._rng_place = np.random.Generator(np.random.PCG64(entropy)), place
            self.has_drawn = True
        return self._rng

    @property
    def generator(self) -> torch.Generator:
        """A torch generator keyed to the batch; in a device transform it is on that device."""
        if self._generator is None:
            import torch

            seed = int.from_bytes(derive(self.digest, self.part, "torch")[:8], "little")
            self._generator, self.has_drawn = torch.Generator(self.device).manual_seed(seed), True
        return self._generator

    def at(self, part: str, slot: Callable[[], int] = int) -> None:
        """Move on to another user function within the same batch."""
        self.part, self.slot, self._generator = part, slot, None

    def __repr__(self) -> str:
        return (
            f"Context(epoch={self.epoch}, batch={self.batch}, "
            f"worker_id={self.worker_id}, num_workers={self.num_workers})"
        )


class _ThreadState(threading.local):
    """What Stoker is doing on this thread."""

    context: Context | None = None
    # True on Stoker's own threads, which must leave the global generators to the trainer.
    background: bool = False
    context_calls: int = 0


this_thread = _ThreadState()


def context() -> Context:
    """Where the present call into a dataset, a collator or a transform stands, and its random generators.

    The result has `rng` (numpy), `generator` (torch), `epoch`, `batch`, `worker_id` and `num_workers`.
    Outside such a call, as in `dataset[0]`, it is batch 0 of epoch 0, with random numbers that do not repeat.

    Example:
        >>> def __getitem__(self, index):
        ...     flip = stoker.context().rng.random() < 0.5  # the same on any worker, and after a resume
    """
    this_thread.context_calls += 1
    return this_thread.context or Context((os.urandom(16),), 0, 0)
