"""A pipeline's cost an item, its overlap, its idle CPU, the time to close it, and its memory."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Iterator
from statistics import median

import psutil

from bench.harness import Options, Table, in_fresh_process, interleave, times, with_spread

STAGE_SECONDS = 0.01


def same(item):
    return item


def microseconds_an_item(library: str, items: int) -> float:
    if library == "Stoker":
        import stoker

        pipeline = stoker.Pipeline(range(items)).map(same, 2)
    else:
        from torchdata import nodes

        pipeline = nodes.Loader(nodes.ParallelMapper(nodes.IterableWrapper(range(items)), same, 2))
    start = time.perf_counter()
    count = sum(1 for _ in pipeline)
    return (time.perf_counter() - start) / count * 1e6


def work(item):
    time.sleep(STAGE_SECONDS)
    return item


def overlap(stage: str, items: int) -> float:
    """The time of reading, processing and consuming together, over that of one of them alone."""
    import stoker

    source = stoker.Pipeline(map(work, range(items)))
    pipeline = source.map(work, 1) if stage == "map" else source.map_batches(work, 1)
    seconds = []
    for iterable in (range(items), pipeline):
        start = time.perf_counter()
        deque(map(work, iterable), 0)
        seconds.append(time.perf_counter() - start)
    return seconds[1] / seconds[0]


def long_chain():
    import stoker

    return stoker.Pipeline(itertools.count()).map(same, 2).map_batches(same, 64).window(4).prefetch()


def idle(seconds: float) -> tuple[float, float]:
    """(The share of a core that a full pipeline uses, milliseconds to close it)."""
    pipeline = long_chain()
    iterator = iter(pipeline)
    next(iterator)
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(seconds)
    share, start = (time.process_time() - before) / seconds, time.perf_counter()
    if not pipeline.close():
        raise RuntimeError("The pipeline did not stop.")
    return share, (time.perf_counter() - start) * 1000


def megabytes_grown(items: int) -> float:
    """From a tenth of the items to all of them."""
    with long_chain() as pipeline:
        iterator, process = iter(pipeline), psutil.Process()
        deque(itertools.islice(iterator, items // 10), 0)
        before = process.memory_info().rss
        deque(itertools.islice(iterator, items - items // 10), 0)
        return (process.memory_info().rss - before) / 1e6


def run(options: Options) -> Iterator[Table]:
    if options.wants("no-op"):
        libraries = ("Stoker",) if options.stoker_only else ("Stoker", "torchdata.nodes")
        items = 5_000 if options.quick else 50_000
        runs = interleave({name: (microseconds_an_item, name, items) for name in libraries}, options.repeats)
        row = {"workload": "no-op", **{name: with_spread(values) for name, values in runs.items()}}
        if not options.stoker_only:
            row["ratio"] = times(median(runs["Stoker"]) / median(runs["torchdata.nodes"]))
        yield Table("Microseconds an item of a no-op map on two threads", [row])
    if options.wants("overlap"):
        calls = {stage: (overlap, stage, 50 if options.quick else 200) for stage in ("map_batches", "map")}
        runs = interleave(calls, options.repeats)
        rows = [{"stage": stage, "ratio": times(median(runs[stage]))} for stage in runs]
        note = f"Each of the three waits {STAGE_SECONDS * 1000:g} ms an item."
        yield Table("Reading, processing and consuming together, against one of them", rows, note)
    rows = []
    if options.wants("idle"):
        runs = interleave({"idle": (idle, 0.3 if options.quick else 1.0)}, options.repeats)
        shares, closes = zip(*runs["idle"], strict=True)
        rows.append({"measure": "CPU when idle, % of a core", "value": median(shares) * 100})
        rows.append({"measure": "`close()` when idle, ms", "value": median(closes)})
    if options.wants("memory"):
        items = 20_000 if options.quick else 1_000_000
        grown = in_fresh_process(megabytes_grown, items, timeout=300)
        rows.append({"measure": f"memory grown over {items:,} items, MB", "value": grown})
    if rows:
        yield Table("A pipeline of map, map_batches, window and prefetch", rows)
