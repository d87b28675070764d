"""Holding a loaded batch back until the ranks have agreed on its step."""

from __future__ import annotations

from collections.abc import Iterator

from stoker.engine.protocol import Result
from stoker.loader.pool import WorkerPool
from stoker.loader.runs import EpochRun
from stoker.loader.uneven.agreement import Agreement


class Gate:
    """Takes the scheduler's place for the iterator, in one pass. It loads nothing that was not asked for.

    A batch that it holds back never reaches `EpochRun.after`, so no state counts it as received.
    """

    def __init__(self, pool: WorkerPool, agreement: Agreement) -> None:
        self._pool, self.agreement = pool, agreement
        self.run: EpochRun | None = None  # from the first `next()`
        self.held: Result | None = None  # when `next` gives None, the batch that the pass ends before
        self._is_agreeing = False

    @property
    def steps(self) -> int:
        """The batches that the trainer has received in this pass."""
        return self.run.progress.batches - self.run.start.progress.batches if self.run else 0

    @property
    def was_waiting(self) -> bool:
        source = self._pool.prefetcher or self._pool.scheduler
        return self.agreement.is_waiting if self._is_agreeing else bool(source and source.was_waiting)

    def next(self) -> Result | None:
        run, self._is_agreeing = self.run, False
        result = self.held or self._load()
        if result is None or run is None or (result.meta.is_empty if result.meta else run.needs_meta):
            return result
        self.held, self._is_agreeing, steps = result, True, self.steps
        if not self.agreement.admits(steps + 1, steps + max(1, run.batches_to_come())):
            return None
        self.held = None
        return result

    def feed(self) -> None:
        if source := self._pool.prefetcher or self._pool.scheduler:
            source.feed()

    def rest(self, most: int) -> Iterator[Result]:
        """The held result and those after it, with no agreement. One stays held if there are more."""
        for _ in range(most):
            if self.held is None or (self.held.meta is None and self.run and self.run.needs_meta):
                return
            yield self.held
            self.feed()
            self.held = self._load()

    def leave(self) -> None:
        self.agreement.leave(self.steps)

    def _load(self) -> Result | None:
        source = self._pool.prefetcher or self._pool.scheduler
        return source.next() if source else None
