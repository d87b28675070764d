"""What every suite shares: the options, fresh processes, and tables."""

from __future__ import annotations

import contextlib
import multiprocessing
import pickle
import random
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from statistics import median, stdev
from typing import Any

import psutil

RESULTS = Path(__file__).parent / "results"


@dataclass(frozen=True)
class Options:
    """What the command line asks of every suite."""

    only: tuple[str, ...] = ()
    quick: bool = False
    stoker_only: bool = False
    search: bool = False

    @property
    def repeats(self) -> int:
        return 1 if self.quick else 3

    def turns(self, seconds: float) -> tuple[float, int]:
        """The seconds and the blocks for `measure.alternate`."""
        return (seconds / 10, 2) if self.quick else (seconds, 8)

    def wants(self, workload: str) -> bool:
        return not self.only or workload in self.only


@dataclass
class Table:
    """Rows of column name to value, each named by its first value.

    A column whose name starts with `_` is saved but not shown. A row may leave columns out.
    """

    title: str
    rows: list[dict[str, Any]]
    note: str = ""

    def markdown(self) -> str:
        widest_first = sorted(self.rows, key=len, reverse=True)
        columns = list(dict.fromkeys(name for row in widest_first for name in row if name[0] != "_"))
        lines = [columns, ["---"] * len(columns)]
        lines += [[cell(row.get(name)) for name in columns] for row in self.rows]
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return "\n\n".join(filter(None, [f"### {self.title}", grid, self.note]))


def cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value).replace("|", "\\|")


def with_spread(values: Sequence[float]) -> str:
    """The median, and half the range as a share of it."""
    middle = median(values)
    if len(values) < 2 or not middle:
        return cell(middle)
    return f"{cell(middle)} ±{(max(values) - min(values)) / 2 / abs(middle):.0%}"


def median_ratio(values: Sequence[float], others: Sequence[float]) -> tuple[float, float]:
    """The median ratio of paired runs, and its standard error by the bootstrap."""
    ratios = [value / other for value, other in zip(values, others, strict=True)]
    draw = random.Random(0).choices
    return median(ratios), stdev(median(draw(ratios, k=len(ratios))) for _ in range(1000))


def times(ratio: float) -> str:
    return f"{cell(ratio)}x"


def progress(message: str) -> None:
    print(f"  {message}", file=sys.stderr, flush=True)


class MeasurementFailed(RuntimeError):
    """The process of a measurement raised, died or ran out of time."""


class MeasurementTimedOut(MeasurementFailed):
    """The process of a measurement ran out of time."""


def in_fresh_process(function: Callable[..., Any], *args: Any, timeout: float = 120.0) -> Any:
    """`function(*args)`, in a process that has done nothing but import torch.

    It is forked from a server that holds that import, which saves two seconds a measurement.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(sender, function, args))
    process.start()
    sender.close()
    what = f"{function.__name__}{args}"
    try:
        if not wait([receiver, process.sentinel], timeout):
            raise MeasurementTimedOut(f"{what} took more than {timeout:g} s")
        try:
            succeeded, value = receiver.recv() if receiver.poll() else (False, "its process died")
        except EOFError:
            succeeded, value = False, "its process died"
        if not succeeded:
            raise MeasurementFailed(f"{what} failed: {value}")
        process.join(10)
        return value
    finally:
        receiver.close()
        if process.is_alive():
            _kill_tree(process.pid)
        process.join()


def interleave(calls: Mapping[Any, tuple], repeats: int) -> dict[Any, list]:
    """Run each `(function, *args)` in fresh processes, taking turns so that drift falls on all alike."""
    results: dict[Any, list] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            results[name].append(in_fresh_process(*call))
    return results


def _answer(sender: Connection, function: Callable[..., Any], args: tuple) -> None:
    multiprocessing.set_start_method(None, force=True)  # the platform's default again, not the fork server
    try:
        # Plain pickle: `send` would pass tensors as shared memory, which ends with this process.
        sender.send_bytes(pickle.dumps((True, function(*args))))
    except Exception:
        sender.send((False, traceback.format_exc()))


def _kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
