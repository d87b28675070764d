"""What a loader tells its workers, and what they tell it about each batch."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.fetch.failure import Failure
from stoker.observe.clues import Clues
from stoker.order.deal import Deal
from stoker.order.lanes import NO_DIGEST, Digest, Lane, Snapshot

WHOLE_BATCH = -1  # as a slot: the samples were not timed singly


@dataclass(frozen=True)
class Recipe:
    """Fixed for as long as the workers live."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batch_transform: Callable[[Any], Any] | None
    worker_init_fn: Callable[[int], None] | None
    is_stream: bool
    is_batched: bool
    batch_size: int | None
    drop_last: bool
    is_stateful: bool  # as the trainer sees the dataset
    seed: int | None
    concurrency: int
    on_error: str
    sample_timeout: float | None
    snapshot_every: int | str | None
    rank: int
    world: int
    is_only_rank: bool
    dataset_epoch: int | None  # what `dataset.set_epoch` was last given in the trainer
    # Worker threads only: released by each once it has started.
    thread_started: threading.Semaphore | None = None


class Setup(NamedTuple):
    """For one worker and one pass."""

    epoch: int
    base_seed: int
    shared_seed: int | None  # of DataPipes
    dataset_epoch: int | None
    lane: Lane
    is_resumed: bool  # the dataset does not hold the lane's state, even if the worker is not new
    is_replacement: bool = False
    strict: bool = True
    substitutes: Deal | None = None  # this rank's epoch, for on_error="replace"


class IndexTask(NamedTuple):
    number: int
    indices: Any
    earlier: tuple[Any, ...] = ()  # substitutes, where the epoch cannot be indexed
    fatal: tuple[tuple[int, str], ...] = ()  # the slots that kill their worker, and how


class BadSample(NamedTuple):
    slot: int
    failure: Failure  # with the exception's own message
    trace: str


class Note(NamedTuple):
    samples: int = 0
    fetch_seconds: float = 0.0
    collate_seconds: float = 0.0
    transform_seconds: float = 0.0
    slow: tuple[tuple[float, int], ...] = ()  # seconds and slot of samples among the worker's slowest
    snapshot: Snapshot | None = None
    bad: tuple[BadSample, ...] = ()
    is_empty: bool = False  # every sample was skipped, or the stream has ended
    digest: Digest = NO_DIGEST  # a stream's, so far
    warning: str = ""
    has_unsaved_state: bool = False
    clues: Clues | None = None
