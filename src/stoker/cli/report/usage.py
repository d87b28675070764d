"""What the report's rules judge: sums over every row of one log under one loader.

Nothing is sampled or capped here, so a verdict depends neither on a run's length nor on its number of lives.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from stoker.cli.report.lives import known, part, rises, slices
from stoker.cli.report.logs import CPU_COLUMNS, OWN_CPU_COLUMNS, Floats, Log, Mask, Table
from stoker.diagnostics.bottleneck import LOGGED_OPTIONS, Circumstances
from stoker.diagnostics.findings import WAITING

SHORT_LIFE_SECONDS = 5.0
COPIED_BYTES = 128 * 2**20  # Python's own objects account for less than this in a forked worker
LEAKED_BYTES = 64 * 2**20  # between the second quarter of a life and the last
_ROWS_FOR_A_LEAK = 8


@dataclasses.dataclass(frozen=True)
class Loop:
    """The trainer's loop under one loader."""

    clock: Floats  # the time of each row
    looped: Floats  # and the seconds in the loop until then
    waited: Floats
    start_seconds: float  # of waiting for each pass's first batch, or NaN if the log does not say
    busy_cores: float  # the trainer's own use
    restarts: int
    errors: int
    cores: float  # this rank's, or NaN if the log does not say
    options: Circumstances | None  # likewise

    @property
    def seconds(self) -> float:
        return _growth(self.looped)

    @property
    def wait_seconds(self) -> float:
        return _growth(self.waited)

    @property
    def waits_steadily(self) -> bool:
        looped = np.diff(self.looped)
        return bool(looped[_is_waiting(np.diff(self.waited), looped)].sum() >= looped.sum() / 2)


class Demand(NamedTuple):
    """Seconds of the trainer's loop for which a process lived, and those it spent on a core and queueing."""

    alive: float = 0.0
    running: float = 0.0
    queued: float = 0.0

    @classmethod
    def total(cls, demands: Iterable[Demand]) -> Demand:
        return cls(*map(sum, zip(*demands, strict=True)))


class Growth(NamedTuple):
    """How the memory of one life went."""

    seconds: float
    peak_bytes: float
    leaked_bytes_a_second: float  # 0 if it levelled off


@dataclasses.dataclass(frozen=True)
class Usage:
    """What one worker, in all its lives, or the trainer used under one loader."""

    log: Log
    is_thread: bool
    lives: int
    seconds: float
    brief_seconds: float  # in lives under SHORT_LIFE_SECONDS
    demand: Demand
    demand_while_waiting: Demand  # between the rows in which the trainer waited
    cpus_allowed: float
    only_core: int | None  # to which it was confined for most of its rows
    copied_bytes: float  # the most of any life
    leaks: list[Growth]
    longest_without_leak: Growth | None

    @property
    def name(self) -> str:
        return "the trainer" if self.log.worker is None else f"worker {self.log.worker}"


def loop_of(rows: Table, is_first: Mask) -> Loop:
    order = np.argsort(rows["time"], kind="stable")
    in_order = {name: values[order] for name, values in rows.items()}
    clock, looped, waited = known(in_order, "time", "loop_seconds", "wait_seconds")
    starts, cores = (known(in_order, name)[0] for name in ("start_seconds", "cores"))
    seconds = np.nansum(rises(rows["time"], is_first))
    cpu = np.nansum(rises(_summed(rows, OWN_CPU_COLUMNS), is_first))
    restarts, errors = (int(known(rows, name)[0].max(initial=0)) for name in ("restarts", "errors"))
    columns = zip(LOGGED_OPTIONS, known(in_order, *LOGGED_OPTIONS), strict=True)
    options: dict[str, Any] = {name: int(values[-1]) for name, values in columns if len(values)}
    return Loop(
        clock,
        looped,
        waited,
        start_seconds=_growth(starts) if len(starts) else math.nan,
        busy_cores=float(cpu / seconds) if seconds else 0.0,
        restarts=restarts,
        errors=errors,
        cores=float(cores[-1]) if len(cores) else math.nan,
        options=Circumstances(**options) if options else None,
    )


