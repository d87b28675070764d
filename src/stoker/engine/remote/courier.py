"""Inside an actor: gathers an order's results, and does not let a slow task hold back those before it."""

from __future__ import annotations

import pickle
import threading
import time
from collections.abc import Callable

from stoker.engine.background import start_thread
from stoker.engine.protocol import Order, Result
from stoker.engine.remote.messages import Answer

_HOLD_SECONDS = 0.25


class Courier:
    def __init__(self) -> None:
        self.post: Callable[[bytes], object] | None = None  # to the trainer, by way of the witness
        self._answer: Answer | None = None
        self._expected = 0
        self._holding = threading.Event()
        start_thread("courier", self._post_overdue)

    def open(self, order: Order) -> None:
        self._answer = Answer(order.tasks[0][0], order.round, [], False, 0.0)
        self._expected = len(order.tasks)

    def hold(self, result: Result) -> None:
        assert self._answer is not None
        self._answer.results.append(result)
        self._expected -= 1
        if self._expected and not self._holding.is_set():
            self._holding.set()

    def close(self, *, handed_back: bool) -> Answer:
        answer, self._answer = self._answer, None
        assert answer is not None
        return answer._replace(handed_back=handed_back, clock=time.monotonic())

    def _post_overdue(self) -> None:
        while self._holding.wait():
            self._holding.clear()
            before = self._held()
            time.sleep(_HOLD_SECONDS)
            answer, is_stalled = self._answer, self._held() == before
            if answer and answer.results and is_stalled and self.post:
                # As bytes, or the witness would import torch to pass it on.
                self.post(pickle.dumps(answer._replace(results=answer.results[:], clock=time.monotonic()), 5))
            del answer

    def _held(self) -> tuple[int, int] | None:
        answer = self._answer
        return answer and (answer.first_ticket, len(answer.results))
