"""Stoker beside torch with the same arguments: speed, the first batch, and the time inside next()."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from statistics import median

from bench.contenders import import_library, run_loader
from bench.harness import (
    Options,
    Table,
    in_fresh_process,
    interleave,
    median_ratio,
    progress,
    times,
    with_spread,
)
from bench.measure import Budget, Turns, alternate, consume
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
# Persistent workers load 48 clips in about the time that forking and ending new ones takes.
LONGER_SIZES = {"clips": 256}
# With no workers both run much the same code, so their epochs alternate. These take 20 to 300 ms.
ALTERNATING_SIZES = {
    "photos": 64,
    "clips": 24,
    "rows": 10_000,
    "tokens": 1_000,
    "tensors": 10_000,
    "padded": 3_200,
    "iterable": 1_000,
}
NEW, PERSISTENT = "2 workers", "2 persistent workers"
WORKERS = {
    NEW: {"num_workers": 2, "persistent_workers": False},
    PERSISTENT: {"num_workers": 2, "persistent_workers": True},
}
FIRST_BATCH_REPEATS = {"photos": 3, "clips": 3}  # the others' few milliseconds vary more, and get up to 9
# Stoker's new workers set up their shared memory during the first three epochs, once for the whole run.
BUDGET = Budget(warm_up=2.0, warm_up_epochs=4, at_least=0.5, at_most=2.0, memory=0)
TRAINING_STEPS = {"tokens": 0.02, "clips": 0.15}  # seconds, long enough for either loader to keep ahead


def libraries(options: Options) -> tuple[str, ...]:
    return ("Stoker",) if options.stoker_only else ("Stoker", "torch")


def compare(label: str, values: dict[str, list[float]]) -> dict:
    row = {"workload": label, **{name: with_spread(repeats) for name, repeats in values.items()}}
    if "torch" in values:
        row["ratio"] = times(median(values["Stoker"]) / median(values["torch"]))
    return row


def turns_with_no_workers(workload: str, options: Options) -> Turns:
    spec = WORKLOADS[workload]
    dataset = spec.build(ALTERNATING_SIZES[workload])
    openers = {name: partial(import_library(name), dataset, spec) for name in libraries(options)}
    return alternate(openers, *options.turns(14 if workload == "photos" else 5))


def no_workers(options: Options) -> Table:
    rows = []
    for workload in filter(options.wants, ALTERNATING_SIZES):
        progress(f"{workload}: no workers")
        turns = in_fresh_process(turns_with_no_workers, workload, options)
        row = {"workload": workload, **{name: turns.rate(name) for name in libraries(options)}}
        if "torch" in row:
            row["ratio"] = "{:.3f}x ±{:.3f}".format(*turns.ratio("Stoker", "torch"))
        rows.append(row | {"epochs": len(turns.rounds)})
    return Table(
        "Samples a second with no workers",
        rows,
        "The two take turns at short epochs in one process. The ratio is the median over pairs of epochs, "
        "± its standard error.",
    )


def with_workers(options: Options) -> Table:
    rows = []
    epochs = [(workload, workload, size) for workload, size in SIZES.items()]
    epochs += [(f"{workload} in epochs of {size}", workload, size) for workload, size in LONGER_SIZES.items()]
    for label, workload, size in epochs:
        if not options.wants(workload):
            continue
        progress(f"{label}: with workers")
        calls = {
            (description, name): (run_loader, name, workload, settings, BUDGET, size)
            for description, settings in WORKERS.items()
            for name in libraries(options)
        }
        rates = {key: [run.rate for run in runs] for key, runs in interleave(calls, options.repeats).items()}
        new, persistent = (
            compare(
                f"{label}, {description}", {name: rates[description, name] for name in libraries(options)}
            )
            for description in WORKERS
        )
        share = median(rates[NEW, "Stoker"]) / median(rates[PERSISTENT, "Stoker"])
        rows += [new | {"of persistent": f"{share:.2f}"}, persistent]
    return Table(
        "Samples a second with workers",
        rows,
        "Short epochs, timed after the first four or after 2 s. `of persistent` is Stoker's rate with new "
        "workers each epoch over its rate with persistent ones.",
    )


def milliseconds_to_first_batch(library: str, workload: str, settings: dict) -> float:
    spec = WORKLOADS[workload]
    dataset, open_loader = spec.build(SIZES[workload]), import_library(library)
    start = time.perf_counter()
    with open_loader(dataset, spec, **settings) as loader:
        batches = iter(loader)  # kept, so that stopping its workers is not timed
        consume(next(batches))
        return (time.perf_counter() - start) * 1e3


def first_batch(options: Options) -> Table:
    rows = []
    for workload in filter(options.wants, SIZES):
        progress(f"{workload}: the first batch")
        for description, settings in {"no workers": {}, **WORKERS}.items():
            calls = {
                name: (milliseconds_to_first_batch, name, workload, settings) for name in libraries(options)
            }
            repeats = FIRST_BATCH_REPEATS.get(workload, 9 if settings else 5)
            waits = interleave(calls, 1 if options.quick else repeats)
            row = {"workload": f"{workload}, {description}", **{name: median(waits[name]) for name in waits}}
            if "torch" in waits:
                row["ratio"] = "{:.2f}x ±{:.2f}".format(*median_ratio(waits["Stoker"], waits["torch"]))
            rows.append(row | {"runs": len(waits["Stoker"])})
    return Table(
        "Milliseconds from construction to the first batch",
        rows,
        "Each run is a fresh process. The ratio is the median over pairs of runs, ± its standard error.",
    )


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
    yield no_workers(options)
    yield with_workers(options)
    yield first_batch(options)
    rows = []
    for workload in filter(options.wants, TRAINING_STEPS):
        calls = {name: (milliseconds_in_next, name, workload) for name in libraries(options)}
        rows.append(compare(workload, interleave(calls, options.repeats)))
    yield Table("Milliseconds in `next()` with a batch ready", rows, "2 workers.")
