"""Kill workers at random, amid checkpoints, resumes and resizing, and compare with an unbroken run.

Then kill and stop a cache's writers, fill its disk and damage its files, under two runs that share it.
The seed fixes the cases, the faults and the steps of checkpoints; the machine adds the timing.
"""

import argparse
import faulthandler
import gc
import itertools
import json
import logging
import multiprocessing
import random
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

import cache_faults
from soak_cases import KINDS, WORKERS, Case, Reaper, fingerprint

EPOCHS = 3
HANG_SECONDS = 90
MOST_GROWTH_MIB = 32


class Tally(logging.Handler):
    """A kill counts once Stoker has reported it, so one that came too late to matter does not."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def emit(self, record):
        self.counts["kills"] += "is being replaced" in record.getMessage()


def unbroken_run(case):
    loader = case.build()
    epochs = [[fingerprint(batch) for batch in loader] for _ in range(EPOCHS)]
    loader.close()
    return epochs


def broken_run(case, draws, counts):
    reaper = Reaper(draws.random())
    loader, epochs = case.build(reaper), []
    rate = 0.25 if case.kind.startswith("pipeline") else 1  # its steps are single samples
    for _ in range(EPOCHS):
        received, saved, has_ended = [], None, False
        while not has_ended:
            has_ended = True
            for batch in loader:
                received.append(fingerprint(batch))
                if draws.random() < 0.06 * rate:
                    reaper.kill(draws.randrange(WORKERS))
                if draws.random() < 0.3:
                    saved = (json.dumps(loader.state_dict()), len(received))
                    counts["checkpoints"] += 1
                if draws.random() < 0.04 * rate and saved:
                    has_ended = False
                    break
            if not has_ended:  # the trainer "crashed", and loses the steps since its checkpoint
                check(loader.close(), f"{case} did not stop")
                loader = case.build(reaper)
                loader.load_state_dict(json.loads(saved[0]))
                del received[saved[1] :]
                counts["resumes"] += 1
        counts["batches"] += len(received)
        epochs.append(received)
    check(loader.close(), f"{case} did not stop")
    return epochs


def run_round(case, draws, counts):
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    for epoch, (expected, found) in enumerate(
        zip(unbroken_run(case), broken_run(case, draws, counts), strict=True)
    ):
        arrange = list if case.in_order else sorted
        for step, (wanted, got) in enumerate(itertools.zip_longest(arrange(expected), arrange(found))):
            check(wanted == got, f"{case}, epoch {epoch}, step {step}: expected {wanted}, got {got}")
    faulthandler.cancel_dump_traceback_later()


def held():
    """Resident MiB, and what must not grow at all."""
    gc.collect()
    process = psutil.Process()
    exact = {"descriptors": process.num_fds(), "children": len(process.children(recursive=True))}
    if sys.platform == "linux":
        exact["shared mappings"] = Path("/proc/self/maps").read_text().count("memfd:stoker")
    return process.memory_info().rss / 2**20, exact


def check(condition, problem):
    if not condition:
        sys.exit(f"FAILED: {problem}")


def soak_cache(options, deadline, held_before):
    wanted = options.kills if options.cache_faults is None else options.cache_faults
    if not wanted or sys.platform != "linux":
        return "Cache: not run."
    counts, started = Counter(), time.monotonic()
    for number, kind in enumerate(itertools.cycle(cache_faults.KINDS)):
        faults = sum(counts[name] for name in cache_faults.FAULTS)
        if number >= len(cache_faults.KINDS) and faults >= wanted:
            break
        check(time.monotonic() < deadline, f"out of time after {faults} faults of the cache")
        try:
            counts += cache_faults.run_cache_round(kind, random.Random(f"{options.seed} cache {number}"))
        except cache_faults.Failure as failure:
            sys.exit(f"FAILED: the cache's round {number}, {kind}: {failure}")
        check((left := held()[1]) == held_before, f"{kind} left {left}, after {held_before}")
    listed = ", ".join(f"{counts[name]} {name}" for name in cache_faults.FAULTS)
    return (
        f"Cache: {faults} faults ({listed}), {counts['shared folders']} shared folders, "
        f"{counts['batches']} batches, {counts['hits']} hits and {counts['misses']} misses "
        f"in {number} rounds and {time.monotonic() - started:.0f} s."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=1000, help="stop after this many")
    parser.add_argument("--cache-faults", type=int, help="stop after this many (default: as --kills)")
    parser.add_argument("--seconds", type=float, default=600, help="fail if they take longer")
    options = parser.parse_args()
    multiprocessing.set_start_method("fork")  # or Python's own helper processes would count as left behind
    tally, started, readings = Tally(), time.monotonic(), []
    logging.getLogger("stoker").addHandler(tally)
    counts = tally.counts
    for number, (kind, persistent) in enumerate(itertools.cycle(KINDS)):
        if number >= len(KINDS) and counts["kills"] >= options.kills:
            break
        check(time.monotonic() - started < options.seconds, f"out of time after {counts['kills']} kills")
        draws = random.Random(f"{options.seed} {number}")
        run_round(Case(kind, persistent, draws.randrange(1000), draws.choice([2, 12_000])), draws, counts)
        readings.append(held())
        gc.freeze()  # or each collection would walk through all of torch
        check(readings[-1][1] == readings[0][1], f"{kind} left {readings[-1][1]}, after {readings[0][1]}")
    warm, last = readings[len(KINDS) - 1][0], readings[-1][0]
    check(last - warm < MOST_GROWTH_MIB, f"memory grew from {warm:.0f} to {last:.0f} MiB")
    seconds = time.monotonic() - started
    cache_summary = soak_cache(options, started + options.seconds, readings[0][1])
    print(
        f"Passed: {counts['kills']} kills, {counts['checkpoints']} checkpoints, {counts['resumes']} resumes "
        f"and {counts['batches']} batches in {number} rounds and {seconds:.0f} s (seed {options.seed}).\n"
        f"{cache_summary}\n"
        f"Memory: {warm:.1f} MiB after one round of each kind, {last:.1f} MiB at the end. "
        f"After every round: {readings[-1][1]}."
    )


if __name__ == "__main__":
    main()
