"""Choosing the number of workers from measurements. It reads no clock and starts nothing.

Each count that is tried keeps its latest measurements. The choice is the smallest count that is as good as
any other. Larger ones are tried while the trainer waits, and smaller ones while workers are idle. A count
that has been tried is not tried again until the work changes, so the choice does not oscillate.
"""

from __future__ import annotations

import math
import statistics
from collections import deque

from stoker.engine.window import Window, total

_WAITING = 0.02  # of the loop; less is not worth a worker
_AS_GOOD, _NOISE = 0.97, 0.08  # of another count's rate, less the second for what one window may be off
_SLACK = 0.03  # the present count is left for a larger one only if it falls short by this much more
_CLEARLY_WORSE = 0.82  # of a larger count's rate, which one window is enough to show
_BUSY = 0.7  # below this share of their time, more workers would only be idle too
_PRODUCTIVE = 0.5  # of a batch's cost, the least that it has had; below this, more workers only queue
_SPARE_WORKER = 0.2  # so that two workers that only compute fit on two cores, with some error
_MOST_RESERVE = 1.0  # idle workers for each busy one, where a few samples are slow
_HEADROOM = 1.1  # on the count that would just keep up
_SURPLUS = 1.3  # workers for each that is needed, beyond which some are given back
_MOST_GROWTH = 4
_CHANGE = 1.6  # by this factor in a batch's cost or in the trainer's step, the work is other work
_KEPT, _RECENT, _TO_SHRINK = 16, 4, 3  # windows
_FIRST_RETRY_SECONDS = 60.0  # until other counts are tried again; it doubles each time
_ERROR, _MOST_TASKS = 0.15, 200  # a window has tasks enough for this error of their mean cost


class _Trial:
    """The measurements of one count."""

    def __init__(self, window: Window) -> None:
        self.windows = deque([window], _KEPT)
        self.first = self.total = window  # a slow drift shows against the first few

    def add(self, window: Window) -> None:
        is_young = len(self.windows) < _RECENT
        self.windows.append(window)
        self.total = total(self.windows)
        self.first = self.total if is_young else self.first

    @property
    def recent(self) -> list[Window]:
        return list(self.windows)[-_RECENT:]

    @property
    def waiting(self) -> float:
        """The median, so that one hiccup buys no worker."""
        return statistics.median_low(window.waited / window.seconds for window in self.recent)

    def is_as_good_as(self, other: _Trial, slack: float = 0.0) -> bool:
        if self.waiting <= _WAITING or self.total.rate > (1 + _NOISE) * other.total.rate * max(1, 1 - slack):
            return True
        share = _AS_GOOD - slack - _NOISE / math.sqrt(min(len(self.windows), len(other.windows)))
        return self.total.rate >= share * other.total.rate and other.waiting >= self.waiting / 2


