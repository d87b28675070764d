"""`num_workers="auto"` at work: measuring a loader's loop for the `ScalingPolicy`, and resizing.

    resize -> the new workers start -> a batch from each -> a window -> the policy's choice -> ...

All of it runs inside the trainer's `next()`, but for measuring memory, which is slow and has a thread.
"""

from __future__ import annotations

import logging
import math
import time
import weakref
from functools import partial

from stoker.engine import capacity
from stoker.engine.capacity import Capacity
from stoker.engine.scaling_policy import ScalingPolicy
from stoker.engine.scheduler import Scheduler
from stoker.engine.window import Window
from stoker.fetch.messages import MOST_AUTO_WORKERS
from stoker.loader.statistics import StatsCollector
from stoker.resources import ThreadPool

logger = logging.getLogger("stoker")

_WINDOW_SECONDS, _WINDOW_TASKS = 0.2, 1.5  # a window lasts at least this long, and this many long tasks
# The start and the end of a pass that is shorter than either are much of it, so windows are whole passes.
_SHORT_PASS_SECONDS, _SHORT_PASS_TASKS = 1.0, 6
_PAUSE_SECONDS = 1e-3  # between two calls of `after_batch`, at least
_JOIN_SECONDS, _JOIN_STARTS = 60.0, 4  # an added worker's time to start: seconds, or times the first's
# The pause between two measurements of memory, in seconds and in multiples of the time that one takes.
_PAUSE_WITH_ROOM, _PAUSE_NEAR_LIMIT = (1.0, 100), (0.1, 10)


class _Survey:
    """The latest `Capacity` of a scheduler's workers, which is measured on a thread."""

    def __init__(self, thread: ThreadPool) -> None:
        self._thread, self._is_running, self._serial = thread, False, 0
        self._due = 0.0
        self.latest: Capacity | None = None
        self.worker_bytes = 0  # as last measured, of whichever workers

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
        now, self.worker_bytes = time.monotonic(), found.worker_bytes if found else self.worker_bytes
        if serial == self._serial:
            seconds, times = _PAUSE_WITH_ROOM if found and found.more > count + 1 else _PAUSE_NEAR_LIMIT
            self._due, self.latest = now + max(seconds, times * (now - started)), found or self.latest
        self._is_running = False


class Autoscaler:
    """The worker count of one loader. It outlives the workers, so that a new epoch starts with that count."""

    def __init__(self, stats: StatsCollector, thread: ThreadPool, count: int = 1) -> None:
        self._stats, self._survey, self._policy = stats, _Survey(thread), ScalingPolicy(count)
        self._most = self._most_useful = MOST_AUTO_WORKERS
        self._opened: Window | None = None  # the totals when the present window began
        self._latest = Window()  # the window before it
        self._closes_at = 0  # the earliest batch at which it may end
        self._settled_at = 1  # the batch from which measurements are of the present count
        self._pass_opened = Window()
        self._uses_whole_passes = False  # windows open and close only between passes
        self._joining_since = 0.0  # in the loop's seconds
        self.due_at = 0.0  # `after_batch` may be left out until then, so that cheap batches pay little
        self._first_seconds = 0.0  # until the very first batch
        stats.set_num_workers(self.count)

    @property
    def count(self) -> int:
        return self._policy.count

    def before_pass(self, tasks: int, *, starts_processes: bool) -> None:
        """`tasks` is the most that can be under way at once, as when an epoch has no more batches."""
        stats, survey, self._most_useful = self._stats, self._survey, max(1, tasks)
        if starts_processes and survey.worker_bytes:  # the trainer or another loader may have taken the room
            survey.latest = capacity.before_start(self.count, survey.worker_bytes)
            self._shrink_if_short_of_memory()
        has_run, is_short = stats.batches > self._pass_opened.batches, self._is_pass_short()
        self._pass_opened = stats.totals()
        if not has_run:
            return
        if self._uses_whole_passes and is_short:
            self._close_window()
        else:
            self._opened, self._uses_whole_passes = None, is_short
        if not is_short:
            self._settled_at = stats.batches + self.count
        elif self._opened is None and stats.batches >= self._settled_at:
            self._open_window()

    def after_batch(self, scheduler: Scheduler) -> bool:
        """True if the scheduler is to be resized to `count`."""
        stats, resizer, self.due_at = self._stats, scheduler.resizer, time.monotonic() + _PAUSE_SECONDS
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
            if not self._shrink_if_short_of_memory():
                self._measure()
        if is_due := resizer.wanted != self.count or resizer.was_refused:
            self._joining_since = stats.loop_seconds
        return is_due

    def _is_pass_short(self) -> bool:
        so_far = self._stats.totals().since(self._pass_opened)
        least_seconds = max(_SHORT_PASS_SECONDS, _SHORT_PASS_TASKS * so_far.long_task)
        return so_far.seconds < least_seconds or so_far.batches < _SHORT_PASS_TASKS * self.count

    def _measure(self) -> None:
        if self._uses_whole_passes:
            seconds = self._stats.loop_seconds - self._pass_opened.seconds
            # The last pass was short and this one is not, as after a single `next(iter(loader))`.
            if seconds > _SHORT_PASS_SECONDS and not self._is_pass_short():
                self._uses_whole_passes = False
                self._open_window()
        elif self._opened is None:
            self._open_window()
        elif self._stats.batches >= self._closes_at:
            self._close_window()

    def _open_window(self) -> None:
        self._opened = self._stats.totals()
        self._closes_at = self._stats.batches + self._policy.least_batches()

    def _close_window(self) -> None:
        """Unless it is too short, or the workers' memory is not known yet."""
        stats, opened, room, count = self._stats, self._opened, self._survey.latest, self.count
        if opened is None or room is None or stats.loop_seconds - opened.seconds < _WINDOW_SECONDS:
            return
        window = stats.totals().since(opened)
        if self._latest.tasks and not window.tasks:  # the workers have loaded so far ahead that they rest
            window = window.with_tasks_of(self._latest)
        is_brief = window.seconds < _WINDOW_TASKS * window.long_task and not self._uses_whole_passes
        if is_brief or stats.batches < self._closes_at or not window.tasks:
            return
        # Only half of the room at a time, since workers may yet grow.
        more = max(1, int(min(room.more / 2, MOST_AUTO_WORKERS))) if room.more >= 1 else 0
        self._policy.observe(window, room.cores, min(self._most, self._most_useful, count + more))
        self._latest = window
        self._open_window()
        if self.count != count:
            self._count_changed()

    def _shrink_if_short_of_memory(self) -> bool:
        room = self._survey.latest
        if room is None or room.more >= 0 or self.count == 1:
            return False
        self._policy.limit_to(self.count + math.floor(room.more))
        self._count_changed()
        return True

    def _give_up(self, most: int) -> None:
        """The system did not start another worker, so it is not asked again."""
        self._most = most
        self._policy.limit_to(most)
        self._count_changed()

    def _count_changed(self) -> None:
        self._opened, self._settled_at = None, self._stats.batches + self.count
        self._survey.forget()
        self._stats.set_num_workers(self.count)
