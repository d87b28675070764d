"""What timing the samples and `monitor=` cost in throughput, from pairs of runs that take turns."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from statistics import mean, median, stdev
from unittest import mock

from bench.contenders import import_library
from bench.harness import Options, Table, in_fresh_process, progress
from bench.measure import epoch_rate
from bench.workloads import WORKLOADS

SIZES = {"rows": 40_000, "tokens": 3_000}  # epochs of about a tenth of a second, so that drift is shared
PAIRS, PAIR_SECONDS = 12, 0.7
FASTER = 50  # at its default intervals, the monitor would take no sample during a run


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """Stoker has no such switch, so its timing and diagnoses are patched out. Forked workers inherit that."""
    from stoker.fetch.lookout import Lookout
    from stoker.fetch.runner import LoaderRunner
    from stoker.loader.tally import Tally

    def unmeasured(lookout: Lookout, function: Callable, args: tuple) -> object:
        lookout.measure_at = math.inf
        return function(*args)

    with (
        mock.patch.multiple(LoaderRunner, is_timing=False, take_slow=lambda _: ()),
        mock.patch.multiple(Lookout, measure=unmeasured, take=lambda _: None),
        mock.patch.object(Tally, "add", lambda *_: None),
    ):
        yield


def opener(name: str) -> Callable:
    workload = WORKLOADS[name]
    dataset, fork = workload.build(SIZES[name]), multiprocessing.get_context("fork")
    settings = {"num_workers": 2, "multiprocessing_context": fork}
    return lambda **more: import_library("Stoker")(dataset, workload, **settings, **more)


def timing_costs(name: str, pairs: int) -> list[float]:
    """Each pair is two new loaders, whose epochs alternate."""
    new_loader, costs = opener(name), []
    for pair in range(pairs):
        with new_loader() as first, new_loader() as second:
            sides = [(first, untimed), (second, contextlib.nullcontext)]
            ratios, deadline = [], math.inf
            while len(ratios) < 3 or time.perf_counter() < deadline:
                rates = {}
                for loader, patches in sides[:: (-1) ** (pair + len(ratios))]:
                    with patches():
                        rates[loader] = epoch_rate(loader)
                ratios.append(rates[first] / rates[second])
                deadline = min(deadline, time.perf_counter() + PAIR_SECONDS)
            if first.stats().slowest or not second.stats().slowest:
                raise RuntimeError("the patches no longer switch timing off and on")
        costs.append(median(ratios[1:]) - 1)  # the first epochs start the workers
    return costs


def monitor_costs(name: str, pairs: int) -> list[float]:
    """One loader at a time, because a monitor samples whether or not its loader is being read."""
    import stoker

    new_loader, costs = opener(name), []

    def rate(monitor: stoker.Monitor | None) -> float:
        with new_loader(monitor=monitor) as loader:
            epoch_rate(loader)
            start, epochs = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < PAIR_SECONDS / 3:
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
    rows, pairs = [], 2 if options.quick else PAIRS
    for name in filter(options.wants, SIZES):
        for what, measure, limit in (("timing", timing_costs, 0.03), ("`monitor=`", monitor_costs, 0.01)):
            progress(f"{what} on {name}")
            costs = in_fresh_process(measure, name, pairs)
            measured = f"{mean(costs):.2%} ±{2 * stdev(costs) / math.sqrt(pairs):.2%}"
            cells = {"extra time": measured, "target": f"< {limit:.0%}", "met": mean(costs) < limit}
            rows.append({"cost": f"{what} on {name}", **cells})
    yield Table(
        "The cost of `stats()` and of `monitor=`",
        rows,
        f"2 workers. The mean of {pairs} pairs, ± two standard errors. The baseline of timing still reads "
        f"the clock a few times a batch. The monitor sampled {FASTER} times as often as by default, "
        f"and its cost is divided by {FASTER}.",
    )
