"""What a loader tells its workers, and what they tell it about each batch."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.diagnostics.clues import ProbeReadings
from stoker.engine.failure import Failure
from stoker.fetch.draw_check import DrawCheck
from stoker.sampling.shard import Shard
from stoker.state.contents import Contents
from stoker.state.digest import Digest
from stoker.state.inner import InnerState
from stoker.state.progress import Seeds, Snapshot, WorkerState
from stoker.state.serialize import Serialized

MOST_AUTO_WORKERS = 256  # what a worker is told is their number, which has to stay above every id
WHOLE_BATCH = -1  # as a slot: the samples were not timed singly

# The payload of a map-style task, a plain tuple since that pickles fastest: the batch's number, its indices,
# its substitutes where the pass has none for all, and the slots that kill their worker, each with how.
IndexPayload = tuple[int, Any, tuple[Any, ...], tuple[tuple[int, str], ...]]
NEXT, STOP = 0, 1  # the payloads of a stream's tasks: load a batch, or end the pass where it stands


def needs_fixed_workers(cause: str) -> ValueError:
    return ValueError(
        f'num_workers="auto" adds and retires workers, so it needs a stateless map-style dataset or a '
        f"stoker.Stream, but {cause}. Give num_workers a number."
    )


class ProbeHints(NamedTuple):
    """What a loader's earlier passes have shown, so that new workers do not measure it again."""

    has_cheap_samples: bool = False
    slow_seconds: float = 0.0  # a quicker sample is not among the slowest
    compares_generators: bool = True


@dataclass(eq=False)
class WorkerConfig:
    """What is fixed for as long as the workers live."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batch_transform: Callable[[Any], Any] | None
    worker_init_fn: Callable[[int], None] | None
    is_iterable: bool  # any IterableDataset but a `Stream`
    is_batched: bool
    batch_size: int | None
    drop_last: bool
    is_stateful: bool  # as the trainer sees the dataset
    is_auto: bool  # workers come and go, so none may have a state
    rewinds: bool  # see `Config.rewinds`
    seed: int | None
    seeds_private_generators: bool
    concurrency: int
    on_error: str
    snapshot_every: Any  # a number, "auto" or None
    process_rank: int
    world: int
    replicas: int  # of the sampler
    dataset_epoch: int | None  # what `dataset.set_epoch` was last given in the trainer
    inner: InnerState | None  # the trainer's, where its own objects are read
    contents: Contents | None  # the trainer's latest look at them, which only a forked worker gets
    hints: ProbeHints
    thread_started: threading.Semaphore | None = None  # each worker thread releases it once it has started

    @property
    def names_global_generators(self) -> bool:
        """See `job_pickle`. Without a seed a spawned worker gets copies of them, as torch's does."""
        return self.seed is not None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "contents": None}


class EpochConfig(NamedTuple):
    """Where one worker is to go on from in one pass."""

    epoch: int
    seeds: Seeds
    root: int  # of the batches' keys
    dataset_epoch: int | None
    state: WorkerState
    is_resumed: bool  # the dataset does not hold that state, even if the worker is not new
    strict: bool = True
    substitutes: Shard | None = None  # this rank's epoch, for on_error="replace"
    is_replacement: bool = False
    rewind_to: WorkerState | None = None  # what the trainer received of the pass before, which it left
    is_rewind: bool = False  # nothing will be loaded, so a replay need not match
    follows_batches: bool = False  # it resumes after batches that this dataset has not loaded
    draw_check: DrawCheck | None = None  # for a seeded pass on threads
    keeps_readers: bool = False  # a `Stream` goes on with the open files of the pass before


class BadSample(NamedTuple):
    """A sample that `on_error` skipped or replaced."""

    slot: int
    failure: Failure  # with the exception's own message
    trace: str
    place: str = ""  # in a `Stream`, which has no indices


class BatchMeta(NamedTuple):
    """What a worker says about a batch besides its timings. Most map-style batches have none."""

    digest: Digest = 0  # a stream's, so far
    is_empty: bool = False  # every sample was skipped, or the stream has ended
    snapshot: Snapshot | None = None
    slow: tuple[tuple[float, int], ...] = ()  # seconds and slot of samples among the worker's slowest
    readings: ProbeReadings | None = None
    warning: str = ""
    draws: Serialized | None = None  # see `WorkerState.draws`
    bad: tuple[BadSample, ...] = ()
    has_unsaved_state: bool = False
    takes_epoch: bool = False  # a `LazyDataset` has built a dataset with a `set_epoch`
