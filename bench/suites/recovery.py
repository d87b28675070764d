"""What a killed worker costs, and what being ready for faults costs when nothing fails."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import time
from collections.abc import Iterator
from statistics import median

from torch.utils.data import default_collate

from bench.contenders import stoker_loader
from bench.harness import Options, Table, in_fresh_process, interleave, progress, with_spread
from bench.measure import consume, epoch_rate
from bench.workloads import WORKLOADS

KILL_SIZES = {"tokens": 8_000, "photos": 512}
SEEDING = {"without `seed`": None, "with `seed`": 0}
OVERHEAD_SIZES = {"rows": 50_000, "tokens": 4_000, "photos": 128}
GUARDS = {
    "default": {},
    "`on_error`": {"on_error": "skip"},
    "`sample_timeout`": {"sample_timeout": 60},
}


def collate_with_pid(samples: list) -> tuple:
    return default_collate(samples), os.getpid()


def seconds_lost_to_a_kill(workload: str, seed: int | None) -> float:
    """How much longer an epoch takes if a worker gets SIGKILL a quarter of the way in."""
    import stoker

    logging.getLogger("stoker").setLevel(logging.ERROR)
    spec = WORKLOADS[workload]
    loader = stoker.DataLoader(
        spec.build(KILL_SIZES[workload]),
        spec.batch_size,
        shuffle=True,
        num_workers=2,
        collate_fn=collate_with_pid,
        multiprocessing_context="fork",
        persistent_workers=True,
        seed=seed,
    )

    def epoch_seconds(kill_at: int | None = None) -> float:
        start = time.perf_counter()
        for number, (batch, pid) in enumerate(loader):
            consume(batch)
            if number == kill_at:
                os.kill(pid, signal.SIGKILL)
        return time.perf_counter() - start

    with loader:
        epoch_seconds()
        unbroken = epoch_seconds()
        return epoch_seconds(kill_at=len(loader) // 4) - unbroken


def overheads(workload: str, seconds: float) -> dict[str, list[float]]:
    """For each guard, the percent that each epoch took beyond one with `max_retries=0`.

    Two percent is less than the noise between processes, so the loaders take turns at short epochs in one.
    """
    spec = WORKLOADS[workload]
    dataset = spec.build(OVERHEAD_SIZES[workload])
    with contextlib.ExitStack() as stack:
        loaders = {
            name: stack.enter_context(stoker_loader(dataset, spec, num_workers=2, **settings))
            for name, settings in ({"bare": {"max_retries": 0}} | GUARDS).items()
        }
        for loader in loaders.values():
            epoch_rate(loader)
        rounds, order = [], list(loaders)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            rounds.append({name: epoch_rate(loaders[name]) for name in order})
            order = order[1:] + order[:1]
    return {name: [(rates["bare"] / rates[name] - 1) * 100 for rates in rounds] for name in GUARDS}


def overhead_row(label: str, percents: list[float]) -> dict:
    middle = median(percents)
    # Two standard errors of a median, from the median absolute deviation.
    doubt = 3.7 * median(abs(value - middle) for value in percents) / len(percents) ** 0.5
    return {
        "workload": label,
        "extra time": f"{middle:+.1f}% ±{doubt:.1f}",
        "epochs": len(percents),
        "target": "< 2%",
        "met": middle < 2,
    }


def run(options: Options) -> Iterator[Table]:
    progress("killing workers")
    calls = {
        f"{workload}, {description}": (seconds_lost_to_a_kill, workload, seed)
        for workload in filter(options.wants, KILL_SIZES)
        for description, seed in SEEDING.items()
    }
    yield Table(
        "Seconds lost to a killed worker",
        [
            {"workload": label, "seconds": with_spread(lost), "target": "< 0.5", "met": median(lost) < 0.5}
            for label, lost in interleave(calls, options.repeats).items()
        ],
        "One of 2 forked workers. This includes loading again what it had not delivered.",
    )
    rows = []
    for workload in filter(options.wants, OVERHEAD_SIZES):
        progress(f"{workload}: with no faults")
        measured = in_fresh_process(overheads, workload, 1 if options.quick else 10)
        rows += [overhead_row(f"{workload}, {guard}", percents) for guard, percents in measured.items()]
    yield Table(
        "The cost of recovery when nothing fails",
        rows,
        "Beside `max_retries=0`, with 2 workers: the median over epochs, ± two standard errors.",
    )
