"""How long a device works on batches, and how long the consumer's stream waits for them.

    side stream:        started --copy--> copied --transform--> ready
    consumer's stream:  ... the step before --> asked --wait--> ready

The host only queues this work, so its clock says nothing. The events are read at a later batch, once the
device has passed them. Nobody waits for one.
"""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

from stoker.device.streams import Streams
from stoker.diagnostics.counters import DeviceCounters

_MOST_UNREAD = 1024  # a host that is further ahead of its device leaves batches uncounted


class Marks(NamedTuple):
    """The events of one batch on the side stream. Work that was not done begins and ends at one event."""

    started: Any
    copied: Any
    ready: Any


class EventTimer:
    """Adds the times of received batches to a device stage's counters. Any thread may use it."""

    def __init__(self, streams: Streams, counters: DeviceCounters) -> None:
        self._streams, self._counters = streams, counters
        self._unread: deque[tuple[Marks, Any]] = deque(maxlen=_MOST_UNREAD)

    def before_wait(self, marks: Marks) -> None:
        """The current stream is about to wait for this batch."""
        self._read_finished()
        self._unread.append((marks, self._streams.record()))

    def _read_finished(self) -> None:
        streams, counters = self._streams, self._counters
        while True:
            try:
                marks, asked = self._unread.popleft()
            except IndexError:
                return
            if not (streams.has_passed(marks.ready) and streams.has_passed(asked)):
                self._unread.appendleft((marks, asked))
                return
            counters.copy_seconds += streams.seconds_between(marks.started, marks.copied)
            counters.transform_seconds += streams.seconds_between(marks.copied, marks.ready)
            counters.wait_seconds += streams.seconds_between(asked, marks.ready)
