"""Each log boiled down to what the report needs, so that few are ever in memory whole."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import os
import signal
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np

from stoker.cli.report.lives import changes, held, into_lives, part, slices
from stoker.cli.report.logs import (
    CPU_COLUMNS,
    END,
    OWN_CPU_COLUMNS,
    BadLog,
    Floats,
    Log,
    Mask,
    Table,
    read_log,
)
from stoker.cli.report.usage import Loop, Usage, loop_of, usage_of
from stoker.rank_share import rank_share

RATES = ("cpu", "read_chars", "read_bytes", "wait_seconds", "loop_seconds", "samples")
LEVELS = ("rss_bytes", "private_bytes")
_STRETCHES = 2000  # about this many are kept of a log, and one more for each life
_INSTANT = 1e-3
_PARALLEL_BYTES = 100e6  # below this, starting processes costs more than it saves
_MAX_READERS = 4


@dataclasses.dataclass(frozen=True)
class Digest:
    """One log, reduced to what the report needs. A stretch is some consecutive rows of a life."""

    log: Log
    lives: Table  # loader_id, start, end, has_ended, rows, and the peak of each level
    stretches: Table  # loader_id, start, end, and the mean of each rate and level
    usages: dict[int, Usage]  # by loader_id
    loops: dict[int, Loop]  # likewise, in a trainer's log
    cut_off: int  # rows left out

    def lives_by_loader(self) -> Iterator[tuple[int, Table]]:
        for rows in slices(changes(self.lives["loader_id"])):
            yield int(self.lives["loader_id"][rows.start]), part(self.lives, rows)


def digest_all(logs: Sequence[Log]) -> Iterator[Digest]:
    """The trainers' digests come first, since each worker is measured against its trainer's loop."""
    trainers = [log for log in logs if log.worker is None]
    workers = [log for log in logs if log.worker is not None]
    loops: dict[int, dict[int, Loop]] = defaultdict(dict)
    with _readers(logs) as mapped:
        for each in mapped(digest, trainers):
            loops[each.log.rank].update(each.loops)
            yield each
        yield from mapped(digest, workers, [loops[log.rank] for log in workers])


@contextlib.contextmanager
def _readers(logs: Sequence[Log]) -> Iterator[Callable[..., Iterator[Digest]]]:
    """A `map`, which uses several processes for a large folder."""
    readers = min(rank_share().whole_cores, len(logs), _MAX_READERS)
    size = sum(log.path.stat().st_size for log in logs if os.path.isfile(log.path))
    if readers < 2 or size < _PARALLEL_BYTES:
        yield map
        return
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(readers, context, signal.signal, (signal.SIGINT, signal.SIG_IGN))
    try:
        yield pool.map
    except BrokenProcessPool:
        raise BadLog(f"a process that read {logs[0].path.parent} was killed, perhaps for memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


def digest(log: Log, trainers_loops: Mapping[int, Loop] | None = None) -> Digest:
    table, cut_off = read_log(log)
    if not len(table["time"]):
        return Digest(log, {}, {}, {}, {}, cut_off)
    table, is_first = into_lives(table)
    time, first = table["time"], np.flatnonzero(is_first)
    rows = np.diff(first, append=len(time))
    lives = {"start": time[first], "end": time[first + rows - 1], "rows": rows.astype(float)}
    lives["loader_id"] = table["loader_id"][first]
    lives["has_ended"] = np.logical_or.reduceat(table["event"] == END, first).astype(float)
    lives.update({name: np.fmax.reduceat(table[name], first) for name in LEVELS})

    usages, loops = {}, {}
    for of_loader in slices(changes(table["loader_id"])):
        loader_id, its_rows = int(table["loader_id"][of_loader.start]), part(table, of_loader)
        if log.worker is None:
            loops[loader_id] = loop_of(its_rows, is_first[of_loader])
        loop = (trainers_loops or loops).get(loader_id)
        usages[loader_id] = usage_of(log, its_rows, is_first[of_loader], loop)
    # The trainer's children are its workers, whose whole CPU time would show as a spike when they end.
    cpu_columns = OWN_CPU_COLUMNS if log.worker is None else CPU_COLUMNS
    table["cpu"] = np.sum([table[column] for column in cpu_columns], axis=0)
    # Linux adds their reads to its own as well, so those rows tell nothing.
    children = table["cpu_children_user"] + table["cpu_children_system"]
    reaped = (np.diff(children, prepend=np.nan) > 0) & (log.worker is None)
    return Digest(log, lives, _stretches(table, is_first, reaped), usages, loops, cut_off)


def _stretches(table: Table, is_first: Mask, reaped: Mask) -> Table:
    time = table["time"]
    seconds = np.where(is_first, 0, np.diff(time, prepend=time[0]))  # since the life's previous row
    width = max(seconds.sum() / _STRETCHES, _INSTANT)
    groups = np.flatnonzero(is_first | changes(time // width))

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
        unknown = is_first | (rise < 0) | (reaped & name.startswith("read_"))
        stretches[name] = mean(np.where(unknown, np.nan, rise), seconds)
    for name in LEVELS:
        stretches[name] = mean(held(table[name], is_first), np.ones(len(time)))
    return stretches
