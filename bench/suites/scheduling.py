"""Waiting between epochs with `prefetch_next_epoch`, and `num_workers="auto"` beside the best fixed count."""

from __future__ import annotations

import itertools
import math
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median

from bench.harness import Options, Table, in_fresh_process, interleave, progress, times
from bench.measure import consume
from bench.workloads import CORES, WORKLOADS, Waits

READERS = 8
SETTLE_SECONDS = 10.0
COMPUTING = sorted({1, CORES // 2, CORES, CORES + 1, 2 * CORES})
FIXED_COUNTS = {
    **dict.fromkeys(("photos", "clips", "rows", "tokens", "tensors"), COMPUTING),
    "stragglers": [16, 32, 64, 128],
    "latency": [32, 64],  # an epoch has 64 batches
}


def open_loader(library: str, dataset, batch_size: int, **options):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    if library == "torch":
        from torch.utils.data import DataLoader

        return DataLoader(dataset, batch_size, shuffle=True, persistent_workers=True, **options)
    import stoker

    return stoker.DataLoader(dataset, batch_size, shuffle=True, seed=0, persistent_workers=True, **options)


def endless(loader: Iterable) -> Iterator:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def share_of_limit(library: str, options: dict, epochs: int) -> float:
    """The limit is the rate of readers that never idle: their number over a sample's mean time."""
    workload = WORKLOADS["stragglers"]
    dataset = workload.build()
    loader = open_loader(library, dataset, workload.batch_size, num_workers=READERS, **options)
    sum(map(consume, loader))
    start = time.perf_counter()
    samples = sum(consume(batch) for _ in range(epochs) for batch in loader)
    return samples / (time.perf_counter() - start) / (READERS / dataset.seconds.mean())


def waiting(library: str, options: dict, step: float, epochs: int) -> float:
    """Eight batches an epoch, which two workers load in two thirds of the trainer's time."""
    loader = open_loader(library, Waits(8 * 4, step / 3), 4, num_workers=2, **options)
    training, start = 0.0, 0.0
    for epoch in range(epochs + 1):
        if epoch == 1:
            training, start = 0.0, time.perf_counter()
        for _ in loader:
            began = time.perf_counter()
            time.sleep(step)
            training += time.perf_counter() - began
    return 1 - training / (time.perf_counter() - start)


def settled_rate(name: str, workers: int | str, warm_up: float, seconds: float) -> tuple[float, int]:
    """Samples a second over whole epochs that begin after `warm_up`, and the workers at the end."""
    workload = WORKLOADS[name]
    with open_loader("Stoker", workload.build(), workload.batch_size, num_workers=workers) as loader:
        start, last = time.perf_counter(), 0.0
        while time.perf_counter() - start + last < warm_up:  # so the timing begins before it has passed
            began = time.perf_counter()
            sum(map(consume, loader))
            last = time.perf_counter() - began if last else 1e-9  # the first is no guide
        start, samples = time.perf_counter(), 0
        epochs = itertools.count(1_000_000)  # the same for all: the shuffle decides where stragglers fall
        while (elapsed := time.perf_counter() - start) < seconds:
            loader.set_epoch(next(epochs))
            samples += sum(map(consume, loader))
        return samples / elapsed, loader.stats().num_workers


class Changing(Waits):
    """Samples whose wait the benchmark changes, through a file that the loader knows nothing of."""

    def __init__(self, path: str) -> None:
        super().__init__(100_000, 0.0)
        self.path = path

    def __getitem__(self, i: int) -> tuple:
        with open(self.path) as file:
            time.sleep(float(file.read()))
        return super().__getitem__(i)


def following(step: float, costs: list[float], seconds: float) -> list[dict]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "seconds")
        with open_loader("Stoker", Changing(str(path)), 1, num_workers="auto") as loader:
            batches = endless(loader)
            for cost in costs:
                path.with_suffix(".new").write_text(str(cost))
                path.with_suffix(".new").replace(path)
                start, changed, count = time.perf_counter(), 0.0, loader.stats().num_workers
                waits = []
                while (now := time.perf_counter()) < start + seconds:
                    next(batches)
                    waits.append((now - start, time.perf_counter() - now))
                    time.sleep(step)
                    if len(waits) % 5 == 0 and count != (count := loader.stats().num_workers):
                        changed = now - start
                late = sum(waited for at, waited in waits if at > seconds * 2 / 3) / (seconds / 3)
                rows.append(
                    {
                        "phase": f"{len(rows) + 1}: a batch takes {cost * 1e3:g} ms",
                        "workers needed": math.ceil(cost / step),
                        "workers": count,
                        "last change after, s": changed,
                        "waiting at the end": f"{late:.1%}",
                    }
                )
    return rows


def between_epochs(options: Options) -> Iterator[Table]:
    loaders = {
        "prefetch_next_epoch": ("Stoker", {"prefetch_next_epoch": True}),
        "persistent workers": ("Stoker", {}),
        "torch": ("torch", {"prefetch_factor": 16}),
    }
    if options.stoker_only:
        del loaders["torch"]
    if options.wants("stragglers"):
        calls = {name: (share_of_limit, *how, 2 if options.quick else 6) for name, how in loaders.items()}
        shares = {name: f"{median(runs):.1%}" for name, runs in interleave(calls, 1).items()}
        yield Table(
            "Stragglers in order, as a share of the limit",
            [{"workers": READERS, **shares}],
            "The limit is the rate of eight readers that never idle. Six epochs after the first. "
            "torch has `prefetch_factor=16`.",
        )
    if options.wants("short"):
        rows = []
        for step in (0.02, 0.05, 0.1):
            epochs = max(2, round((1 if options.quick else 3) / (8 * step)))
            calls = {name: (waiting, *how, step, epochs) for name, how in loaders.items()}
            runs = interleave(calls, 1)
            rows.append({"step, ms": step * 1e3, **{name: f"{median(runs[name]):.2%}" for name in runs}})
        yield Table(
            "Waiting with epochs of eight batches",
            rows,
            "All time outside the trainer's step, from the second epoch on. The step is a sleep, and two "
            "workers need two thirds of its time.",
        )


def auto_row(name: str, options: Options) -> dict:
    progress(f"{name}: measuring")
    seconds = 1.0 if options.quick else 3.0
    warm_up = 4.0 if name in ("stragglers", "latency") else 1.0
    fixed = {n: in_fresh_process(settled_rate, name, n, warm_up, seconds)[0] for n in FIXED_COUNTS[name]}
    best = max(fixed, key=fixed.__getitem__)
    # The best of several runs is partly luck, so that count is measured again, just as "auto" is.
    calls = {
        "fixed": (settled_rate, name, best, SETTLE_SECONDS, seconds),
        "auto": (settled_rate, name, "auto", SETTLE_SECONDS, seconds),
    }
    runs = interleave(calls, options.repeats)
    rates = {kind: median(rate for rate, _ in runs[kind]) for kind in runs}
    return {
        "workload": name,
        "best fixed count": best,
        "fewest within 5%": min(n for n in fixed if fixed[n] >= 0.95 * fixed[best]),
        "its rate": rates["fixed"],
        '"auto" chose': ", ".join(str(count) for _, count in runs["auto"]),
        '"auto" rate': rates["auto"],
        "ratio": times(rates["auto"] / rates["fixed"]),
        "_fixed": fixed,
    }


def run(options: Options) -> Iterator[Table]:
    yield from between_epochs(options)
    yield Table(
        '`num_workers="auto"` beside the best fixed count',
        [auto_row(name, options) for name in FIXED_COUNTS if options.wants(name)],
        "Samples a second with persistent workers and a trainer that only reads each batch. "
        '"auto" is timed from the last epoch that begins within ten seconds of its start.',
    )
    if options.wants("changing"):
        yield Table(
            '`num_workers="auto"` as the dataset becomes five times slower, and faster again',
            in_fresh_process(following, 0.02, [0.05, 0.25, 0.05], 6.0 if options.quick else 12.0),
            "The trainer's step is a sleep of 20 ms, and samples wait. Each phase lasts 12 s.",
        )
