"""Stoker and its peers behind one interface, and the settings that each peer may choose its best from.

Every loader gives shuffled epochs of collated batches, and keeps its workers between epochs where it can.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils.data import BatchSampler, Dataset, IterableDataset, RandomSampler, default_collate

from bench.measure import Budget, Run, steady_run
from bench.workloads import CORES, WORKLOADS, Workload

PEERS = ("torch", "torchdata", "SPDL", "Grain")

warnings.filterwarnings("ignore", "This DataLoader will create")
warnings.filterwarnings("ignore", "'set_vital' is deprecated")


@dataclass
class Epochs:
    """An iterable whose every pass is a new call of `start`."""

    start: Callable[[], Iterable]

    def __iter__(self) -> Iterator:
        return iter(self.start())


def torch_style(loader_class: type, dataset: Dataset, workload: Workload, **settings) -> Iterable:
    """A loader with torch's signature. Its workers are persistent unless `settings` says otherwise."""
    settings.setdefault("persistent_workers", settings.get("num_workers", 0) > 0)
    shuffle = not isinstance(dataset, IterableDataset)
    return loader_class(dataset, workload.batch_size, shuffle, collate_fn=workload.collate_fn, **settings)


def index_batches(dataset: Dataset, workload: Workload) -> BatchSampler:
    return BatchSampler(RandomSampler(dataset), workload.batch_size, drop_last=False)


def load_batch(dataset: Dataset, indices: list[int]):
    return default_collate([dataset[i] for i in indices])


_worker_dataset = None


def _start_worker(dataset: Dataset) -> None:
    global _worker_dataset
    _worker_dataset = dataset
    torch.set_num_threads(1)


def _load_in_worker(indices: list[int]):
    return load_batch(_worker_dataset, indices)


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    """Loading threads that each spread their operators over all cores only get in one another's way."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def stoker_loader(dataset, workload, **settings):
    import stoker

    with torch_style(stoker.DataLoader, dataset, workload, **settings) as loader:
        yield loader


@contextlib.contextmanager
def torch_loader(dataset, workload, **settings):
    yield torch_style(torch.utils.data.DataLoader, dataset, workload, **settings)


@contextlib.contextmanager
def torchdata_loader(dataset, workload, nodes=None, per="batch", **settings):
    """StatefulDataLoader, or with `nodes="thread"` or `"process"` a graph of torchdata.nodes."""
    from torchdata import nodes as tn
    from torchdata.stateful_dataloader import StatefulDataLoader

    if nodes is None:
        yield torch_style(StatefulDataLoader, dataset, workload, snapshot_every_n_steps=None, **settings)
        return
    parallel = partial(tn.ParallelMapper, method=nodes, snapshot_frequency=0, **settings)
    with one_torch_thread():
        if per == "batch":
            node = parallel(tn.SamplerWrapper(index_batches(dataset, workload)), partial(load_batch, dataset))
        else:
            samples = parallel(tn.SamplerWrapper(RandomSampler(dataset)), dataset.__getitem__)
            node = tn.Mapper(tn.Batcher(samples, workload.batch_size, drop_last=False), default_collate)
        yield tn.Loader(node)


@contextlib.contextmanager
def spdl_loader(dataset, workload, threads=0, processes=0, per="batch", ahead=0, in_order=True):
    """A pipeline for each epoch, over one pool. SPDL's own torch-style loader restarts its pool each time."""
    from spdl.pipeline import PipelineBuilder

    if processes:
        pool = ProcessPoolExecutor(processes, initializer=_start_worker, initargs=(dataset,))
        pool.submit(int).result()  # forks now, before the pipeline has threads
    else:
        pool = ThreadPoolExecutor(threads)
    parallel = {
        "executor": pool,
        "concurrency": ahead or 2 * (processes or threads),
        "output_order": "input" if in_order else "completion",
    }

    async def source(sampler):  # SPDL would read a plain iterable through one more thread
        for item in sampler:
            yield item

    def epoch():
        builder = PipelineBuilder()
        if per == "batch":
            load = _load_in_worker if processes else partial(load_batch, dataset)
            builder.add_source(source(index_batches(dataset, workload))).pipe(load, **parallel)
        else:
            builder.add_source(source(RandomSampler(dataset))).pipe(dataset.__getitem__, **parallel)
            builder.aggregate(workload.batch_size).pipe(default_collate)
        pipeline = builder.add_sink(4).build(num_threads=1, max_failures=0)
        with pipeline.auto_stop():
            yield from pipeline

    with one_torch_thread(), pool:
        yield Epochs(epoch)


