"""How many workers a loader had over time, from their lives."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stoker.cli.report.lives import changes, part
from stoker.cli.report.logs import Table

_SETTLED_SECONDS = 0.1  # workers that start or stop together are logged one after another


@dataclasses.dataclass(frozen=True)
class WorkerCount:
    """The number of workers of one loader of a rank, through all its runs."""

    name: str
    rank: int
    stretches: Table  # start, end and workers

    def as_dict(self) -> dict[str, Any]:
        start, end, workers = (self.stretches[name] for name in ("start", "end", "workers"))
        seconds = end - start
        with_any = float(seconds[workers > 0].sum())
        settled = part(self.stretches, seconds >= min(_SETTLED_SECONDS, seconds.max(initial=0)))
        steps = part(settled, changes(settled["workers"]))
        return {
            "name": self.name,
            "rank": self.rank,
            "most": int(workers.max(initial=0)),
            "mean": round(float(workers @ seconds) / with_any, 2) if with_any else 0.0,
            "counts": list(zip(steps["start"].tolist(), map(int, steps["workers"]), strict=True)),
        }


def counted(lives: Mapping[int, Sequence[Table]], first: float, last: float) -> Table:
    """The stretches of one run, from `first` to `last`. `lives` are by worker, a table for each host."""
    moments, steps = [np.array([first, last])], [np.zeros(2)]
    for tables in lives.values():
        start, end, has_ended = (
            np.concatenate([table[name] for table in tables]) for name in ("start", "end", "has_ended")
        )
        order = np.argsort(start, kind="stable")
        start, end = start[order], end[order]
        if not has_ended[order[-1]]:  # the run goes on, or was killed
            end[-1] = last
        # A worker counts once while the one before it is still ending.
        end = np.maximum.accumulate(end)
        start[1:] = np.maximum(start[1:], end[:-1])
        moments += [start, end]
        steps += [np.ones(len(start)), -np.ones(len(end))]
    edges, places = np.unique(np.concatenate(moments), return_inverse=True)
    workers = np.cumsum(np.bincount(places, np.concatenate(steps)), dtype=np.float64)
    return {"start": edges[:-1], "end": edges[1:], "workers": workers[:-1]}
