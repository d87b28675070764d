"""The iterator of one pass."""

from __future__ import annotations

from multiprocessing.util import Finalize
from typing import Any

from stoker.errors import StokerError
from stoker.pipeline.passes import STOP_SECONDS, Passes

EXIT_PRIORITY = 20  # before the engine stops its threads and workers


class PipelineIterator:
    """Dropping it ends the pass."""

    def __init__(self, passes: Passes, owner: object) -> None:
        self._passes, self._number = passes, passes.number
        self._owner = owner  # dropping the pipeline would end the pass too
        self._has_ended = False
        Finalize(self, _stop, (passes, passes.number, STOP_SECONDS), exitpriority=EXIT_PRIORITY)

    def __iter__(self) -> PipelineIterator:
        return self

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        try:
            if self._number != self._passes.number:
                raise StokerError("A pipeline runs one pass at a time, and a later iter() ended this one.")
            return self._passes.next()
        except BaseException:
            self._has_ended = True
            raise

    def close(self, timeout: float | None = 5.0) -> bool:
        """End this pass; True if all of it has stopped."""
        self._has_ended = True
        return _stop(self._passes, self._number, timeout)

    def interrupt(self) -> None:
        """From another thread: have a waiting `next()` return."""
        _stop(self._passes, self._number, 0)


def _stop(passes: Passes, number: int, timeout: float | None) -> bool:
    return passes.number != number or passes.stop(timeout)
