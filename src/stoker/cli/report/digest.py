"""Each log boiled down to what the report needs, so that few are ever in memory whole."""

from __future__ import annotations

import dataclasses
import multiprocessing
import os
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
from numpy.typing import NDArray

from stoker.cli.report.logs import BadLog, Log, Table, read_log
from stoker.diagnostics.findings import CPU_COLUMNS, OWN_CPU_COLUMNS, Floats, Series
from stoker.rank_share import rank_share

Mask = NDArray[np.bool_]

RATES = ("cpu", "read_chars", "read_bytes", "wait_seconds", "loop_seconds", "samples")
LEVELS = ("rss_bytes", "private_bytes")
_STRETCHES = 2000  # about this many are kept of a log, and one more for each life
_LIVES_JUDGED = 4  # of a worker under one loader; the longest say the most
_SERIES_POINTS = 400
_INSTANT = 1e-3
_PARALLEL_BYTES = 100e6  # below this, starting processes costs more than it saves
_MAX_READERS = 4


@dataclasses.dataclass(frozen=True)
class Digest:
    """One log, reduced to what the report needs.

    A life is one process or thread under one loader. A stretch is some consecutive rows of a life.
    """

    log: Log
    lives: Table  # loader_id, start, end, rows, and the peak of each level
    stretches: Table  # loader_id, start, end, and the mean of each rate and level
    judged: list[tuple[int, Series]]  # with each one's loader_id
    cut_off: int  # rows left out

    def spans(self) -> Iterator[tuple[int, float, float]]:
        """The loader, start and end of each life."""
        columns = (self.lives[name].tolist() for name in ("loader_id", "start", "end"))
        return ((int(loader_id), start, end) for loader_id, start, end in zip(*columns, strict=True))


def digest_all(logs: Sequence[Log]) -> Iterator[Digest]:
    """The digest of each log, in order. A large folder is read by several processes."""
    readers = min(rank_share().whole_cores, len(logs), _MAX_READERS)
    size = sum(log.path.stat().st_size for log in logs if os.path.isfile(log.path))
    if readers < 2 or size < _PARALLEL_BYTES:
        yield from map(digest, logs)
        return
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(readers, context, signal.signal, (signal.SIGINT, signal.SIG_IGN))
    try:
        yield from pool.map(digest, logs)
    except BrokenProcessPool:
        raise BadLog(f"a process that read {logs[0].path.parent} was killed, perhaps for memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


def digest(log: Log) -> Digest:
    table, cut_off = read_log(log)
    if not len(table["time"]):
        return Digest(log, {}, {}, [], cut_off)
    order = np.lexsort([table[name] for name in ("time", "thread_id", "pid", "loader_id")])
    table = {name: values[order] for name, values in table.items()}
    time = table["time"]
    is_first = _changes(table["loader_id"], table["pid"], table["thread_id"])
    first = np.flatnonzero(is_first)
    rows = np.diff(first, append=len(time))
    lives = {"start": time[first], "end": time[first + rows - 1], "rows": rows.astype(float)}
    lives["loader_id"] = table["loader_id"][first]
    lives.update({name: np.fmax.reduceat(table[name], first) for name in LEVELS})

    judged = []
    taken: Counter[int] = Counter()
    name = "the trainer" if log.worker is None else f"worker {log.worker}"
    for life in np.argsort(lives["start"] - lives["end"], kind="stable").tolist():
        loader_id = int(lives["loader_id"][life])
        taken[loader_id] += 1
        if taken[loader_id] <= _LIVES_JUDGED:
            kept = first[life] + np.linspace(0, rows[life] - 1, min(rows[life], _SERIES_POINTS)).astype(int)
            columns = {column: values[kept] for column, values in table.items()}
            judged.append((loader_id, Series(name, columns, log.host, bool(columns["thread_id"][0]))))
    # The trainer's children are its workers, whose whole CPU time would show as a spike when they end.
    cpu_columns = OWN_CPU_COLUMNS if log.worker is None else CPU_COLUMNS
    table["cpu"] = np.sum([table[column] for column in cpu_columns], axis=0)
    # Linux adds their reads to its own as well, so those rows tell nothing.
    children = table["cpu_children_user"] + table["cpu_children_system"]
    reaped = (np.diff(children, prepend=np.nan) > 0) & (log.worker is None)
    return Digest(log, lives, _stretches(table, is_first, reaped), judged, cut_off)


def _changes(*columns: Floats) -> Mask:
    return np.asarray(np.logical_or.reduce([np.diff(column, prepend=np.nan) != 0 for column in columns]))


def _stretches(table: Table, is_first: Mask, reaped: Mask) -> Table:
    time = table["time"]
    seconds = np.where(is_first, 0, np.diff(time, prepend=time[0]))  # since the life's previous row
    width = max(seconds.sum() / _STRETCHES, _INSTANT)
    groups = np.flatnonzero(is_first | _changes(time // width))

    def mean(amounts: Floats, weights: Floats) -> Floats:
        known = np.isfinite(amounts)
        total = np.add.reduceat(np.where(known, amounts, 0), groups)
        weight = np.add.reduceat(np.where(known, weights, 0), groups)
        return np.asarray(total / np.where(weight > 0, weight, np.nan))

    start = (time - seconds)[groups]
    end = np.maximum(np.maximum.reduceat(time, groups), start + _INSTANT)
    stretches = {"loader_id": table["loader_id"][groups], "start": start, "end": end}
    for name in RATES:
        rise = np.diff(table.get(name, np.full(len(time), np.nan)), prepend=np.nan)
        # A counter falls when a process id is used again.
        unknown = is_first | (rise < 0) | (reaped & name.startswith("read_"))
        stretches[name] = mean(np.where(unknown, np.nan, rise), seconds)
    for name in LEVELS:
        stretches[name] = mean(_held(table[name], is_first), np.ones(len(time)))
    return stretches


def _held(values: Floats, is_first: Mask) -> Floats:
    """Each gap filled with the life's latest reading: large processes are not read in every round."""
    return values[np.maximum.accumulate(np.where(is_first | np.isfinite(values), np.arange(len(values)), 0))]