def usage_of(log: Log, rows: Table, is_first: Mask, loop: Loop | None) -> Usage:
    first = np.flatnonzero(is_first)
    seconds = np.maximum.reduceat(rows["time"], first) - rows["time"][first]
    lives = slices(is_first)
    # Most lives of a long run are told to be sound without a look at each.
    private = rows["private_bytes"]
    may_copy = np.fmax.reduceat(private, first) - np.fmin.reduceat(private, first) >= COPIED_BYTES
    copied = [copied_bytes(part(rows, lives[life])) for life in np.flatnonzero(may_copy)]
    may_leak = np.diff(first, append=len(is_first)) >= _ROWS_FOR_A_LEAK
    grown = [each for life in np.flatnonzero(may_leak) if (each := growth(part(rows, lives[life])))]
    demand, while_waiting = _demands(rows, is_first, loop)
    return Usage(
        log,
        is_thread=bool(rows["thread_id"][0]),
        lives=len(lives),
        seconds=float(seconds.sum()),
        brief_seconds=float(seconds[seconds < SHORT_LIFE_SECONDS].sum()),
        demand=demand,
        demand_while_waiting=while_waiting,
        cpus_allowed=float(known(rows, "cpus_allowed")[0].max(initial=0)),
        only_core=_only_core(rows),
        copied_bytes=max(copied, default=0.0),
        leaks=[each for each in grown if each.leaked_bytes_a_second],
        longest_without_leak=max((each for each in grown if not each.leaked_bytes_a_second), default=None),
    )


def copied_bytes(life: Table) -> float:
    """Private memory that grew while resident memory did not: shared pages were copied."""
    resident, private = known(life, "rss_bytes", "private_bytes")
    if len(resident) < 2:
        return 0.0
    if len(resident) > 2:  # by the last sample, those who shared its pages may simply have let go of them
        resident, private = resident[:-1], private[:-1]
    shared = resident - private
    peak = int(shared.argmax())  # shared batches and libraries first add to it
    return float(np.minimum(shared[peak] - shared[peak:], private[peak:] - private[peak]).max())


def growth(life: Table) -> Growth | None:
    """A leak's floor keeps rising to the end, unlike a buffer's or a mapped file's. None if too brief."""
    times, memory = known(life, "time", "anonymous_bytes")
    if not len(times):
        times, memory = known(life, "time", "rss_bytes")
    if len(times) < _ROWS_FOR_A_LEAK:
        return None
    quarters = -(-len(times) * np.arange(1, 4) // 4)  # the first row of each but the first
    floors, seconds = np.minimum.reduceat(memory, quarters), _growth(times[quarters])
    grown = _growth(floors)
    leaks = grown >= LEAKED_BYTES and np.diff(floors).min() >= grown / 5 and seconds > 0
    return Growth(_growth(times), float(memory.max()), grown / seconds if leaks else 0.0)


def _demands(rows: Table, is_first: Mask, loop: Loop | None) -> tuple[Demand, Demand]:
    """In all, and while the trainer waited. Between epochs the workers rightly rest: only the loop counts."""
    if loop is None or len(loop.clock) < 2:
        return Demand(), Demand()
    cpu = _summed(rows, CPU_COLUMNS)
    times = np.where(np.isfinite(cpu), rows["time"], np.nan)
    looped = rises(np.asarray(np.interp(times, loop.clock, loop.looped)), is_first)
    waited = rises(np.asarray(np.interp(times, loop.clock, loop.waited)), is_first)
    columns = looped, rises(cpu, is_first), rises(rows["cpu_queued"], is_first)

    def over(chosen: Mask) -> Demand:
        return Demand(*(float(np.nansum(column[chosen])) for column in columns))

    return over(np.isfinite(looped)), over(_is_waiting(waited, looped))


def _only_core(rows: Table) -> int | None:
    allowed, on_host, core = known(rows, "cpus_allowed", "cpus_on_host", "cpu_num")
    confined = (allowed == 1) & (on_host > 1)
    if not confined.any() or confined.mean() < 0.5:
        return None
    cores, counts = np.unique(core[confined], return_counts=True)
    return int(cores[counts.argmax()])


def _is_waiting(waited: Floats, looped: Floats) -> Mask:
    return (waited >= looped * WAITING / 2) & (looped > 0)


def _summed(rows: Table, names: Iterable[str]) -> Floats:
    """Not every system gives the time of children."""
    first, *others = (rows[name] for name in names)
    return np.asarray(first + np.nansum(others, axis=0))


def _growth(values: Floats) -> float:
    return float(values[-1] - values[0]) if len(values) else 0.0
