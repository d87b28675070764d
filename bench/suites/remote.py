"""Workers on Ray, over loopback: beside rpcdataloader, from 1 to 8 workers, and the trainer's CPU time."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import socket
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

from bench.harness import Options, Table, in_fresh_process, progress, times, with_spread
from bench.measure import consume
from bench.workloads import WORKLOADS

WORKERS = 2
# The samples of one epoch: enough that its start and end weigh little.
COMPARED = {"tokens": 16_000, "clips": 128, "photos": 1024}
WORKER_COUNTS = (1, 2, 4, 8)
LATENCY_BATCHES = 4  # a worker, in one epoch
PEER = "rpcdataloader"


@dataclass(frozen=True)
class Epoch:
    """What one epoch from remote workers measured."""

    rate: float  # samples a second
    trainer_ms: float  # CPU time a batch, in all threads of the trainer's process
    raylet_ms: float


@contextlib.contextmanager
def offline_ray() -> Iterator[psutil.Process]:
    """A Ray that reports no usage, asks no cloud where it runs and stays on loopback. Gives its raylet."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        os.environ.update(RAY_TMPDIR=home, RAY_worker_niceness="0")  # the peer's priority
        import ray

        ray.init(
            "local",
            num_cpus=max(WORKER_COUNTS),
            include_dashboard=False,
            logging_level=logging.ERROR,
            _system_config={"enable_worker_prestart": False},
        )
        try:
            yield next(child for child in psutil.Process().children() if child.name() == "raylet")
        finally:
            ray.shutdown()


@contextlib.contextmanager
def peer_workers() -> Iterator[list[str]]:
    """Forked, so this comes before Ray starts its threads."""
    from rpcdataloader import run_worker

    with contextlib.ExitStack() as stack:
        addresses = []
        for _ in range(WORKERS):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = probe.getsockname()
            worker = multiprocessing.get_context("fork").Process(target=run_worker, args=address)
            worker.start()
            stack.callback(worker.join)
            stack.callback(worker.kill)
            addresses.append("{}:{}".format(*address))
        yield addresses


def ray_loader(workload: str, size: int, workers: int) -> Iterable:
    import stoker

    spec = WORKLOADS[workload]
    options = {"num_workers": workers, "persistent_workers": True, "executor": "ray"}
    return stoker.DataLoader(spec.build(size), spec.batch_size, shuffle=True, **options)


def peer_loader(workload: str, size: int, addresses: list[str]) -> Iterable:
    from rpcdataloader import RPCDataloader, RPCDataset

    spec = WORKLOADS[workload]
    return RPCDataloader(RPCDataset(addresses, spec.build, size), spec.batch_size, shuffle=True)


def one_epoch(loader: Iterable, raylet: psutil.Process) -> Epoch:
    def clocks() -> tuple[float, ...]:
        return time.perf_counter(), time.process_time(), sum(raylet.cpu_times()[:2])

    before, sizes = clocks(), list(map(consume, loader))
    seconds, trainer, relay = (end - start for start, end in zip(before, clocks(), strict=True))
    return Epoch(sum(sizes) / seconds, 1e3 * trainer / len(sizes), 1e3 * relay / len(sizes))


def compare(workload: str, options: Options) -> dict[str, list[Epoch]]:
    """Whole epochs, taking turns so that drift falls on both alike."""
    size = COMPARED[workload] // (4 if options.quick else 1)
    with contextlib.ExitStack() as stack:
        addresses = None if options.stoker_only else stack.enter_context(peer_workers())
        raylet = stack.enter_context(offline_ray())
        loaders = {"Stoker": stack.enter_context(ray_loader(workload, size, WORKERS))}
        if addresses:
            loaders[PEER] = peer_loader(workload, size, addresses)
        epochs = defaultdict(list)
        for _ in range(1 + options.repeats):
            for name, loader in loaders.items():
                epochs[name].append(one_epoch(loader, raylet))
    return {name: measured[1:] for name, measured in epochs.items()}  # the first starts the workers


def scale(options: Options) -> dict[int, float]:
    rates, batch_size = {}, WORKLOADS["latency"].batch_size
    with offline_ray() as raylet:
        for workers in WORKER_COUNTS:
            batches = workers * (1 if options.quick else LATENCY_BATCHES)
            with ray_loader("latency", batches * batch_size, workers) as loader:
                one_epoch(loader, raylet)
                rates[workers] = one_epoch(loader, raylet).rate
    return rates


def rate_row(workload: str, epochs: dict[str, list[Epoch]]) -> dict:
    rates = {name: [epoch.rate for epoch in measured] for name, measured in epochs.items()}
    row = {"workload": workload, **{name: with_spread(values) for name, values in rates.items()}}
    if PEER in rates:
        row["ratio"] = times(median(rates["Stoker"]) / median(rates[PEER]))
    return row


def cost_row(workload: str, epochs: dict[str, list[Epoch]]) -> dict:
    trainer = {name: median(epoch.trainer_ms for epoch in measured) for name, measured in epochs.items()}
    return {
        "workload": workload,
        **trainer,
        "Ray's raylet": median(epoch.raylet_ms for epoch in epochs["Stoker"]),
        "Stoker's batches a second on one core": 1e3 / trainer["Stoker"],
    }


def run(options: Options) -> Iterator[Table]:
    results = {}
    for workload in filter(options.wants, COMPARED):
        progress(workload)
        results[workload] = in_fresh_process(compare, workload, options, timeout=600)
    yield Table(
        "Samples a second from remote workers",
        [rate_row(*result) for result in results.items()],
        f"{WORKERS} workers on the trainer's machine, in whole shuffled epochs. Ray's workers share one node "
        "with the trainer, so their batches pass through its object store and not through a socket.",
    )
    yield Table(
        "The trainer's CPU time a remote batch, in milliseconds",
        [cost_row(*result) for result in results.items()],
        "All threads of the trainer's process, which also reads every page of each batch.",
    )
    if options.wants("latency"):
        progress("latency")
        rates = in_fresh_process(scale, options, timeout=600)
        yield Table(
            "Samples a second from 1 to 8 Ray workers",
            [
                {"workers": workers, "samples a second": rate, "speed-up": rate / rates[1]}
                for workers, rate in rates.items()
            ],
            "The latency workload, whose samples wait 20 ms each: one worker gives 50 a second at best.",
        )
