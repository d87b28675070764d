"""What timing the samples and `monitor=` cost in throughput, from pairs of runs that take turns."""

from __future__ import annotations

import contextlib
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from statistics import mean, stdev
from unittest import mock

from bench.contenders import stoker_loader
from bench.harness import Options, Table, in_fresh_process, progress
from bench.measure import Turns, alternate, epoch_rate
from bench.workloads import WORKLOADS

SIZES = {"rows": 20_000, "tokens": 1_500}  # epochs of 25 ms
MONITOR_PAIRS, MONITOR_SECONDS = 12, 0.25
FASTER = 50  # at its default intervals, the monitor would take no sample during a run


def stop_timing_in_worker(worker_id: int) -> None:
    from stoker.fetch.probe import WorkerProbe

    def finish_batch(probe: WorkerProbe, *_) -> tuple:
        probe.times_samples, probe.measure_at = False, math.inf
        return (), None

    mock.patch.object(WorkerProbe, "finish_batch", finish_batch).start()


@contextlib.contextmanager
def untimed(new_loader: Callable) -> Iterator[Iterable]:
    """Stoker has no such switch, so its timing and diagnoses are patched out."""
    from stoker.loader.data_loader import state_of

    with new_loader(worker_init_fn=stop_timing_in_worker) as loader:
        epoch_rate(loader)
        with mock.patch.object(state_of(loader).stats, "add", lambda *_: None):
            batches = loader.stats().batches
            yield loader
        if loader.stats().slowest or loader.stats().batches != batches:
            raise RuntimeError("the patches no longer switch timing off")


def opener(name: str) -> Callable:
    workload = WORKLOADS[name]
    return partial(stoker_loader, workload.build(SIZES[name]), workload, num_workers=2)


def timing_in_turn(name: str, options: Options) -> Turns:
    new_loader = opener(name)
    return alternate({"timed": new_loader, "untimed": partial(untimed, new_loader)}, *options.turns(12))


def monitor_costs(name: str, pairs: int) -> list[float]:
    """One loader at a time, because a monitor samples whether or not its loader is being read."""
    import stoker

    new_loader, costs = opener(name), []

    def rate(monitor: stoker.Monitor | None) -> float:
        with new_loader(monitor=monitor) as loader:
            epoch_rate(loader)
            start, epochs = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < MONITOR_SECONDS:
                epoch_rate(loader)
                epochs += 1
        return epochs / elapsed

    with tempfile.TemporaryDirectory() as folder:
        usual = stoker.Monitor(folder)
        hasty = stoker.Monitor(folder, usual.interval / FASTER, usual.flush_interval / FASTER)
        for pair in range(pairs):
            rates = {monitor: rate(monitor) for monitor in (None, hasty)[:: (-1) ** pair]}
            costs.append((rates[None] / rates[hasty] - 1) / FASTER)
    return costs


def run(options: Options) -> Iterator[Table]:
    rows, pairs = [], 2 if options.quick else MONITOR_PAIRS
    for name in filter(options.wants, SIZES):
        progress(name)
        turns = in_fresh_process(timing_in_turn, name, options)
        rows.append({"cost": f"timing on {name}", "extra time": turns.extra_time("timed", "untimed")})
        costs = in_fresh_process(monitor_costs, name, pairs)
        extra = f"{mean(costs):+.2%} ±{stdev(costs) / math.sqrt(pairs):.2%}"
        rows.append({"cost": f"`monitor=` on {name}", "extra time": extra})
    yield Table(
        "The cost of `stats()` and of `monitor=`",
        rows,
        "2 workers, ± the standard error. Timing is the median over short epochs that take turns with a "
        f"baseline, which still reads the clock a few times a batch. `monitor=` is the mean of {pairs} pairs "
        f"of runs. It sampled {FASTER} times as often as by default, and its cost is divided by {FASTER}.",
    )
