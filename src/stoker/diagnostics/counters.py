"""Running totals, cheap enough to be always on."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import floor, log2
from typing import Any

from stoker.diagnostics.findings import format_seconds, printable

SLOWEST = 10
LONG_SECONDS = 0.05  # every sample this slow is reported; a shorter delay may be the operating system's doing
_CHANGES_KEPT = 1000
_TICK = 1e-7
_BINS_AN_OCTAVE = 8  # so a percentile is within 5%
_BINS = 64 * _BINS_AN_OCTAVE


@dataclass(frozen=True)
class Slow:
    """A slow sample. With `is_batch` its batch was timed as a whole, and `index` has all of its indices."""

    index: Any
    seconds: float
    is_batch: bool = False
    place: str = ""  # what the index counts in, if not the dataset: a worker's stream, or a stage
    is_first: bool = False  # a worker's first, which pays for imports and for opening files

    @property
    def name(self) -> str:
        place = f" of {self.place}" if self.place else ""
        if not self.is_batch:
            return printable(f"index {self.index!r:.80}{place}")
        shown = ", ".join(f"{index!r:.40}" for index in self.index[:3])
        more = f" and {len(self.index) - 3} more" if len(self.index) > 3 else ""
        return printable(f"the batch of indices {shown}{more}{place}")

    def __str__(self) -> str:
        return f"{self.name}: {format_seconds(self.seconds)}" + (" (timed as a batch)" * self.is_batch)


class Slowest:
    """Each sample counts once, with its worst time. One thread adds, and any may read `entries`."""

    def __init__(self) -> None:
        self.entries: tuple[Slow, ...] = ()
        self.floor = 0.0  # anything quicker need not be offered
        self._by_name: dict[str, Slow] = {}

    def add(self, slow: Slow) -> None:
        name = f"{slow.index[:3] if slow.is_batch else slow.index!r} {slow.place}"
        if slow.seconds >= self._by_name.get(name, slow).seconds:
            self._by_name[name] = slow
            self._by_name = dict(sorted(self._by_name.items(), key=lambda pair: -pair[1].seconds)[:SLOWEST])
            self.entries = tuple(self._by_name.values())
            self.floor = self.entries[-1].seconds if len(self.entries) == SLOWEST else 0.0


class LongSamples:
    """The count and time of the samples that took `LONG_SECONDS`, by octave of a sample's seconds."""

    def __init__(self) -> None:
        self._octaves: dict[int, tuple[int, float]] = {}

    def add(self, seconds: float, count: int) -> None:
        """`count` samples were timed together."""
        octave = floor(log2(seconds / count))
        samples, total = self._octaves.get(octave, (0, 0.0))
        self._octaves[octave] = samples + count, total + seconds

    def tails(self) -> Iterator[tuple[float, int, float]]:
        """Each octave's mean, with the count and time of it and all slower ones. The longest tail first."""
        octaves = [totals for _, totals in sorted(self._octaves.copy().items())]
        for place, (count, seconds) in enumerate(octaves):
            tail = octaves[place:]
            yield seconds / count, sum(each[0] for each in tail), sum(each[1] for each in tail)


class WorkerCounters:
    """What a scheduler knows about its workers, over all of its passes."""

    def __init__(self) -> None:
        self.busy_seconds: defaultdict[int, float] = defaultdict(float)
        self.tasks = 0.0  # whose results have arrived; a `StagedPlan` counts each as its share of a batch
        self.task_seconds_squared = 0.0  # summed over those
        self.buffered_bytes = 0
        self.restarts = 0
        self.span: Callable[[str, str, float, float], None] | None = None  # takes trace events


class WorkerCounts:
    """The number of a loader's workers over the seconds of its loop. They are numbered from 0."""

    def __init__(self) -> None:
        self.count = 0
        self.history: deque[tuple[float, int]] = deque(maxlen=_CHANGES_KEPT)
        self._lived: defaultdict[int, float] = defaultdict(float)  # by number, until the latest change

    def set(self, count: int, seconds: float) -> None:
        if count != self.count or not self.history:
            self._lived.update(enumerate(self.lives(seconds)))
            self.count = count
            self.history.append((seconds, count))

    def lives(self, seconds: float) -> list[float]:
        """For each present worker, how long one with its number has existed."""
        since, count = self.history[-1] if self.history else (0.0, 0)
        return [self._lived.get(number, 0.0) + seconds - since for number in range(count)]


@dataclass
class DeviceCounters:
    """A device stage's totals for the batches received, by the device's clock if it has streams."""

    copy_seconds: float = 0.0
    transform_seconds: float = 0.0
    wait_seconds: float = 0.0  # the consumer's stream had nothing to do but wait for a batch

    @property
    def seconds(self) -> float:
        return self.copy_seconds + self.transform_seconds


class ConsumerCounters:
    """The loop as its consumer lives it. Time between passes is not part of the loop."""

    def __init__(self) -> None:
        self.batches = 0
        self.samples = 0
        self.errors = 0
        self.wait_seconds = 0.0
        self.start_seconds = 0.0  # the part of that until each pass's first batch
        self.loop_seconds = 0.0
        self.waiting_since: float | None = None  # set by the consumer, while it is inside next()
        self._waits = [0] * _BINS
        self._last_return: float | None = None

    def pass_started(self) -> None:
        self._last_return = None

    def waited(self, started: float, ended: float) -> None:
        seconds, self.waiting_since = ended - started, None
        if self._last_return is None:
            self.start_seconds += seconds
            self._last_return = started
        self.loop_seconds += ended - self._last_return
        self.wait_seconds += seconds
        self._waits[int(log2(seconds / _TICK + 1) * _BINS_AN_OCTAVE)] += 1
        self._last_return = ended

    def opened(self, seconds: float) -> None:
        """`iter()` took this long. It is waiting too, but not for one batch."""
        self.loop_seconds += seconds
        self.start_seconds += seconds
        self.wait_seconds += seconds

    def so_far(self) -> dict[str, float]:
        """For the log, with the present wait, so that a stall shows while it lasts."""
        waited, looped, since = self.wait_seconds, self.loop_seconds, self.waiting_since
        present = 0.0 if since is None else time.monotonic() - since
        return {"wait_seconds": waited + present, "loop_seconds": looped + present}

    def wait_percentile(self, percent: float) -> float:
        waits = self._waits.copy()
        left = sum(waits) * percent / 100
        for number, count in enumerate(waits):
            left -= count
            if count and left <= 0:
                return float(2 ** ((number + 0.5) / _BINS_AN_OCTAVE) - 1) * _TICK
        return 0.0
