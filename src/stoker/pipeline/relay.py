"""Reading a source on the consumer's thread for stages on other threads, where no other may touch it.

    consumer's thread:  source -> Feed                             Relay -> later stages -> your loop
    other threads:                  '-> the stages up to the last that has a thread -^

The consumer reads the source inside its own `next()`: before it takes an item, and while it waits for one.
A stage that `is_tied` takes the source's place for the stages after it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from stoker.interrupts import Bell
from stoker.pipeline.stage import Item, Items, StageContext, StageCounters, Stopped, attempt
from stoker.pipeline.threaded import Prefetcher, with_values

if TYPE_CHECKING:
    from stoker.device.stage import DeviceStage


class Feed:
    """The source's items as an iterator for another thread. Only `fill` reads the source.

    What is on `device` is handed from the consumer's stream to that thread's.
    """

    def __init__(self, source: Items, context: StageContext, device: DeviceStage | None) -> None:
        self._source = _outcomes(with_values(device.adopt, source) if device else source)
        self._device, self._depth = device, 2 * context.items_per_output
        self._reads: deque[tuple[Item, Exception | None]] = deque()
        self._has_read = Bell()
        self._has_ended = self._is_stopped = False
        self.on_room: Callable[[], None] = lambda: None
        context.current.parts.append(self)

    def has_room(self) -> bool:
        return len(self._reads) < self._depth and not self._has_ended

    def fill(self) -> None:
        for _ in range(self._depth):  # and no more, since an item may be ready by then
            if not self.has_room():
                return
            self._reads.append(outcome := next(self._source))
            self._has_ended |= outcome[1] is not None
            self._has_read.ring()

    def __iter__(self) -> Feed:
        return self

    def __next__(self) -> Item:
        reads = self._reads
        while not (reads or self._is_stopped):
            self._has_read.wait()
        if self._is_stopped:
            raise Stopped
        item, error = reads.popleft()
        if error is not None:
            raise error
        self.on_room()
        return (self._device.receive(item[0]), *item[1:]) if self._device else item

    def start(self) -> None:
        pass

    def interrupt(self) -> None:
        self._has_ended = self._is_stopped = True
        self._reads = deque()
        self._has_read.ring()

    def close(self, timeout: float | None) -> bool:
        self.interrupt()
        return True


def _outcomes(source: Items) -> Iterator[tuple[Item, Exception | None]]:
    """A generator, so that an error's traceback does not lead to the consumer's frames and keep the pass."""
    while True:
        yield attempt(next, source)


class Relay(Prefetcher):
    """Waits for the earlier stages on a thread, which leaves the consumer free to fill their feed."""

    def __init__(
        self, feed: Feed, upstream: Iterator[Any], depth: int, context: StageContext, counters: StageCounters
    ) -> None:
        super().__init__(upstream, depth, context, counters)
        self._feed = feed

    def start(self) -> None:
        super().start()
        assert self.reader
        self._feed.on_room = self.reader.wake

    def __next__(self) -> Any:
        feed, reader = self._feed, self.reader
        assert reader
        reader.is_waiting = False
        feed.fill()
        while not reader.wait(None, unless=feed.has_room):
            feed.fill()
        return super().__next__()