class ScalingPolicy:
    """The number of workers of one loader, from epoch to epoch. It begins with `count`."""

    def __init__(self, count: int = 1) -> None:
        self.count = count
        self._trials: dict[int, _Trial] = {}
        self._odd: Window | None = None  # unlike those before it: a hiccup, unless the next is too
        self._retry_seconds, self._steady_seconds = _FIRST_RETRY_SECONDS, 0.0
        self._cores_a_worker = 1.0  # as last measured; a worker's first batch never is
        self._windows_here = 0  # since the latest step
        self._returns = 0  # to a known count. Noise causes some, so each doubles the evidence needed.

    def least_batches(self) -> int:
        """For a window. Uneven costs need more."""
        variation = trial.total.variation if (trial := self._trials.get(self.count)) else 0.0
        return max(2 * self.count, min(math.ceil((variation / _ERROR) ** 2), _MOST_TASKS))

    def limit_to(self, most: int) -> None:
        """Where there is room again, it grows as if the larger counts had never been tried."""
        if (most := max(1, most)) < self.count:
            self._trials = {count: each for count, each in self._trials.items() if count < most}
            self._move_to(most)

    def observe(self, window: Window, cores: float, most: int) -> None:
        """Take in a window at the present count, and choose the next: `most` at most, within `cores`."""
        if trial := self._record(window.sustained_by(self.count)):
            self._cores_a_worker = trial.total.cores_a_worker or self._cores_a_worker
            fitting = min(cores / self._cores_a_worker + _SPARE_WORKER, 1 << 20)
            choice = self._choose(trial, max(1, min(most, int(fitting))))
            if self.count > _SURPLUS * fitting and self._windows_here >= _TO_SHRINK:
                choice = min(choice, max(1, int(fitting)))
            self._move_to(choice)

    def _move_to(self, count: int) -> None:
        if count != self.count:
            self._returns += count in self._trials
            self.count, self._odd, self._steady_seconds, self._windows_here = count, None, 0.0, 0

    def _record(self, window: Window) -> _Trial | None:
        trial, odd, self._odd = self._trials.get(self.count), self._odd, None
        if trial is None:
            # More workers make no batch cheaper, so then the work has changed along with the count.
            known, bound = self._trials.items(), _CHANGE * window.cost
            self._trials = {n: each for n, each in known if n > self.count or each.total.cost < bound}
            trial = self._trials[self.count] = _Trial(window)
        elif not self._differs(window, trial.first):
            # A slow sample is part of the work. A pause of the trainer, as for a checkpoint, is not.
            is_kept = odd and odd.seconds - odd.waited < _CHANGE * max(odd.waited, odd.batches * window.step)
            trial.add(total([odd, window]) if odd and is_kept else window)
        elif odd is None:
            self._odd = window
            return None
        else:
            trial, self._retry_seconds = _Trial(window), _FIRST_RETRY_SECONDS
            self._trials, self._windows_here, self._returns = {self.count: trial}, 0, 0
        self._windows_here += 1
        self._steady_seconds += window.seconds
        if self._steady_seconds > self._retry_seconds:  # storage may have come to serve more readers
            self._retry_seconds, self._steady_seconds = 2 * self._retry_seconds, 0.0
            self._trials, self._returns = {self.count: trial}, 0
        return trial

    def _doubt(self, *windows: Window) -> float:
        """The factor by which chance may have put the costs of these windows off, or apart."""
        variation = max(
            each.variation for each in (*windows, *(each.total for each in self._trials.values()))
        )
        return 1 + 2 * variation * math.sqrt(sum(1 / window.tasks for window in windows))

    def _differs(self, window: Window, known: Window) -> bool:
        negligible = known.cost / self.count / 2  # a step this short makes no difference to the choice
        steps = abs(math.log(max(window.step, negligible) / max(known.step, negligible)))
        costs = abs(math.log(window.cost / known.cost)) - math.log(self._doubt(window, known))
        return max(steps, costs) > math.log(_CHANGE)

    def _choose(self, trial: _Trial, most: int) -> int:
        """Growth needs little evidence, since it is cheap to undo. Anything else needs several windows."""
        count, trials, is_waiting = self.count, self._trials, trial.waiting > _WAITING
        is_sure = self._windows_here >= _TO_SHRINK * 2**self._returns
        rivals = list(trials.values()) if is_waiting else [trial]
        for smaller in sorted(each for each in trials if each < count):
            slack = 1 - self._doubt(trials[smaller].total)
            if all(trials[smaller].is_as_good_as(rival, slack) for rival in rivals):
                return smaller if is_sure else count
        if is_waiting:
            grown = min(most, math.ceil(count * min(_HEADROOM / max(1 - trial.waiting, 1e-9), _MOST_GROWTH)))
            larger = [each for each in trials if each > count]
            if better := [each for each in larger if not trial.is_as_good_as(trials[each], _SLACK)]:
                rate, nearest = trial.total.rate * self._doubt(trial.total), min(better)
                if rate < _CLEARLY_WORSE * trials[nearest].total.rate:
                    return max(count, min(grown, nearest))
                return max(count, min(grown, _between(count, nearest))) if is_sure else count
            if not larger and grown > count and self._are_productive(trial.total):
                return min(grown, max(count + 1, math.ceil(_MOST_GROWTH * _busy(trial.total))))
        return self._fewer(trial) if is_sure else count

    def _least_cost(self, seen: Window) -> float:
        """Where workers hold each other up, as behind a lock, a batch costs more than it has with fewer."""
        return min(
            seen.cost, *(each.total.cost * self._doubt(each.total, seen) for each in self._trials.values())
        )

    def _are_productive(self, seen: Window) -> bool:
        is_busy = _busy(seen) >= _BUSY * self.count / _reserve(seen)
        return is_busy and self._least_cost(seen) >= _PRODUCTIVE * seen.cost

    def _fewer(self, trial: _Trial) -> int:
        """The count to try next, if the present one seems too large."""
        count, cost, is_waiting = self.count, self._least_cost(trial.total), trial.waiting > _WAITING
        needed = max(cost * window.rate for window in trial.recent) * (
            _reserve(trial.total) if is_waiting else 1
        )
        enough = math.ceil(needed * _HEADROOM) if needed > 1 else 1
        too_few = max((each for each in self._trials if each < count), default=0)
        if enough <= too_few:  # so idle workers are of use too
            needed, enough = too_few + 1, _between(too_few, count)
        return enough if enough < count and count > _SURPLUS * needed else count


def _busy(seen: Window) -> float:
    """How many workers are at work on average."""
    return seen.rate * seen.task_seconds / seen.tasks


def _reserve(seen: Window) -> float:
    """Workers for each that is busy on average. Among slow samples, idle ones shorten an epoch's end."""
    return 1 + min(seen.variation, _MOST_RESERVE)


def _between(low: int, high: int) -> int:
    return math.ceil(math.sqrt(low * high))
