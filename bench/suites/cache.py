"""`stoker.Cache` beside the peers without one and beside MONAI's caches; its first epoch and its memory."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import random
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch

from bench import cached_workloads
from bench.contenders import import_library, stoker_loader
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
from bench.measure import Budget, epoch_rate, steady_run, tree_megabytes
from bench.suites.libraries import with_libraries
from bench.suites.throughput import CASES, CLOSE_BEHIND, best_settings
from bench.workloads import CORES, WORKLOADS

PHOTOS = WORKLOADS["photos"]
PLAIN = ("photos", "shrunk photos", "validation")
KINDS = ("Stoker, in memory", "Stoker, in a folder")
AFTER_FIRST_EPOCH = Budget(warm_up=60, at_least=2.0, at_most=6.0, memory=0.0)
LOOKUPS = 20_000


@contextlib.contextmanager
def new_cache(kind: str) -> Iterator:
    import stoker

    with (
        tempfile.TemporaryDirectory() as folder,
        stoker.Cache(folder if "folder" in kind else None, version=1) as cache,
    ):
        yield cache


def later_rate(library: str, workload: str, settings: dict) -> float:
    with new_cache(library) if library in KINDS else contextlib.nullcontext() as cache:
        dataset = cached_workloads.build(workload, cache)
        budget = AFTER_FIRST_EPOCH if cache else replace(AFTER_FIRST_EPOCH, warm_up=1.0)
        with import_library(library.partition(",")[0])(dataset, PHOTOS, **settings) as loader:
            return steady_run(loader, budget, 0).rate


def peer_row(workload: str, options: Options) -> dict:
    settings = {name: {"num_workers": CORES} for name in (*KINDS, "Stoker, no cache")}
    if not options.stoker_only:
        settings |= best_settings(next(case for case in CASES if case.workload == "photos"), options)
    calls = {name: (later_rate, name, workload, chosen) for name, chosen in settings.items()}
    rates = interleave(calls, 1)
    peers = [name for name in rates if "Stoker" not in name]
    least = CLOSE_BEHIND * max((rates[name][0] for name in peers), default=0)
    again = {name: call for name, call in calls.items() if rates[name][0] >= least or name not in peers}
    for name, more in interleave(again, options.repeats - 1).items():
        rates[name] += more
    row = {"workload": workload, **{name: with_spread(rates[name]) for name in rates if "Stoker" in name}}
    if peers:
        best = max(peers, key=lambda name: median(rates[name]))
        row["fastest peer"] = f"{best}: {with_spread(rates[best])}"
        row["ratio"] = times(median(rates[KINDS[0]]) / median(rates[best]))
    return row


def first_epoch_row(workload: str, rounds: int) -> dict:
    def seconds(kind: str | None) -> float:
        with new_cache(kind) if kind else contextlib.nullcontext() as cache:
            dataset = cached_workloads.build(workload, cache, size=1024)
            with stoker_loader(dataset, PHOTOS, num_workers=CORES) as loader:
                return 1 / epoch_rate(loader)

    taken: dict = {kind: [] for kind in (None, *KINDS)}
    for number in range(rounds + 1):
        for kind in random.Random(number).sample(list(taken), len(taken)):
            taken[kind].append(seconds(kind))
    ratios = {kind: median_ratio(taken[kind][1:], taken[None][1:]) for kind in KINDS}
    return {"workload": workload} | {
        kind: f"{ratio - 1:+.0%} ±{error:.0%}" for kind, (ratio, error) in ratios.items()
    }


def monai_row(workload: str, files: list[Path], options: Options) -> dict:
    """Each of MONAI's caches gets its fastest loader, and need not copy a hit."""
    from monai import data, transforms

    import stoker

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    records, fixed, drawn = cached_workloads.monai_steps(workload, files)
    whole, batch = transforms.Compose(fixed + drawn), 4 if workload == "volumes" else PHOTOS.batch_size
    workers = {"num_workers": CORES, "persistent_workers": True}
    collate = {"collate_fn": data.list_data_collate} if workload == "volumes" else {}
    loaders = {}
    with contextlib.ExitStack() as stack:
        for kind in KINDS:
            decoded = data.Dataset(records, transforms.Compose(fixed))
            cache = stack.enter_context(new_cache(kind))
            dataset = cache.dataset(decoded, transforms.Compose(drawn) if drawn else None)
            loaders[kind] = stack.enter_context(stoker.DataLoader(dataset, batch, True, **workers, **collate))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        theirs = {
            "CacheDataset": data.CacheDataset(records, whole, progress=False, copy_cache=False),
            "PersistentDataset": data.PersistentDataset(records, whole, folder),
        }
        for name, dataset in theirs.items():
            make = partial(data.DataLoader, dataset, batch_size=batch, shuffle=True)
            threads = {"num_workers": CORES, "use_thread_workers": True}
            tried = [
                make(**workers),
                make(),
                data.ThreadDataLoader(dataset, batch_size=batch, shuffle=True, **threads),
            ]
            epoch_rate(tried[0])
            loaders[name] = max(tried, key=lambda loader: max(epoch_rate(loader) for _ in range(2)))
            del tried
        rounds = [
            {name: epoch_rate(loader) for name, loader in loaders.items()}
            for _ in range(1 + 2 * options.repeats)
        ][1:]
    rates = {name: [each[name] for each in rounds] for name in loaders}
    ratios = [median_ratio(rates[ours], rates[name])[0] for ours, name in zip(KINDS, theirs, strict=True)]
    row = {"workload": workload, **{name: with_spread(values) for name, values in rates.items()}}
    return row | {"ratios": ", ".join(map(times, ratios))}


