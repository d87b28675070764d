"""What the workers of a parallel `map` run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.call_context import Context
from stoker.fetch.job import Outcome, Seat
from stoker.order.generators import seed_all
from stoker.pipeline.stage import call_in


@dataclass
class MapJob:
    function: Callable[[Any], Any]
    key: tuple[int, int, int]

    def open(self, seat: Seat) -> _Runner:
        return _Runner(self, seat)


class _Runner:
    def __init__(self, job: MapJob, seat: Seat) -> None:
        self._job, self._seat = job, seat

    def begin(self, setup: Any) -> None:
        pass

    def expect(self, payloads: Sequence[Any]) -> None:
        pass

    def run(self, payload: Any, deaths: int) -> Outcome:
        (value, number), key, seat = payload, self._job.key, self._seat
        context = Context((*key, number), key[1], number, seat.worker_id, seat.num_workers)
        if seat.own_process:
            seed_all(context.digest)
        try:
            return Outcome(call_in(context, self._job.function, (value,)))
        except BaseException as error:  # raised from here, SystemExit would count as the worker's death
            # On a thread the consumer gets the very exception, as it does without workers.
            return Outcome(error=error, where=f"item {number}" if seat.own_process else "")

    def close(self) -> None:
        pass
