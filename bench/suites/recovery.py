"""What a killed worker costs, and what being ready for faults costs when nothing fails."""

from __future__ import annotations

import logging
import os
import signal
import time
from collections.abc import Iterator
from functools import partial

from torch.utils.data import default_collate

from bench.contenders import stoker_loader
from bench.harness import Options, Table, in_fresh_process, interleave, progress, with_spread
from bench.measure import Turns, alternate, consume
from bench.workloads import WORKLOADS

KILL_SIZES = {"tokens": 8_000, "photos": 512}
SEEDING = {"without `seed`": None, "with `seed`": 0}
OVERHEAD_SIZES = {"rows": 20_000, "tokens": 1_500}  # the cheapest samples and batches, in epochs of 25 ms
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


def guards_in_turn(workload: str, options: Options) -> Turns:
    spec = WORKLOADS[workload]
    opener = partial(stoker_loader, spec.build(OVERHEAD_SIZES[workload]), spec, num_workers=2)
    guards = {"bare": {"max_retries": 0}} | GUARDS
    return alternate({name: partial(opener, **guard) for name, guard in guards.items()}, *options.turns(24))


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
            {"workload": label, "seconds": with_spread(lost)}
            for label, lost in interleave(calls, options.repeats).items()
        ],
        "One of 2 forked workers. This includes loading again what it had not delivered.",
    )
    rows = []
    for workload in filter(options.wants, OVERHEAD_SIZES):
        progress(f"{workload}: with no faults")
        turns = in_fresh_process(guards_in_turn, workload, options)
        for guard in GUARDS:
            extra = turns.extra_time(guard, "bare")
            rows.append(
                {"workload": f"{workload}, {guard}", "extra time": extra, "epochs": len(turns.rounds)}
            )
    yield Table(
        "The cost of recovery when nothing fails",
        rows,
        "Beside `max_retries=0`, with 2 workers. The loaders take turns at short epochs in one process. "
        "The figure is the median over those, ± its standard error.",
    )
