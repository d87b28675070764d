"""Checkpoints and `seed`: the time to resume, a billion samples, and what each costs a batch."""

from __future__ import annotations

import itertools
import json
import time
from collections import deque
from collections.abc import Iterator
from statistics import median

from bench.contenders import import_library
from bench.harness import Options, Table, in_fresh_process, interleave, progress, times, with_spread
from bench.measure import tree_megabytes
from bench.workloads import Numbers

BATCH_SIZE = 256


def shuffled(library: str, size: int):
    """No workers, so that the times below are not those of a fork."""
    if library == "Stoker":
        import stoker

        return stoker.DataLoader(Numbers(size), BATCH_SIZE, shuffle=True, seed=0)
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Numbers(size), BATCH_SIZE, shuffle=True)


def checkpoint(library: str, size: int, samples: int) -> tuple[dict, list[int]]:
    """The state after really receiving that many samples, and the batch that follows it."""
    loader = shuffled(library, size)
    batches = iter(loader)
    deque(itertools.islice(batches, samples // BATCH_SIZE), maxlen=0)
    return loader.state_dict(), next(batches).tolist()


def first_batch(library: str, size: int, saved: tuple[dict, list[int]] | None) -> tuple[float, float]:
    """Milliseconds from construction to the first batch, and the megabytes held then."""
    import_library(library)
    start = time.perf_counter()
    loader = shuffled(library, size)
    if saved:
        loader.load_state_dict(saved[0])
    batches = iter(loader)
    batch = next(batches)
    elapsed = time.perf_counter() - start
    if saved and batch.tolist() != saved[1]:
        raise RuntimeError(f"{library} resumed with another batch than the unbroken run gave")
    return elapsed * 1e3, tree_megabytes()


def late_resume(options: Options) -> Table:
    size = 1_000_000 if options.quick else 10_000_000
    progress(f"reading 90% of {size:,} samples, then resuming")
    libraries = ("Stoker",) if options.stoker_only else ("Stoker", "torchdata")
    calls = {
        name: (first_batch, name, size, in_fresh_process(checkpoint, name, size, size * 9 // 10))
        for name in libraries
    }
    waits = {name: [ms for ms, _ in runs] for name, runs in interleave(calls, options.repeats).items()}
    row = {"samples": size, **{name: with_spread(values) for name, values in waits.items()}}
    if "torchdata" in waits:
        row["ratio"] = times(median(waits["torchdata"]) / median(waits["Stoker"]))
    return Table("Milliseconds to resume at 90% of an epoch", [row], "From construction to the first batch.")


def billion(options: Options) -> Table:
    sizes = (10**6, 10**9)
    saved = {size: in_fresh_process(checkpoint, "Stoker", size, 900_000) for size in sizes}
    rows = []
    for action, states in (("start", {}), ("resume", saved)):
        calls = {size: (first_batch, "Stoker", size, states.get(size)) for size in sizes}
        small, large = interleave(calls, options.repeats).values()
        for field, unit in enumerate(("ms", "MB")):
            few, many = [run[field] for run in small], [run[field] for run in large]
            rows.append(
                {
                    "measure": f"{action}, {unit}",
                    "a million": with_spread(few),
                    "a billion": with_spread(many),
                    "ratio": times(median(many) / median(few)),
                }
            )
    return Table(
        "A billion samples beside a million", rows, "Shuffled with `seed`; resumed at sample 900,000."
    )


def seed_microseconds(workers: int) -> float:
    """What `seed` adds to a batch of one free sample, in the time of the process that loads it."""
    import stoker

    def cost(seed: int | None) -> float:
        # The collator reads the CPU clock of whichever process runs it.
        clocks = stoker.DataLoader(
            Numbers(3000), num_workers=workers, seed=seed, collate_fn=lambda _: time.process_time()
        )
        with clocks:
            readings = list(clocks)[500:]
        return (readings[-1] - readings[0]) / (len(readings) - 1)

    return median(cost(0) - cost(None) for _ in range(3)) * 1e6


def state_cost(seed: int | None) -> tuple[float, int]:
    """The microseconds of a `state_dict()` at every step, and the bytes of the last as JSON."""
    import stoker

    seconds = []
    with stoker.DataLoader(Numbers(10**6), BATCH_SIZE, shuffle=True, num_workers=2, seed=seed) as loader:
        for _ in itertools.islice(loader, 1000):
            start = time.perf_counter()
            state = loader.state_dict()
            seconds.append(time.perf_counter() - start)
    return median(seconds) * 1e6, len(json.dumps(state))


def cost_row(label: str, values: list[float]) -> dict:
    return {"cost": label, "measured": with_spread(values)}


def small_costs(options: Options) -> Table:
    seeding = interleave({workers: (seed_microseconds, workers) for workers in (1, 0)}, options.repeats)
    states = interleave({seed: (state_cost, seed) for seed in (0, None)}, options.repeats)
    rows = [
        cost_row("`seed` in a worker, µs a batch", seeding[1]),
        cost_row("`seed` with no workers, µs a batch", seeding[0]),
    ]
    for seed, runs in states.items():
        microseconds, sizes = zip(*runs, strict=True)
        kind = "without `seed`" if seed is None else "with `seed`"
        rows.append(cost_row(f"`state_dict()` {kind}, µs", microseconds))
        rows.append(cost_row(f"state {kind}, bytes of JSON", sizes[:1]))
    return Table("The cost of `seed` and of `state_dict()`", rows)


def run(options: Options) -> Iterator[Table]:
    if options.wants("numbers"):
        yield late_resume(options)
        yield billion(options)
        yield small_costs(options)
