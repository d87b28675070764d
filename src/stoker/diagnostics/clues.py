"""Faults that show when workers, or epochs, are compared. They are cheap enough to look for in every run."""

from __future__ import annotations

from typing import NamedTuple

from stoker.diagnostics.findings import Finding, one_core

SHARED_GENERATOR = "shared-generator"  # a kind of finding


class Mark(NamedTuple):
    """A state of a generator that a worker has drawn from."""

    path: str
    checksum: int
    is_origin: bool  # its draws began at that state; otherwise they ended there, and it may have been seeded


class ProbeReadings(NamedTuple):
    """What a worker now and then sends along with a batch."""

    marks: tuple[Mark, ...] = ()
    beginning: int | None = None  # these two are checksums of its stream: see `StreamTally`
    whole: tuple[int, int] | None = None
    only_core: tuple[str, int] | None = None  # with the host
    measured_seconds: float = 0.0
    blocked_seconds: float = 0.0  # the part of those in which it did not want a core
    queued_seconds: float = 0.0  # and the part in which it wanted one and had none
    cache_hits: int = 0
    cache_misses: int = 0


class Origin(NamedTuple):
    """Where some readings come from."""

    epoch: int
    worker: int
    last_index: bytes | None  # of the batch; None for a stream


class Comparison:
    """Compares the readings of a pass's workers with each other, and with those of the pass before."""

    def __init__(self, workers: int, earlier: dict[Mark, Origin] | None = None) -> None:
        self._workers = workers
        self._marks: dict[Mark, Origin] = {}
        self._earlier = earlier or {}
        self._by_worker: dict[str, dict[int, object]] = {}

    def for_next_pass(self, workers: int) -> Comparison:
        return Comparison(workers, self._marks or self._earlier)

    def add(self, origin: Origin, readings: ProbeReadings) -> list[Finding]:
        found, workers = [], self._workers
        for mark in readings.marks:
            peer, earlier = self._marks.setdefault(mark, origin), self._earlier.get(mark)
            if peer.worker != origin.worker and _repeats(mark, peer, origin):
                found.append(copied_generator(mark.path, is_stream=origin.last_index is None))
            elif earlier and earlier.epoch != origin.epoch and _repeats(mark, earlier, origin):
                found.append(restarted_generator(mark.path, is_stream=origin.last_index is None))
        if self._all_agree("beginning", origin, readings.beginning):
            found.append(unsharded_stream(f"All {workers} workers began with the same samples."))
        if readings.whole and self._all_agree("whole", origin, readings.whole):
            found.append(
                unsharded_stream(f"All {workers} workers gave the same {readings.whole[0]:,} samples.")
            )
        if readings.only_core and self._all_agree("core", origin, readings.only_core):
            found.append(one_core(f"all {workers} workers", readings.only_core[1]))
        return found

    def _all_agree(self, name: str, origin: Origin, value: object) -> bool:
        if value is None:
            return False
        values = self._by_worker.setdefault(name, {})
        values[origin.worker] = value
        return len(values) == self._workers > 1 and len(set(values.values())) == 1


def _repeats(mark: Mark, one: Origin, other: Origin) -> bool:
    """A generator that is seeded by each sample's index rightly ends in one state after one index."""
    if one.last_index is None:
        return mark.is_origin or one.epoch == other.epoch
    return mark.is_origin or one.last_index != other.last_index


def copied_generator(path: str, *, is_stream: bool) -> Finding:
    return Finding(
        SHARED_GENERATOR,
        "Workers draw the same random numbers",
        f"Each worker has an equal copy of the random generator {path}, and draws the same numbers from it.",
        _remedy(is_stream),
    )


def restarted_generator(path: str, *, is_stream: bool) -> Finding:
    return Finding(
        SHARED_GENERATOR,
        "Each epoch draws the same random numbers",
        f"Each epoch's new workers start the random generator {path}, and so its draws, from the same state.",
        _remedy(is_stream),
    )


def _remedy(is_stream: bool) -> str:
    if is_stream:
        return "Draw from stoker.context().rng, or seed it in worker_init_fn with get_worker_info().seed."
    return "Pass seed= to the loader, which then seeds it afresh for each batch."


def unsharded_stream(evidence: str) -> Finding:
    return Finding(
        "unsharded-stream",
        "Every worker reads the whole iterable dataset",
        f"{evidence} So each sample is duplicated, once for each worker.",
        "Shard it in __iter__ by the id and num_workers of torch.utils.data.get_worker_info().",
    )
