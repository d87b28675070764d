"""Running totals, cheap enough to be always on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable


class WorkerCounters:
    """What a scheduler knows about its workers, over all of its passes."""

    def __init__(self) -> None:
        self.busy_seconds: defaultdict[int, float] = defaultdict(float)
        self.buffered_bytes = 0
        self.restarts = 0
        self.span: Callable[[str, str, float, float], None] | None = None  # takes trace events

    def worked(self, worker: int, started: float, seconds: float) -> None:
        self.busy_seconds[worker] += seconds
        if self.span:
            self.span(f"worker {worker}", "load", started, seconds)


class ConsumerCounters:
    """The loop as its consumer lives it. Time between passes is not part of the loop."""

    def __init__(self) -> None:
        self.batches = 0
        self.samples = 0
        self.errors = 0
        self.wait_seconds = 0.0
        self.loop_seconds = 0.0
        self._last_return: float | None = None

    def pass_started(self) -> None:
        self._last_return = None

    def waited(self, started: float, ended: float) -> None:
        self.wait_seconds += ended - started
        self.loop_seconds += ended - (self._last_return or started)
        self._last_return = ended
