"""How many of Stoker's own Python functions the trainer calls for one batch."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from itertools import islice, pairwise
from statistics import mean, median

from bench.contenders import stoker_loader
from bench.harness import Options, Table, in_fresh_process
from bench.measure import consume
from bench.workloads import WORKLOADS, Waits, Workload

# A batch takes 4 ms, and there is one worker, so none is ever ready.
SLOW = Workload(lambda: Waits(2_400, 0.002), 2)
CASES = {
    "tokens, 2 workers": ("tokens", 2),
    "slow samples, 1 worker: each `next()` waits": ("slow", 1),
    "iterable, 2 workers": ("iterable", 2),
    "tokens, no workers": ("tokens", 0),
    "iterable, no workers": ("iterable", 0),
}
WARM_UP, BATCHES = 300, 800


def calls_a_batch(workload: str, workers: int) -> list[int]:
    """From one `next()` to the next, so with what runs when a batch is dropped."""
    spec, calls, totals = SLOW if workload == "slow" else WORKLOADS[workload], 0, []

    def count(frame, event: str, _) -> None:
        nonlocal calls
        calls += event == "call" and frame.f_globals.get("__name__", "").startswith("stoker.")

    threading.setprofile(count)
    with stoker_loader(spec.build(), spec, num_workers=workers) as loader:
        for number, batch in enumerate(islice(loader, WARM_UP + BATCHES + 1)):
            if number == WARM_UP:  # not sooner, or forked workers would be profiled too
                sys.setprofile(count)
            consume(batch)
            totals.append(calls)
        sys.setprofile(None)
    return [after - before for before, after in pairwise(totals[WARM_UP:])]


def run(options: Options) -> Iterator[Table]:
    rows = []
    for label, (workload, workers) in CASES.items():
        if options.wants(workload):
            counts = in_fresh_process(calls_a_batch, workload, workers)
            rows.append({"workload": label, "mean": mean(counts), "median": median(counts)})
    yield Table(
        "Calls of Stoker's Python functions in the trainer, a batch",
        rows,
        f"As `sys.setprofile` counts them in all of the trainer's threads, over {BATCHES} batches in the "
        "middle of an epoch. With no workers the trainer also fetches and collates.",
    )
