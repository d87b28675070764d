"""Inside an actor: gathers an order's results, and does not let a slow task hold back those before it."""

from __future__ import annotations

import pickle
import threading
import time
from collections.abc import Callable

from stoker.engine.background import start_thread
from stoker.engine.protocol import Order, Reply, Result
from stoker.engine.remote.messages import Answer

_HOLD_SECONDS = 0.25


class Courier:
    def __init__(self) -> None:
        self.post: Callable[[bytes], object] | None = None  # to the trainer, by way of the witness
        self._open: tuple[Order, list[Result]] | None = None
        self._holding = threading.Event()
        start_thread("courier", self._post_overdue)

    def open(self, order: Order) -> None:
        self._open = (order, [])

    def hold(self, result: Result) -> None:
        assert self._open is not None
        order, results = self._open
        results.append(result)
        if len(results) < len(order.tasks) and not self._holding.is_set():
            self._holding.set()

    def close(self, *, handed_back: bool) -> Answer:
        assert self._open is not None
        (order, results), self._open = self._open, None
        return _answer(order, results, handed_back=handed_back)

    def _post_overdue(self) -> None:
        while self._holding.wait():
            self._holding.clear()
            time.sleep(_HOLD_SECONDS)
            if not self._holding.is_set():  # no result has come meanwhile
                self._post_held()

    def _post_held(self) -> None:
        order, results = self._open or (None, [])
        if order and results and self.post:
            # As bytes, or the witness would import torch to pass it on.
            self.post(pickle.dumps(_answer(order, results[:]), 5))


def _answer(order: Order, results: list[Result], *, handed_back: bool = False) -> Answer:
    return Answer(order.tasks[0][0], Reply(-1, order.round, results, handed_back), time.monotonic())
