"""What must stay flat: memory and descriptors over 50 epochs, and the cost of a sample as the data grows."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from bench.contenders import run_loader, stoker_loader
from bench.harness import Options, Table, in_fresh_process, interleave, progress, times, with_spread
from bench.measure import QUICK, Budget, epoch_rate, tree_descriptors, tree_megabytes
from bench.workloads import WORKLOADS

EPOCHS = 50
SETTLING_EPOCHS = 10  # pools reach their size in these
LONG_RUNS = {
    "tokens, persistent": ("tokens", 2_000, True),
    "tokens, new workers each epoch": ("tokens", 2_000, False),
    "clips, persistent": ("clips", 48, True),
}
SMALL = 100_000


def footprints(workload: str, size: int, persistent: bool) -> list[tuple[float, int]]:
    spec = WORKLOADS[workload]
    readings = []
    with stoker_loader(spec.build(size), spec, num_workers=2, persistent_workers=persistent) as loader:
        for _ in range(EPOCHS):
            epoch_rate(loader)
            readings.append((tree_megabytes(), tree_descriptors()))
    return readings


def long_run_row(label: str) -> dict:
    megabytes, descriptors = zip(*in_fresh_process(footprints, *LONG_RUNS[label]), strict=True)
    early, late = slice(SETTLING_EPOCHS), slice(-SETTLING_EPOCHS, None)
    return {
        "workload": label,
        "MB, early": max(megabytes[early]),
        "MB, late": max(megabytes[late]),
        "descriptors, early": max(descriptors[early]),
        "descriptors, late": max(descriptors[late]),
    }


def size_row(label: str, settings: dict, options: Options) -> dict:
    budget = QUICK if options.quick else Budget(warm_up=0.3, at_least=0.5, memory=0)
    calls = {size: (run_loader, "Stoker", "numbers", settings, budget, size) for size in (SMALL, 10 * SMALL)}
    small, large = ([1e9 / run.rate for run in runs] for runs in interleave(calls, options.repeats).values())
    return {
        "loader": label,
        f"{SMALL:,} samples": with_spread(small),
        f"{10 * SMALL:,} samples": with_spread(large),
        "ratio": times(median(large) / median(small)),
    }


def run(options: Options) -> Iterator[Table]:
    progress(f"{EPOCHS} epochs")
    yield Table(
        f"Memory and descriptors over {EPOCHS} epochs",
        [long_run_row(label) for label, (workload, *_) in LONG_RUNS.items() if options.wants(workload)],
        f"The whole process tree with 2 workers: the highest reading of the first and of the last "
        f"{SETTLING_EPOCHS} epochs.",
    )
    if options.wants("numbers"):
        loaders = {"2 workers": {"num_workers": 2}, "2 workers, `seed`": {"num_workers": 2, "seed": 0}}
        yield Table(
            "Nanoseconds a sample at ten times the size",
            [size_row(label, settings, options) for label, settings in loaders.items()],
            "The samples are bare integers, so the cost is the loader's own.",
        )