@contextlib.contextmanager
def grain_loader(dataset, workload, threads=0, processes=0, per="batch", ahead=0, collate="numpy"):
    """Grain's processes last as long as their iterator, so with them the epochs are cut from one stream."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batching = {
        "batch_size": workload.batch_size,
        "batch_fn": default_collate if collate == "torch" else None,
    }
    reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=ahead or 2 * threads)
    seeds = itertools.count()

    def batches(repeat: bool):
        samples = grain.MapDataset.source(dataset).shuffle(next(seeds))
        samples = samples.repeat() if repeat else samples
        if per == "batch":
            return samples.batch(**batching).to_iter_dataset(reading)
        return samples.to_iter_dataset(reading).batch(**batching)

    def epoch():
        with contextlib.closing(iter(batches(repeat=False))) as iterator:
            yield from iterator

    if not processes:
        with one_torch_thread() if threads else contextlib.nullcontext():
            yield Epochs(epoch)
        return
    options = grain.MultiprocessingOptions(processes, per_worker_buffer_size=2)
    stream = batches(repeat=True).mp_prefetch(options, worker_init_fn=_limit_grain_worker)
    with contextlib.closing(iter(stream)) as iterator:
        # The workers take seconds to import torch, which a short search must not count against them.
        started = itertools.chain(list(itertools.islice(iterator, processes)), iterator)
        yield Epochs(lambda: itertools.islice(started, math.ceil(len(dataset) / workload.batch_size)))


def _limit_grain_worker(index: int, count: int) -> None:
    torch.set_num_threads(1)


# Each library's loader, and the modules to import before the clock starts.
LIBRARIES = {
    "Stoker": (stoker_loader, ["stoker.loader.data_loader"]),
    "torch": (torch_loader, []),
    "torchdata": (torchdata_loader, ["torchdata.nodes", "torchdata.stateful_dataloader"]),
    "SPDL": (spdl_loader, ["spdl.pipeline"]),
    "Grain": (grain_loader, ["grain"]),
}


def import_library(library: str) -> Callable[..., contextlib.AbstractContextManager[Iterable]]:
    """The library's `open_loader(dataset, workload, **settings)`."""
    open_loader, modules = LIBRARIES[library]
    for module in modules:
        importlib.import_module(module)
    return open_loader


def run_loader(library: str, workload: str, settings: dict, budget: Budget, size: int | None = None) -> Run:
    spec = WORKLOADS[workload]
    dataset = spec.build(size) if size else spec.build()
    open_loader = import_library(library)
    started = time.perf_counter()
    with open_loader(dataset, spec, **settings) as loader:
        return steady_run(loader, budget, started)


def settings_for_computing(workload: Workload) -> dict[str, list[dict]]:
    """What the peers try where the cores are the limit."""
    processes = sorted({max(2, CORES // 2), CORES})
    threads = sorted({2, *processes})  # where they queue for the GIL, few are best on any machine
    return {
        "torch": [{"num_workers": n} for n in workload.workers],
        "torchdata": [
            *({"num_workers": n} for n in (0, *processes)),
            *({"nodes": "thread", "num_workers": n} for n in threads),
            *({"nodes": "process", "num_workers": n} for n in processes),
        ],
        "SPDL": [
            *({"threads": n} for n in sorted({1, *threads, max(workload.workers)})),
            *({"processes": n} for n in processes),
        ],
        "Grain": [
            *({"threads": n, "collate": collate} for n in (0, *threads) for collate in ("numpy", "torch")),
            *({"processes": n} for n in processes),
        ],
    }


def settings_for_waiting(workload: Workload, reads: int, in_order: bool) -> dict[str, list[dict]]:
    """What the peers try where samples wait. None gets more `reads` at once than Stoker."""
    workers = {"num_workers": max(workload.workers), "in_order": in_order}
    samples = {"per": "sample", "in_order": in_order}
    return {
        "torch": [workers | {"prefetch_factor": n} for n in (2, 16)],
        "torchdata": [workers | {"prefetch_factor": 16}, samples | {"nodes": "thread", "num_workers": reads}],
        "SPDL": [
            {"threads": reads, "ahead": 128, "in_order": in_order},
            samples | {"threads": reads, "ahead": 1024},
        ],
        "Grain": [{"per": "sample", "threads": reads, "ahead": n} for n in (500, 2000)],
    }
