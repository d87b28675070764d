"""`monitor=`: the option itself, and the thread that samples a loader's processes into its folder."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import logging
import math
import numbers
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from stoker.diagnostics.logs import FORMAT_VERSION, TRAINER_COLUMNS, WORKER_COLUMNS, LogFile, Row, file_prefix
from stoker.diagnostics.resources import Probe, Reading
from stoker.diagnostics.trace import Trace
from stoker.interrupts import Bell
from stoker.resources import Finalizer, join, start_thread

logger = logging.getLogger("stoker")

# CPU seconds that a round may spend on private memory. Large processes take turns within it.
_SHARING_BUDGET = 0.05
# `unwatch` runs on the trainer's thread, so it repeats a fresh reading of private memory, and takes
# a new one only of a small process.
_FRESH_SECONDS = 1.0
_SMALL_PROCESS_BYTES = 2**30
# These keep a file from being opened, so none of its rows were written, and a later flush can try again.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_MOST_ROWS_KEPT = 2000


@dataclasses.dataclass(frozen=True)
class Monitor:
    """The settings for logging the CPU, memory and I/O of the trainer and each worker, for `stoker report`.

    Args:
        folder: Where the logs go. It is made if need be, and earlier logs in it are appended to.
        interval: Seconds between samples.
        flush_interval: Seconds between writes to the disk.
        trace: Also write a timeline of the first batches, which Perfetto opens.

    Example:
        monitor = stoker.Monitor("logs", interval=1, trace=True)
        loader = stoker.DataLoader(dataset, batch_size=32, num_workers=4, monitor=monitor)
    """

    folder: str | os.PathLike[str]
    interval: float = 5
    flush_interval: float = 10
    trace: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.folder, (str, os.PathLike)):
            raise TypeError(f"monitor must be a folder, as a str or a path, not {self.folder!r}")
        if not os.fspath(self.folder) or "\0" in os.fspath(self.folder):
            raise ValueError(f"a monitor's folder must name a folder, not {self.folder!r}")
        if not isinstance(self.trace, bool):
            raise TypeError(f"trace must be True or False, not {self.trace!r}")
        # Absolute, because the trainer may change directory and a remote worker starts in another.
        object.__setattr__(self, "folder", Path(os.path.expanduser(self.folder)).absolute())
        for name in ("interval", "flush_interval"):
            object.__setattr__(self, name, _seconds(name, getattr(self, name)))

    @classmethod
    def of(cls, value: Monitor | str | os.PathLike[str]) -> Monitor:
        return value if isinstance(value, Monitor) else cls(value)


def _seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number of seconds, not {value!r}")
    return float(value)


@dataclasses.dataclass
class _Watched:
    """A process or thread that is being sampled, with its latest reading of private memory."""

    file: LogFile
    probe: Probe
    counters: Callable[[], Mapping[str, float]] = dict  # the loader's, which only the trainer has
    started: bool = False
    ended: bool = False
    sharing: Reading = dataclasses.field(default_factory=dict)
    sharing_read_at: float = -math.inf

    def cheap_sharing(self, rss_bytes: float) -> Reading:
        if time.monotonic() - self.sharing_read_at < _FRESH_SECONDS:
            return self.sharing
        return self.probe.read_sharing() if rss_bytes < _SMALL_PROCESS_BYTES else {}


class Recording:
    """One loader's logs. Nothing here raises into training: the first failure is logged, and no other.

    Only the sampling thread touches the disk. Other threads reach it through a deque and a Bell,
    which take no lock, so a finalizer may call any method on any thread.
    """

    def __init__(
        self,
        monitor: Monitor,
        rank: int,
        trainer_columns: Callable[[], Mapping[str, float]] | None,
        *,
        loader_id: int | None = None,
    ) -> None:
        """Without `trainer_columns` this process is not logged, only those that it watches."""
        # Tells apart loaders that share a file. Nine digits survive a spreadsheet.
        self.loader_id = random.SystemRandom().randrange(10**8, 10**9) if loader_id is None else loader_id
        self.monitor, self.rank = monitor, rank
        self.tracing = monitor.trace
        self._owner = os.getpid()
        self._watched: dict[tuple[int | None, int, int | None], _Watched] = {}
        self._rows: deque[tuple[LogFile, Row]] = deque()
        self._wake = Bell()
        self._closing = False
        self._warned = False
        self._trace: Trace | None = None
        if monitor.trace:
            name = f"trace-{time.strftime('%Y%m%d-%H%M%S')}-{self.loader_id}.json"
            self._trace = Trace(self._path(name), file_prefix(rank))
        if trainer_columns is not None:
            file = LogFile(self._path("trainer.csv"), TRAINER_COLUMNS)
            trainer = _Watched(file, Probe(self._owner), trainer_columns)
            self._watched[None, self._owner, None] = trainer
            with self._never_raising():
                self._sample(trainer, None)  # here and now, so that the counters are seen at their start
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()  # never waited for
        self._start_sampling()

    def span(self, track: str, name: str, start: float, seconds: float) -> None:
        """Add an event to the trace. `start` is a reading of `time.monotonic`."""
        if self._trace is not None:
            self._trace.add(track, name, start, seconds)

    def watch(self, worker: int, pid: int, thread_id: int | None = None) -> None:
        if self._is_open():
            with self._never_raising():
                file = LogFile(self._path(f"worker{worker}.csv"), WORKER_COLUMNS)
                self._watched[worker, pid, thread_id] = _Watched(file, Probe(pid, thread_id))
                self._wake.ring()
            self._start_sampling()

    def unwatch(self, worker: int, pid: int, thread_id: int | None = None) -> None:
        """Take a last sample, just before a worker is stopped or just after it died, and start a flush."""
        if self._is_open() and (watched := self._watched.pop((worker, pid, thread_id), None)):
            with self._never_raising():
                self._sample(watched, None, last=True)
            self._wake.ring()

    def close(self, timeout: float | None = 5.0) -> bool:
        """Take last samples and write everything. True if that was done in time."""
        if os.getpid() != self._owner:
            return True
        self._closing = True
        self._wake.ring()
        return self._thread is None or join(self._thread, timeout)

    def _start_sampling(self) -> None:
        """Each new worker tries again, if no thread could be had before."""
        with self._never_raising():
            if self._thread is None and self._starting.acquire(blocking=False):
                try:
                    self._thread = self._thread or start_thread("monitor", self._run)
                    # For the exit: until then the thread holds this object.
                    self._finalizer = Finalizer(self.close)
                finally:
                    self._starting.release()

    def _path(self, name: str) -> Path:
        return Path(self.monitor.folder, f"{file_prefix(self.rank)}-{name}")

    def _is_open(self) -> bool:
        return not self._closing and os.getpid() == self._owner

    def _run(self) -> None:
        sample_at = time.monotonic() + self.monitor.interval
        flush_at = time.monotonic()
        while not self._closing:
            woken = self._wake.wait(min(max(min(sample_at, flush_at) - time.monotonic(), 0), 86_400))
            now = time.monotonic()
            is_due = now >= sample_at
            flushes = woken or now >= flush_at or self.monitor.flush_interval <= self.monitor.interval
            sample_at = now + self.monitor.interval if is_due else sample_at
            flush_at = now + self.monitor.flush_interval if flushes else flush_at
            with self._never_raising():
                self._sample_round(only_new=not is_due)
                if flushes:
                    self._flush()
        self._sample_round(last=True)
        self._flush()

    def _sample_round(self, *, only_new: bool = False, last: bool = False) -> None:
        deadline = time.thread_time() + _SHARING_BUDGET
        sharing: dict[int, Reading] = {}  # by process: its threads need only one reading
        for watched in sorted(self._watched.copy().values(), key=lambda each: each.sharing_read_at):
            if watched.ended or (only_new and watched.started):
                continue
            with self._never_raising():
                probe = watched.probe
                if probe.pid not in sharing and time.thread_time() < deadline:
                    sharing[probe.pid] = probe.read_sharing()
                if probe.pid in sharing:
                    watched.sharing, watched.sharing_read_at = sharing[probe.pid], time.monotonic()
                self._sample(watched, sharing.get(probe.pid, {}), last=last)

    def _sample(self, watched: _Watched, sharing: Reading | None, *, last: bool = False) -> None:
        """Queue a row. With `sharing=None`, private memory is read here if that is cheap."""
        probe = watched.probe
        reading: Reading | None = {}  # if it cannot be read now, the row still shows that it lives
        with self._never_raising():
            reading = probe.read()
        if watched.ended:
            return
        event = "gone" if reading is None else "stop" if last else "sample" if watched.started else "start"
        watched.started, watched.ended = True, last or reading is None
        if not reading:
            reading, sharing = {"time": time.time()}, {}
        elif sharing is None:
            sharing = watched.cheap_sharing(float(reading["rss_bytes"]))
        row = {**reading, **sharing, "thread_id": probe.thread_id or 0, "event": event}
        row.update(version=FORMAT_VERSION, loader_id=self.loader_id, pid=probe.pid)
        with self._never_raising():
            row.update(watched.counters())
        self._rows.append((watched.file, row))

    def _flush(self) -> None:
        by_file: dict[LogFile, list[Row]] = {}
        for _ in range(len(self._rows)):
            file, row = self._rows.popleft()
            by_file.setdefault(file, []).append(row)
        for file, rows in by_file.items():
            with self._never_raising():  # rows that cannot be written are dropped, so memory is bounded
                try:
                    file.append(rows)
                except OSError as error:
                    if error.errno in _SHORTAGES and len(self._rows) + len(rows) <= _MOST_ROWS_KEPT:
                        self._rows.extendleft((file, row) for row in reversed(rows))
                    raise
        if self._trace is not None:
            with self._never_raising():
                self._trace.flush()

    @contextlib.contextmanager
    def _never_raising(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                self._warned = True
                logger.warning(
                    "The monitor cannot log to %s (%s: %s). Training goes on, and the logs may have gaps.",
                    self.monitor.folder,
                    type(error).__name__,
                    error,
                )
