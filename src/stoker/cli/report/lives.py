"""A log's rows as lives. A life is one process or thread under one loader, from its start to its end."""

from __future__ import annotations

import numpy as np

from stoker.cli.report.logs import END, SAMPLE, START, Floats, Mask, Table


def into_lives(table: Table) -> tuple[Table, Mask]:
    """The rows by loader and life, each life's in order of time, and which of them are a life's first."""
    order = np.lexsort([table[name] for name in ("time", "thread_id", "pid", "loader_id")])
    table = {name: values[order] for name, values in table.items()}
    is_first = changes(table["loader_id"], table["pid"], table["thread_id"])
    # An id is used again in a long run. If the rows at the boundary were lost, the CPU time still falls.
    event = table["event"]
    is_first[1:] |= (event[1:] == START) | ((event[:-1] == END) & (event[1:] != SAMPLE))
    is_first |= rises(table["cpu_user"], is_first) < 0
    return table, is_first


def changes(*columns: Floats) -> Mask:
    return np.asarray(np.logical_or.reduce([np.diff(column, prepend=np.nan) != 0 for column in columns]))


def held(values: Floats, is_first: Mask) -> Floats:
    """Each gap filled with the life's latest reading: large processes are not read in every round."""
    return values[np.maximum.accumulate(np.where(is_first | np.isfinite(values), np.arange(len(values)), 0))]


def rises(values: Floats, is_first: Mask) -> Floats:
    """How much a counter rose since the life's previous reading. NaN where either is missing."""
    rise = np.full(len(values), np.nan)
    rise[1:] = values[1:] - held(values, is_first)[:-1]
    rise[is_first] = np.nan
    return rise


def known(table: Table, *names: str) -> list[Floats]:
    """These columns, over the rows that have all of them."""
    rows = np.logical_and.reduce([np.isfinite(table[name]) for name in names])
    return [table[name][rows] for name in names]


def part(table: Table, rows: slice | Mask) -> Table:
    return {name: values[rows] for name, values in table.items()}


def slices(is_first: Mask) -> list[slice]:
    """The rows from each first one to the next."""
    edges = [*np.flatnonzero(is_first).tolist(), len(is_first)]
    return list(map(slice, edges, edges[1:]))
