"""Train a small network on a folder of images, once with torch's loader and once with Stoker's.

Both run the same dataset code, but Stoker's cache decodes each photograph only once. The crops and flips are
new in every epoch, and the losses are equal, bit for bit. Files that cannot be read are left out and listed.
"""

from __future__ import annotations

import argparse
import logging
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torch import nn
from torch.utils.data import Dataset, default_collate

import stoker
from image_folder import FolderError, ImageFolder, read_and_shrink, write_sample_folder

console = Console(markup=False, emoji=False, highlight=False)  # file names are shown as they are


class NoneIfUnreadable(Dataset):
    """With `collate_readable`, what torch's loader needs in place of `on_error="skip"`."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int):
        try:
            return self.dataset[index]
        except Exception:
            return None


def collate_readable(samples: list):
    readable = [sample for sample in samples if sample is not None]
    return default_collate(readable) if readable else None


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    images: list[int] = field(default_factory=list)  # for each epoch
    seconds: list[float] = field(default_factory=list)

    def rate(self, epochs: slice) -> float:
        return sum(self.images[epochs]) / sum(self.seconds[epochs])


def network(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, kernel_size=8, stride=8),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, classes),
    )


def train(name: str, loader: torch.utils.data.DataLoader, classes: int, epochs: int) -> Run:
    torch.manual_seed(0)  # the weights, the shuffle and the workers' crops all follow from this
    model = network(classes)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    run = Run()
    with Progress(console=console, auto_refresh=False) as progress:  # no thread of its own to be forked
        bar = progress.add_task(f"{name:6}", total=epochs * len(loader))
        for epoch in range(1, epochs + 1):
            start, count = time.perf_counter(), 0
            for images, labels in filter(None, loader):
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.losses.append(loss.item())
                count += len(labels)
                progress.update(bar, advance=1, refresh=len(run.losses) % 8 == 0)
            run.images.append(count)
            run.seconds.append(time.perf_counter() - start)
            progress.update(bar, completed=epoch * len(loader))
    return run


def warm_up(classes: int) -> None:
    """torch's first step is slow, and whichever loader ran first would be blamed for it."""
    network(classes)(torch.zeros(2, 3, 32, 32)).sum().backward()


def report(theirs: Run, ours: Run) -> None:
    spans = {"images a second, first epoch": slice(1)}
    if len(ours.seconds) > 1:
        spans |= {"from the second epoch on": slice(1, None), "overall": slice(None)}
    table = Table("", "torch", "Stoker with its cache", "gain")
    for name, epochs in spans.items():
        before, after = theirs.rate(epochs), ours.rate(epochs)
        table.add_row(name, f"{before:,.0f}", f"{after:,.0f}", f"{after / before:.1f}x")
    table.add_section()
    for name, step in (("first loss", 0), ("last loss", -1)):
        table.add_row(name, f"{theirs.losses[step]:.6f}", f"{ours.losses[step]:.6f}")
    console.print(table)


def say(text: str) -> None:
    """Print one line, also if a file's name is not valid in the terminal's encoding."""
    console.print(text.encode(console.encoding, "backslashreplace").decode(console.encoding), soft_wrap=True)


def compare(folder: Path, epochs: int, batch_size: int, workers: int) -> bool:
    dataset = ImageFolder(folder)
    classes = len(dataset.classes)
    say(f"{len(dataset):,} image files in {classes} classes")
    warm_up(classes)
    options = {"batch_size": batch_size, "shuffle": True, "num_workers": workers, "persistent_workers": True}

    loader = torch.utils.data.DataLoader(NoneIfUnreadable(dataset), collate_fn=collate_readable, **options)
    theirs = train("torch", loader, classes, epochs)
    del loader  # which ends its workers

    cache = stoker.Cache()
    dataset = ImageFolder(folder, read=cache.function(read_and_shrink))  # decode once, augment each time
    with stoker.DataLoader(dataset, on_error="skip", max_errors=None, **options) as loader:
        ours = train("Stoker", loader, classes, epochs)
        skipped = sorted(loader.errors, key=lambda bad: bad.index)

    if not ours.losses and skipped:
        raise FolderError(f"no image in {folder} could be read; the first gave: {reason(skipped[0].error)}")
    if skipped:
        say(f"Skipped {len(skipped)} of {len(dataset):,} files:")
    for bad in skipped:
        say(f"  {dataset.files[bad.index][0].relative_to(folder)}: {reason(bad.error)}")
    report(theirs, ours)
    say(f"Cache: {cache.stats()}")
    equal = ours.losses == theirs.losses
    say(f"All {len(ours.losses)} losses are equal." if equal else "The losses differ.")
    return equal


def reason(error: object) -> str:
    """The last line of an error, which may hold a worker's whole traceback."""
    return (str(error).strip() or repr(error)).splitlines()[-1]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="one subfolder a class (default: a sample)")
    parser.add_argument("--epochs", type=positive, default=10)
    parser.add_argument("--batch-size", type=positive, default=32)
    parser.add_argument("--workers", type=positive, default=2)
    args = parser.parse_args(argv)

    with tempfile.TemporaryDirectory() as sample:
        if args.folder is None:
            say("Writing a folder of sample photographs...")
            write_sample_folder(Path(sample))
        try:
            return (
                0 if compare(args.folder or Path(sample), args.epochs, args.batch_size, args.workers) else 1
            )
        except (FolderError, PermissionError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 2


if __name__ == "__main__":
    torch.set_num_threads(1)  # the network is tiny: leave the cores to the workers
    # Stoker logs each bad file in each epoch. Here they are listed once, at the end.
    logging.getLogger("stoker").setLevel(logging.ERROR)
    sys.exit(main())
