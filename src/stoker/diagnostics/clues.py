"""Faults that show when workers are compared. These are cheap enough to look for in every run."""

from __future__ import annotations

from typing import NamedTuple

from stoker.diagnostics.findings import Finding, one_core


class ProbeReadings(NamedTuple):
    """What a worker now and then sends along with a batch."""

    generators: tuple[tuple[str, int], ...] = ()  # the path and a mark of each stored one that it drew from
    digest_tells: bool = False  # its stream so far is varied enough for an equal digest to mean equal data
    only_core: tuple[str, int] | None = None  # with the host
    measured_seconds: float = 0.0
    blocked_seconds: float = 0.0  # the part of those in which it did not want a core
    queued_seconds: float = 0.0  # and the part in which it wanted one and had none


class Comparison:
    """Compares the readings of the workers of one pass."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._marks: dict[tuple[str, int], int] = {}
        self._digests: dict[int, object] = {}
        self._cores: dict[int, tuple[str, int]] = {}

    def add(self, worker: int, readings: ProbeReadings, digest: object) -> list[Finding]:
        found = [
            shared_generator(mark[0])
            for mark in readings.generators
            if self._marks.setdefault(mark, worker) != worker
        ]
        if readings.digest_tells and digest:
            self._digests[worker] = digest
            if len(self._digests) == self._workers and len(set(self._digests.values())) == 1:
                found.append(unsharded_stream(f"All {self._workers} workers began with the same samples."))
        if readings.only_core:
            self._cores[worker] = readings.only_core
            if len(self._cores) == self._workers and len(set(self._cores.values())) == 1:
                found.append(one_core(f"all {self._workers} workers", readings.only_core[1]))
        return found


def shared_generator(path: str) -> Finding:
    return Finding(
        "shared-generator",
        "Workers draw the same random numbers",
        f"Each worker has an equal copy of the random generator {path}, and draws the same numbers from it.",
        "Draw from stoker.context().rng or from the global generators, or seed it in worker_init_fn.",
    )


def unsharded_stream(evidence: str) -> Finding:
    return Finding(
        "unsharded-stream",
        "Every worker reads the whole iterable dataset",
        f"{evidence} So each sample is duplicated, once for each worker.",
        "Shard it in __iter__ by the id and num_workers of torch.utils.data.get_worker_info().",
    )
