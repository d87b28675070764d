"""What `uneven=` adds to a training step of 10 ms, on two gloo ranks."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.utils.data import IterableDataset, get_worker_info

from bench.harness import Options, Table, progress

STEP_SECONDS = 0.01
WARM_UP_STEPS = 10
OPTIONS = (None, "drop", "pad")
LOADERS = {
    "map-style, 1 worker": (False, 1),
    "map-style, no workers": (False, 0),
    "iterable, 1 worker": (True, 1),
    "iterable, no workers": (True, 0),
}


class Numbers(IterableDataset):
    def __init__(self, size: int) -> None:
        self.size = size

    def __iter__(self) -> Iterator[int]:
        info = get_worker_info()
        return iter(range(info.id, self.size, info.num_workers) if info else range(self.size))


def step_seconds(is_stream: bool, workers: int, uneven: str | None, steps: int) -> tuple[float, float]:
    """In `next()`, and in all. They are means, so that a cost on only some steps shows."""
    import stoker

    size, gradient, fetching = 8 * (WARM_UP_STEPS + steps), torch.zeros(1), 0.0
    data = Numbers(size) if is_stream else range(size)
    with stoker.DataLoader(data, 8, num_workers=workers, uneven=uneven) as loader:
        batches = iter(loader)
        for step in range(WARM_UP_STEPS + steps):
            asked = time.perf_counter()
            if step == WARM_UP_STEPS:
                started, fetching = asked, 0.0
            next(batches)
            fetching += time.perf_counter() - asked
            time.sleep(STEP_SECONDS)
            dist.all_reduce(gradient)
        return fetching / steps, (time.perf_counter() - started) / steps


def run_rank(rank: int, port: int, labels: list[str], steps: int, repeats: int, path: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=2)
    seconds = {label: {uneven: [] for uneven in OPTIONS} for label in labels}
    for label in labels:
        for _ in range(repeats):
            for uneven in OPTIONS:
                seconds[label][uneven].append(step_seconds(*LOADERS[label], uneven, steps))
    if rank == 0:
        torch.save(seconds, path)
    dist.destroy_process_group()


def row(label: str, seconds: dict[str | None, list[tuple[float, float]]]) -> dict:
    def added(uneven: str, part: int) -> str:
        pairs = zip(seconds[uneven], seconds[None], strict=True)
        return f"{median(each[part] - plain[part] for each, plain in pairs) / STEP_SECONDS:+.1%}"

    return {
        "loader": label,
        **{f'`"{uneven}"`, in `next()`': added(uneven, 0) for uneven in OPTIONS[1:]},
        **{f'`"{uneven}"`, whole step': added(uneven, 1) for uneven in OPTIONS[1:]},
    }


def run(options: Options) -> Iterator[Table]:
    labels = [label for label in LOADERS if options.wants(label)]
    if not labels:
        return
    progress("two ranks")
    steps, repeats = (10, 1) if options.quick else (40, options.repeats + 2)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # as torchrun's agent has
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "seconds.pt")
        torch.multiprocessing.spawn(run_rank, (store.port, labels, steps, repeats, path), nprocs=2)
        seconds = torch.load(path)
    yield Table(
        "What `uneven=` adds, as a share of a 10 ms step",
        [row(label, seconds[label]) for label in labels],
        "Two gloo ranks with equally many batches. A step sleeps for 10 ms and then does an all-reduce. "
        "Passes with and without the option take turns. The whole step also has the noise of the all-reduce.",
    )
