"""Timing a loader, and reading what its processes hold. A loader is anything that iterates as one epoch."""

from __future__ import annotations

import contextlib
import mmap
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import median, stdev
from typing import Any

import numpy as np
import psutil
import torch


def consume(batch: Any) -> int:
    """Read every page of the batch, as a trainer would, and return its number of samples.

    Without this, a loader that maps new memory for each batch would never pay for its page faults.
    """
    if isinstance(batch, torch.Tensor):
        batch = batch.numpy()
    if isinstance(batch, np.ndarray):
        batch.ravel("K")[:: mmap.PAGESIZE // batch.itemsize].tobytes()
        return len(batch)
    return max(map(consume, batch.values() if isinstance(batch, Mapping) else batch))


def epoch_rate(loader: Iterable) -> float:
    """Samples a second over one pass."""
    start = time.perf_counter()
    return sum(map(consume, loader)) / (time.perf_counter() - start)


@dataclass(frozen=True)
class Turns:
    """The rates of loaders that took turns at short epochs: blocks of rounds, each a rate by loader."""

    blocks: list[list[dict[str, float]]]

    @property
    def rounds(self) -> list[dict[str, float]]:
        return [rates for block in self.blocks for rates in block]

    def rate(self, name: str) -> float:
        return median(rates[name] for rates in self.rounds)

    def ratio(self, name: str, other: str) -> tuple[float, float]:
        """The median ratio of two loaders' rates in one round, and its standard error.

        The error comes from how the blocks differ, so it covers the luck of one loader's memory and workers.
        """

        def middle(rounds: list[dict[str, float]]) -> float:
            return median(rates[name] / rates[other] for rates in rounds)

        return middle(self.rounds), stdev(map(middle, self.blocks)) / len(self.blocks) ** 0.5

    def extra_time(self, name: str, baseline: str) -> str:
        ratio, error = self.ratio(baseline, name)
        return f"{ratio - 1:+.1%} ±{error:.1%}"


def alternate(
    openers: Mapping[str, Callable[[], contextlib.AbstractContextManager[Iterable]]],
    seconds: float,
    blocks: int,
) -> Turns:
    """Compare loaders more finely than a machine's speed drifts, by many short epochs in one process.

    Each block has new loaders, and an epoch of each that is not timed. Each round has a new order.
    """
    measured, shuffler = [], random.Random(0)
    for _ in range(blocks):
        with contextlib.ExitStack() as stack:
            names = shuffler.sample(list(openers), len(openers))
            loaders = {name: stack.enter_context(openers[name]()) for name in names}
            for loader in loaders.values():
                epoch_rate(loader)
            rounds, deadline = [], time.perf_counter() + seconds / blocks
            while time.perf_counter() < deadline:
                shuffler.shuffle(names)
                rounds.append({name: epoch_rate(loaders[name]) for name in names})
            measured.append(rounds)
    return Turns(measured)


def process_tree() -> list[psutil.Process]:
    me = psutil.Process()
    return [me, *me.children(recursive=True)]


def tree_megabytes() -> float:
    """The proportional set size of this process and its descendants: a shared page counts once."""
    total = 0
    for process in process_tree():
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)  # only Linux has pss
    return total / 1e6


def tree_descriptors() -> int:
    return sum(process.num_fds() for process in process_tree())


@dataclass(frozen=True)
class Budget:
    """The seconds that each part of a measurement may take."""

    warm_up: float = 1.0  # or `warm_up_epochs`, if those end sooner
    at_least: float = 1.0
    at_most: float = 4.0  # a slow loader is cut off here, inside its epoch
    memory: float = 0.4
    warm_up_epochs: int = 1


QUICK = Budget(warm_up=0.3, at_least=0.3, at_most=1.0, memory=0.1)


@dataclass(frozen=True)
class Run:
    """What one fresh process measured of a loader."""

    rate: float  # samples a second
    first_batch: float  # seconds
    megabytes: float


def steady_run(loader: Iterable, budget: Budget, started: float) -> Run:
    """Time a loader whose construction began at `started`, by `time.perf_counter`.

    The timing ends at the place in an epoch where it began. So it holds whole epochs with their starts and
    ends, and what was read ahead before it is balanced by what is read ahead at its end. Memory is sampled
    afterwards, so that sampling takes nothing from the timing.
    """
    with contextlib.closing(_endless(loader)) as steps:
        next(steps)
        first_arrival, epochs = time.perf_counter(), 0
        for place, _ in steps:
            epochs += place == 0
            if epochs == budget.warm_up_epochs or time.perf_counter() - first_arrival > budget.warm_up:
                break

        start, first_place, samples = time.perf_counter(), place, 0
        for place, size in steps:
            samples += size
            elapsed = time.perf_counter() - start
            if elapsed > (budget.at_least if place == first_place else budget.at_most):
                break

        peak, deadline = 0.0, time.perf_counter() + budget.memory
        while time.perf_counter() < deadline:
            next(steps)
            peak = max(peak, tree_megabytes())
    return Run(samples / elapsed, first_arrival - started, peak)


def _endless(loader: Iterable) -> Iterator[tuple[int, int]]:
    """(Batches so far in this epoch, samples consumed) for each batch, and (0, 0) between epochs."""
    while True:
        for place, batch in enumerate(loader, 1):
            yield place, consume(batch)
        yield 0, 0
