"""Stoker beside torch with the same arguments: speed, the first batch, and the time inside next()."""

from __future__ import annotations

import time
from collections.abc import Iterator
from statistics import median

from bench.contenders import import_library, run_loader
from bench.harness import Options, Table, interleave, progress, ratio_cells, with_spread
from bench.measure import Budget, Run, consume
from bench.workloads import WORKLOADS

# Short epochs keep the suite quick, and make the start of an epoch weigh more than it does in training.
SIZES = {
    "photos": 256,
    "clips": 48,
    "rows": 30_000,
    "tokens": 2_000,
    "tensors": 50_000,
    "padded": 8_000,
    "iterable": 2_000,
}
MUST_BE_FASTER = ("padded", "iterable")  # with workers; without them both run the same code of the user's
ARGUMENTS = {
    "no workers": {"num_workers": 0},
    "2 workers": {"num_workers": 2, "persistent_workers": False},
    "2 persistent workers": {"num_workers": 2, "persistent_workers": True},
}
BUDGET = Budget(warm_up=0.1, at_least=0.3, at_most=2.0, memory=0)
TRAINING_STEPS = {"tokens": 0.02, "clips": 0.15}  # seconds, long enough for either loader to keep ahead


def libraries(options: Options) -> tuple[str, ...]:
    return ("Stoker",) if options.stoker_only else ("Stoker", "torch")


def compare(label: str, values: dict[str, list[float]], **bound: float) -> dict:
    row = {"workload": label, **{name: with_spread(repeats) for name, repeats in values.items()}}
    if "torch" in values:
        row |= ratio_cells(median(values["Stoker"]) / median(values["torch"]), **bound)
    return row


def speed_row(label: str, runs: dict[str, list[Run]], must_be_faster: bool) -> dict:
    rates = {name: [run.rate for run in repeats] for name, repeats in runs.items()}
    row = compare(label, rates, at_least=1)
    if "torch" in rates and not must_be_faster:
        ours, theirs = rates["Stoker"], rates["torch"]
        row |= {
            "target": "within the noise",
            "met": max(ours) >= min(theirs) or median(ours) >= 0.97 * median(theirs),
        }
    return row


def same_arguments(options: Options) -> Iterator[Table]:
    speed, start = [], []
    for workload in filter(options.wants, SIZES):
        progress(f"{workload}: the same arguments")
        for description, settings in ARGUMENTS.items():
            arguments = (workload, settings, BUDGET, SIZES[workload])
            calls = {name: (run_loader, name, *arguments) for name in libraries(options)}
            runs = interleave(calls, options.repeats)
            label = f"{workload}, {description}"
            speed.append(speed_row(label, runs, workload in MUST_BE_FASTER and settings["num_workers"] > 0))
            waits = {name: [run.first_batch * 1e3 for run in repeats] for name, repeats in runs.items()}
            start.append(compare(label, waits, at_most=1.2))
    yield Table(
        "Samples a second with the same arguments",
        speed,
        "Short epochs. Within the noise means that the runs' ranges overlap, or the medians are within 3%.",
    )
    yield Table("Milliseconds from construction to the first batch", start)


def milliseconds_in_next(library: str, workload: str) -> float:
    spec, step = WORKLOADS[workload], TRAINING_STEPS[workload]
    waits = []
    with import_library(library)(spec.build(), spec, num_workers=2) as loader:
        batches = iter(loader)
        for _ in range(max(14, round(1 / step))):
            start = time.perf_counter()
            batch = next(batches)  # also lets go of the batch before, as a training loop does
            waits.append(time.perf_counter() - start)
            consume(batch)
            time.sleep(step)
    return median(waits[4:]) * 1e3


def run(options: Options) -> Iterator[Table]:
    yield from same_arguments(options)
    rows = []
    for workload in filter(options.wants, TRAINING_STEPS):
        calls = {name: (milliseconds_in_next, name, workload) for name in libraries(options)}
        rows.append(compare(workload, interleave(calls, options.repeats), at_most=1 / 8))
    yield Table("Milliseconds in `next()` with a batch ready", rows, "2 workers.")
