"""The share of a training step for which a GPU waits for its batch, beside torch with pinned memory."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterable, Iterator
from statistics import median

import torch
from torch import nn
from torch.utils.data import Dataset

from bench.harness import Options, Table, in_fresh_process, interleave, progress, with_spread
from bench.workloads import Tokens

BATCH_SIZE = 64
WARM_UP_STEPS = 20
# Name: whether the images travel as uint8 and pass a frozen encoder, or travel as the model's float input.
WORKLOADS = {"copy": False, "encode": True}
SMALL_BATCH_SIZE = 8


class Images(Dataset):
    """Ready-made images, so that the workers keep up and the copy is what is measured."""

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        self.size = size
        self.images = torch.randint(256, (64, 3, 224, 224), dtype=dtype)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index % len(self.images)], index % 10


class Encode(nn.Module):
    """A small frozen encoder, as a `device_transform`."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 3, 3, padding=1))

    def forward(self, batch: list[torch.Tensor]) -> list[torch.Tensor]:
        images, labels = batch
        return [self.layers(images.float() / 127.5 - 1), labels]


def classifier() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise((3, 64, 128, 256, 512)):
        layers += [nn.Conv2d(before, after, 3, stride=2), nn.BatchNorm2d(after), nn.ReLU()]
        layers += [nn.Conv2d(after, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def device_batches(library: str, encoded: bool, steps: int, device: str) -> Iterator[list[torch.Tensor]]:
    dataset = Images(steps * BATCH_SIZE, torch.uint8 if encoded else torch.float32)
    encode = Encode().eval().to(device) if encoded else None
    workers = min(8, os.cpu_count() or 1)
    if library == "Stoker":
        import stoker

        with stoker.DataLoader(
            dataset, BATCH_SIZE, num_workers=workers, device=device, device_transform=encode
        ) as loader:
            yield from loader
        return
    for batch in torch.utils.data.DataLoader(dataset, BATCH_SIZE, num_workers=workers, pin_memory=True):
        batch = [tensor.to(device, non_blocking=True) for tensor in batch]
        with torch.no_grad():
            batch = encode(batch) if encode else batch
        yield batch


def measure(library: str, encoded: bool, steps: int) -> tuple[float, float]:
    """(The share of time that the trainer's stream spends between steps, samples a second)."""
    model = classifier().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    marks = []
    for images, labels in device_batches(library, encoded, WARM_UP_STEPS + steps, "cuda"):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()  # it fires only once the batch is ready on the device
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        end.record()
        marks.append((start, end))
    torch.cuda.synchronize()
    busy = sum(start.elapsed_time(end) for start, end in marks[WARM_UP_STEPS:])
    whole = marks[WARM_UP_STEPS - 1][1].elapsed_time(marks[-1][1])
    return 1 - busy / whole, steps * BATCH_SIZE / (whole / 1000)


def small_step_times(workers: int, steps: int, rounds: int, device: str = "cuda") -> dict[str, list[float]]:
    """Microseconds a step of a model so small that the host is the limit, in epochs that take turns."""
    import stoker

    model = nn.Sequential(nn.Embedding(50_000, 16), *(nn.Linear(16, 16) for _ in range(6))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    dataset = Tokens(steps * SMALL_BATCH_SIZE)
    settings = {"batch_size": SMALL_BATCH_SIZE, "num_workers": workers, "persistent_workers": workers > 0}

    def epoch(loader: Iterable[dict[str, torch.Tensor]], moves: bool) -> float:
        start = time.perf_counter()
        for batch in loader:
            if moves:
                batch = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
            optimizer.zero_grad()
            loss = model(batch["input_ids"]).mean()
            loss.backward()
            optimizer.step()
        loss.item()  # waits for the device
        return (time.perf_counter() - start) / steps * 1e6

    with (
        stoker.DataLoader(dataset, device=device, **settings) as staged,
        stoker.DataLoader(dataset, pin_memory=True, **settings) as pinned,
    ):
        loaders = {
            "Stoker, `device`": (staged, False),
            "Stoker, `pin_memory`": (pinned, True),
            "torch": (torch.utils.data.DataLoader(dataset, pin_memory=True, **settings), True),
        }
        measured = [{name: epoch(*loader) for name, loader in loaders.items()} for _ in range(1 + rounds)]
    return {name: [times[name] for times in measured[1:]] for name in loaders}


def small_steps(options: Options) -> Table:
    steps, rounds = (30, 1) if options.quick else (200, 9)
    rows = []
    for workers in (0, 4):
        times = in_fresh_process(small_step_times, workers, steps, rounds)
        rows.append({"workers": workers, **{name: with_spread(values) for name, values in times.items()}})
    note = (
        "The tokens workload, 140 KB a batch, and a model so small that the host is the limit. The loaders "
        f"take turns at {rounds} epochs in one process. With `pin_memory`, the loop does the copies."
    )
    return Table("Microseconds a training step with small batches", rows, note)


def gpu_name() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def run(options: Options) -> Iterator[Table]:
    workloads = [name for name in WORKLOADS if options.wants(name)]
    if not (workloads or options.wants("tokens")):
        return
    gpu = in_fresh_process(gpu_name)
    if gpu is None:
        progress("skipped: no CUDA device")
        return
    libraries = ("Stoker",) if options.stoker_only else ("Stoker", "torch")
    steps, rows = 30 if options.quick else 200, []
    for name in workloads:
        calls = {library: (measure, library, WORKLOADS[name], steps) for library in libraries}
        row = {"workload": name}
        for library, runs in interleave(calls, options.repeats).items():
            shares, rates = zip(*runs, strict=True)
            row |= {f"{library}, idle": f"{median(shares):.1%}", f"{library}, samples/s": with_spread(rates)}
        rows.append(row)
    note = (
        f"On {gpu}. torch uses `pin_memory` and `non_blocking`. Idle is the time between two steps on the "
        "trainer's stream, which for torch includes the copy and the encoder. Work on a side stream can "
        "slow the step itself, so read the samples a second too."
    )
    yield Table("Idle share of a training step", rows, note)
    if options.wants("tokens"):
        yield small_steps(options)
