"""The `on_error` policy for one batch."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from typing import Any

from stoker.call_context import Context, canonical
from stoker.fetch.failure import Failure, attributes_of, text_of, with_message
from stoker.fetch.recipe import BadSample, IndexTask
from stoker.order.deal import Deal
from stoker.order.permutation import Permutation

_MOST_SUBSTITUTES = 1024
_CHUNK = 8
SKIPPED = object()


class BadSamples:
    """Slots past the batch's own are its substitutes, numbered in the order in which they are tried."""

    def __init__(
        self, policy: str, task: IndexTask, indices: list[Any], context: Context, deal: Deal | None
    ) -> None:
        self._policy, self._task, self._context, self._deal = policy, task, context, deal
        self._indices = indices
        self._next_slot = len(indices)
        self._known_bad: set[bytes] = set()
        self.found: list[BadSample] = []

    def handle(self, slot: int, error: Exception, load: Callable[[int, Any], Any]) -> tuple[Any, Any]:
        """The index and the sample that take a bad sample's place; the sample is SKIPPED if none does."""
        trace = "".join(traceback.format_exception(error))
        self.found.append(BadSample(slot, Failure.of(error, "")._replace(message=text_of(error)), trace))
        self._known_bad.add(canonical(self._indices[slot]))
        if self._policy == "skip":
            return None, SKIPPED
        for index in self._substitutes(slot):
            if canonical(index) not in self._known_bad:
                self._next_slot += 1
                try:
                    return index, load(self._next_slot - 1, index)
                except Exception:
                    self._known_bad.add(canonical(index))  # it is reported in its own turn
        reason = f'on_error="replace" found no good sample to put in its place, among {len(self._known_bad)}'
        raise refusal(error, reason) from error

    def _substitutes(self, slot: int) -> Iterator[Any]:
        choices: Any = self._deal if self._deal is not None else [*self._indices, *self._task.earlier]
        order = Permutation(len(choices), int.from_bytes(self._context.digest, "little"), slot)
        shuffled = Deal(order, 0, 1, "keep")
        for begin in range(0, min(len(choices), _MOST_SUBSTITUTES), _CHUNK):
            yield from (choices[position] for position in shuffled.slice(begin, begin + _CHUNK))


def refusal(error: BaseException, reason: str) -> BaseException:
    """A bad sample's error, raised after all, with the reason."""
    return with_message(type(error), f"{text_of(error)} ({reason})", attributes_of(error))
