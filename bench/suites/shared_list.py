"""A worker's private memory and the time of a read, with a `SharedList` beside a plain list."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator, Sequence

import psutil

from bench.harness import Options, Table, in_fresh_process, progress

RECORDS, TIMED_READS = 5_000_000, 200_000
CASES = {  # the container, the loader and the start method
    "list, Stoker, fork": ("list", "stoker", "fork"),
    "SharedList, Stoker, fork": ("shared", "stoker", "fork"),
    "SharedList, Stoker, spawn": ("shared", "stoker", "spawn"),
    "SharedList, torch, fork": ("shared", "torch", "fork"),
    "SharedList, torch, spawn": ("shared", "torch", "spawn"),
}


def records(count: int) -> Iterator[dict]:
    for number in range(count):
        yield {"path": f"train/n{number % 1000:08}/{number}.jpg", "label": number % 1000, "area": number / 7}


def private_megabytes() -> float:
    return psutil.Process().memory_full_info().uss / 1e6


class ReadsAll:
    """One sample: what the worker measures as it reads every record."""

    def __init__(self, records: Sequence[dict]) -> None:
        self.records = records

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> dict:
        records, before = self.records, private_megabytes()
        for index in range(len(records)):
            records[index]["path"]
        after = private_megabytes()
        indices = random.Random(0).choices(range(len(records)), k=TIMED_READS)
        started = time.perf_counter()
        for index in indices:
            records[index]["path"]
        return {
            "worker's growth, MB": after - before,
            "random read, µs": (time.perf_counter() - started) / TIMED_READS * 1e6,
        }


def measure(container: str, library: str, method: str, count: int) -> dict:
    import torch

    import stoker

    make = list if container == "list" else stoker.SharedList
    before, started = private_megabytes(), time.perf_counter()
    dataset = ReadsAll(make(records(count)))
    built = {"to build, s": time.perf_counter() - started, "trainer's copy, MB": private_megabytes() - before}
    loader = stoker.DataLoader if library == "stoker" else torch.utils.data.DataLoader
    [in_worker] = loader(dataset, batch_size=None, num_workers=1, multiprocessing_context=method)
    return in_worker | built


def run(options: Options) -> Iterator[Table]:
    count, rows = RECORDS // (20 if options.quick else 1), []
    for label, case in CASES.items():
        if options.wants("records") and not (options.stoker_only and case[1] == "torch"):
            progress(label)
            rows.append({"records in": label, **in_fresh_process(measure, *case, count, timeout=300)})
    yield Table(
        "A worker that reads every record",
        rows,
        f"{count:,} dicts of a path, a label and a float. Memory is private memory (USS).",
    )