def read_as_rank(rank: int, ranks: int, workers: int, is_cached: bool, group: str, done, sizes) -> None:
    import stoker

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    torch.distributed.init_process_group("gloo", f"file://{group}", rank=rank, world_size=ranks)
    cache = stoker.Cache()
    dataset = cached_workloads.build("validation", cache if is_cached else None, size=2048)
    sampler = stoker.DistributedSampler(dataset)
    options = {"num_workers": workers, "persistent_workers": True, "prefetch_factor": 2}
    with stoker.DataLoader(dataset, 8, sampler=sampler, **options) as loader:
        for epoch in range(2):
            loader.set_epoch(epoch)
            epoch_rate(loader)
        done.wait()
        sizes[rank] = cache.stats().bytes
        done.wait()
        done.wait()


def shared_megabytes() -> float:
    """The cache's pages are mapped by no process, so they are in no process's size."""
    files = {}
    for process in psutil.Process().children(recursive=True):
        for name in os.listdir(folder := f"/proc/{process.pid}/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(path := f"{folder}/{name}").startswith("/memfd:stoker-cache"):
                    files[os.stat(path).st_ino] = os.stat(path).st_blocks * 512 / 1e6
    return sum(files.values())


def memory_of(ranks: int, workers: int, is_cached: bool) -> tuple[float, float]:
    """The megabytes of the process tree, and of the cache by its own count."""
    context = multiprocessing.get_context("fork")
    done, sizes = context.Barrier(ranks + 1), context.Array("q", ranks)
    with tempfile.TemporaryDirectory() as folder:
        arguments = (ranks, workers, is_cached, f"{folder}/group", done, sizes)
        processes = [context.Process(target=read_as_rank, args=(rank, *arguments)) for rank in range(ranks)]
        for process in processes:
            process.start()
        done.wait()
        done.wait()
        total = tree_megabytes() + shared_megabytes()
        done.wait()
        for process in processes:
            process.join()
    return total, sizes[0] / 1e6


def memory_row(ranks: int, workers: int) -> dict:
    (total, cached), (plain, _) = (in_fresh_process(memory_of, ranks, workers, on) for on in (True, False))
    row = {"ranks x workers": f"{ranks} x {workers}", "cached, MB": cached, "growth, MB": total - plain}
    return row | {"ratio": times((total - plain) / cached)}


def label_of(index: int) -> int:
    return index % 1000


def lookup_rows(sizes: tuple[int, int]) -> list[dict]:
    import stoker

    functions, rows = {}, []
    for size in sizes:
        cache = stoker.Cache()
        functions[size], started = cache.function(label_of), time.perf_counter()
        for index in range(size):
            functions[size](index)
        miss, stats = (time.perf_counter() - started) / size, cache.stats()
        rows.append(
            {"entries": stats.entries, "bytes an entry": stats.bytes / size, "a miss, µs": miss * 1e6}
        )
    taken: dict[int, list[float]] = {size: [] for size in sizes}
    for _ in range(15):
        for size, function in functions.items():
            indices, started = random.choices(range(size), k=LOOKUPS), time.perf_counter()
            for index in indices:
                function(index)
            taken[size].append((time.perf_counter() - started) / LOOKUPS * 1e6)
    for row, size in zip(rows, sizes, strict=True):
        row |= {
            "a hit, µs": median(taken[size]),
            "ratio": times(median_ratio(taken[size], taken[sizes[0]])[0]),
        }
    return rows


def run(options: Options) -> Iterator[Table]:
    plain = list(filter(options.wants, PLAIN))
    cached_workloads.files_of("photos")
    progress("beside the peers")
    yield Table(
        "Samples a second from the second epoch on",
        [peer_row(workload, options) for workload in plain],
        "The peers have no cache, and their best settings for photos. The ratio is of the cache in memory.",
    )
    progress("the first epoch")
    yield Table(
        "The extra time of the first epoch",
        [in_fresh_process(first_epoch_row, name, 3 * options.repeats, timeout=600) for name in plain],
        "Over Stoker without a cache, on 1,024 samples: the median of paired epochs, ± its standard error.",
    )
    progress("beside MONAI")
    beside = [] if options.stoker_only else filter(options.wants, ("photos", "validation", "volumes"))
    yield Table(
        "Samples a second beside MONAI's caches",
        [with_libraries(monai_row, name, cached_workloads.files_of(name)[:2048], options) for name in beside],
        "All run the same MONAI transforms. Each of MONAI's has the fastest of its process, thread and plain "
        "loaders, and `CacheDataset` has `copy_cache=False`. The ratios are of memory to `CacheDataset`, and "
        "of the folder to `PersistentDataset`. This table uses the newest torch.",
    )
    if options.wants("memory"):
        yield Table(
            "The growth of the process tree with a cache",
            [memory_row(ranks, workers) for ranks, workers in ((1, 2), (1, 8), (8, 1))],
            "After two epochs of 2,048 validation samples, over the same job without one.",
        )
    if options.wants("entries"):
        sizes = (100_000, 300_000 if options.quick else 10_000_000)
        yield Table(
            "The cost of a look-up among small entries",
            in_fresh_process(lookup_rows, sizes, timeout=900),
            "Integers by integer, in memory, read in random order.",
        )
