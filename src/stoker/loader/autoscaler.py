"""`num_workers="auto"` at work: measuring a loader's loop for the `ScalingPolicy`, and resizing.

    resize -> the new workers start -> a batch from each -> a window -> the policy's choice -> ...

All of it runs inside the trainer's `next()`, but for measuring memory, which is slow and has a thread.
"""

from __future__ import annotations

import logging
import time
import weakref
from functools import partial

from stoker.engine.capacity import Capacity
from stoker.engine.scaling_policy import ScalingPolicy, Window
from stoker.engine.scheduler import Scheduler
from stoker.fetch.messages import MOST_AUTO_WORKERS
from stoker.loader.statistics import StatsCollector
from stoker.resources import ThreadPool

logger = logging.getLogger("stoker")

_WINDOW_SECONDS, _WINDOW_TASKS = 0.2, 1.5  # a window lasts at least this long, and this many long tasks
# The start and the end of a pass that is shorter than either are much of it, so windows are whole passes.
_SHORT_PASS_SECONDS, _SHORT_PASS_TASKS = 1.0, 6
_JOIN_SECONDS, _JOIN_STARTS = 60.0, 4  # an added worker may take the first, and this many first starts
# The pause between two measurements of memory, in seconds and in multiples of the time that one takes.
_PAUSE_WITH_ROOM, _PAUSE_NEAR_LIMIT = (1.0, 100), (0.1, 10)


class _Survey:
    """The latest `Capacity` of a scheduler's workers, which is measured on a thread."""

    def __init__(self, thread: ThreadPool) -> None:
        self._thread, self._is_running, self._serial = thread, False, 0
        self._due = 0.0
        self.latest: Capacity | None = None

    def forget(self) -> None:
        """The workers are no longer those that were measured."""
        self._serial += 1
        self.latest, self._due = None, 0.0

    def keep_fresh(self, scheduler: Scheduler, count: int) -> None:
        if time.monotonic() >= self._due and not self._is_running:
            self._is_running = True
            self._thread.run(partial(self._measure, weakref.ref(scheduler), count, self._serial))

    def _measure(self, reference: weakref.ref[Scheduler], count: int, serial: int) -> None:
        started, found = time.monotonic(), None
        try:
            if (scheduler := reference()) and not scheduler.closed:
                found = scheduler.capacity()
        except Exception:  # as when Ray has been shut down; the trainer hears of that by itself
            logger.debug("The workers could not be measured.", exc_info=True)
        now = time.monotonic()
        if serial == self._serial:
            seconds, times = _PAUSE_WITH_ROOM if found and found.more > count + 1 else _PAUSE_NEAR_LIMIT
            self._due, self.latest = now + max(seconds, times * (now - started)), found or self.latest
        self._is_running = False


class Autoscaler:
    """The worker count of one loader. It outlives the workers, so that a new epoch starts with that count."""

    def __init__(self, stats: StatsCollector, thread: ThreadPool) -> None:
        self._stats, self._survey, self._policy = stats, _Survey(thread), ScalingPolicy()
        self._most = self._most_useful = MOST_AUTO_WORKERS
        self._opened: Window | None = None  # the totals when the present window began
        self._latest = Window()
        self._closes_at = 0  # the earliest batch at which it may end
        self._settled_at = 1  # the batch from which measurements are of the present count
        self._pass_opened: Window | None = None
        self._is_by_pass = False
        self._joining_since = 0.0  # in the loop's seconds
        self._first_seconds = 0.0  # until the very first batch
        stats.set_num_workers(self.count)

    @property
    def count(self) -> int:
        return self._policy.count

    def before_pass(self, tasks: int) -> None:
        """`tasks` is the most that can be under way at once, as when an epoch has no more batches."""
        self._most_useful = max(1, tasks)
        stats, totals = self._stats, self._stats.totals()
        last, self._pass_opened = self._pass_opened and totals.since(self._pass_opened), totals
        if last is None or not last.batches:
            return
        if self._is_by_pass:
            self._close_window()
        is_short = (
            last.seconds < max(_SHORT_PASS_SECONDS, _SHORT_PASS_TASKS * last.long_task)
            or last.batches < 4 * self.count
        )
        if not (is_short and self._is_by_pass):
            self._opened = None
        self._is_by_pass = is_short
        if not is_short:
            self._settled_at = stats.batches + self.count
        elif self._opened is None and stats.batches >= self._settled_at:
            self._open_window()

    def after_batch(self, scheduler: Scheduler) -> bool:
        """True if the scheduler is to be resized to `count`."""
        stats, policy, resizer = self._stats, self._policy, scheduler.resizer
        self._first_seconds = self._first_seconds or stats.loop_seconds
        if resizer.was_refused:
            self._give_up(resizer.wanted)
        elif resizer.is_busy:
            self._settled_at, self._opened = stats.batches + self.count, None
            patience = max(_JOIN_SECONDS, _JOIN_STARTS * self._first_seconds)
            if stats.loop_seconds - self._joining_since > patience:
                self._give_up(resizer.started)
        elif stats.batches >= self._settled_at and resizer.wanted == self.count:
            self._survey.keep_fresh(scheduler, self.count)
            if (capacity := self._survey.latest) and capacity.more < 0 and self.count > 1:
                policy.limit_to(self._most_within(capacity))
                self._count_changed()
            elif self._is_by_pass:
                pass
            elif self._opened is None:
                self._open_window()
            elif stats.batches >= self._closes_at:
                self._close_window()
        if is_due := resizer.wanted != self.count or resizer.was_refused:
            self._joining_since = stats.loop_seconds
        return is_due

    def _open_window(self) -> None:
        self._opened = self._stats.totals()
        self._closes_at = self._stats.batches + self._policy.least_batches()

    def _close_window(self) -> None:
        stats, opened, capacity, count = self._stats, self._opened, self._survey.latest, self.count
        if opened is None or stats.loop_seconds - opened.seconds < _WINDOW_SECONDS:
            return
        window = stats.totals().since(opened)
        if self._latest.tasks and not window.tasks:  # the workers have loaded so far ahead that they rest
            window = window.with_tasks_of(self._latest)
        if capacity is None or stats.batches < self._closes_at or not window.tasks:
            return
        if window.seconds < _WINDOW_TASKS * window.long_task and not self._is_by_pass:
            return
        self._latest = window
        self._policy.observe(window, capacity.cores, self._most_within(capacity))
        self._open_window()
        if self.count != count:
            self._count_changed()

    def _most_within(self, capacity: Capacity) -> int:
        """Growth takes only half of the room at a time, since workers may yet grow too."""
        more = min(capacity.more, MOST_AUTO_WORKERS)
        fitting = self.count + int(max(1, more / 2) if more >= 1 else more // 1)
        return min(self._most, self._most_useful, fitting)

    def _give_up(self, most: int) -> None:
        """The system did not start another worker, so it is not asked again."""
        self._most = most
        self._policy.limit_to(most)
        self._count_changed()

    def _count_changed(self) -> None:
        self._opened, self._settled_at = None, self._stats.batches + self.count
        self._survey.forget()
        self._stats.set_num_workers(self.count)
