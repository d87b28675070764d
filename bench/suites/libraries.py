"""What it costs to find, save and seed a dataset's private generators, with albumentations and MONAI."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils.data import Dataset

from bench.contenders import Epochs, stoker_loader, torch_loader
from bench.harness import MeasurementFailed, Options, Table, in_fresh_process, progress
from bench.measure import Turns, alternate
from bench.suites.drop_in import WORKERS
from bench.workloads import WORKLOADS, photo_files

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venv-libraries" / "bin" / "python"
PHOTOS = 256  # in an epoch
CHEAP = {"rows": 20_000, "tokens": 1_500}  # epochs of 25 ms
PATHS, PAIRS = 10_000_000, 15


class AlbumentationsPhotos(Dataset):
    def __init__(self, files: list[Path]) -> None:
        import albumentations as A
        import cv2

        cv2.setNumThreads(0)
        self.files, self.read = files, partial(cv2.imread, flags=cv2.IMREAD_COLOR_RGB)
        self.transform = A.Compose(
            [
                A.RandomResizedCrop((224, 224)),
                A.HorizontalFlip(),
                A.OneOf([A.MotionBlur(), A.GaussianBlur(), A.Sharpen()], p=0.3),
                A.OneOf([A.RandomBrightnessContrast(), A.HueSaturationValue(), A.RandomGamma()], p=0.8),
                A.CoarseDropout(p=0.25),
                A.Normalize(),
                A.ToTensorV2(),
            ]
        )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, i: int) -> tuple:
        return self.transform(image=self.read(str(self.files[i])))["image"], i


class MonaiPhotos(Dataset):
    def __init__(self, files: list[Path]) -> None:
        from monai import transforms as T

        self.files = files
        self.transform = T.Compose(
            [
                T.EnsureChannelFirst(channel_dim=-1),
                T.RandSpatialCrop((224, 224)),
                T.ScaleIntensity(),
                T.RandFlip(prob=0.5, spatial_axis=1),
                T.RandRotate90(prob=0.5),
                T.RandScaleIntensity(0.1, prob=0.5),
                T.RandShiftIntensity(0.1, prob=0.5),
                T.RandAdjustContrast(prob=0.3),
                T.ToTensor(track_meta=False),
            ]
        )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, i: int) -> tuple:
        from PIL import Image

        return self.transform(np.array(Image.open(self.files[i]))), i


PIPELINES = {"albumentations": AlbumentationsPhotos, "MONAI": MonaiPhotos}


class Paths(Dataset):
    def __init__(self, size: int) -> None:
        self.paths = [f"/data/train/{i % 1000}/{i}.jpg" for i in range(size)]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, i: int) -> int:
        return len(self.paths[i])


class EmptyWalk:
    """Takes the place of Stoker's walk through a dataset, and finds nothing."""

    links, names, differs_by_process = SimpleNamespace(have_changed=bool), (), False

    def __init__(self, *_: Any) -> None:
        pass


def looking(looks: bool) -> contextlib.AbstractContextManager:
    """Stoker has no such switch, so its walk is patched out. Workers that are forked meanwhile keep that."""
    from stoker.state.contents import Contents
    from stoker.state.walk import Walk

    return mock.patch.object(Contents, "_walk", Walk if looks else EmptyWalk)


def generators_found(dataset: Dataset, looks: bool) -> int:
    from stoker.fetch.runner import contents_of

    with looking(looks):
        return len(contents_of(dataset, None, None).generators)


@contextlib.contextmanager
def stoker_epochs(looks: bool, *args: Any, **settings: Any) -> Iterator[Iterable]:
    def epoch() -> Iterator:
        with looking(looks):
            yield from loader

    with stoker_loader(*args, **settings) as loader:
        yield Epochs(epoch)


def in_turn(dataset: Dataset, workload: str, workers: dict, seed: int | None, turns: tuple) -> Turns:
    warnings.simplefilter("ignore")  # without seed, Stoker points out that the workers' copies draw alike
    arguments = (dataset, WORKLOADS[workload])
    openers = {
        "Stoker": partial(stoker_epochs, True, *arguments, seed=seed, **workers),
        "baseline": partial(stoker_epochs, False, *arguments, seed=seed, **workers),
    }
    if workload == "photos":
        openers["torch"] = partial(torch_loader, *arguments, **workers)
    return alternate(openers, *turns)


def settings() -> Iterator[tuple[str, dict, int | None]]:
    for label, workers in {**WORKERS, "no workers": {}}.items():
        for seed in (None, 0):
            yield label + ("" if seed is None else ", seed"), workers, seed


def photo_rows(library: str, files: list[Path], options: Options) -> list[dict]:
    torch.set_num_threads(1)  # as in a worker; more only adds noise
    dataset, rows = PIPELINES[library](files), []
    if generators_found(dataset, False) or not (count := generators_found(dataset, True)):
        raise RuntimeError("the patch no longer decides whether Stoker finds the generators")
    for label, workers, seed in settings():
        progress(label := f"{library}, {label}")
        turns = in_turn(dataset, "photos", workers, seed, options.turns(32))
        rates = {name: turns.rate(name) for name in ("Stoker", "torch")}
        extra = turns.extra_time("Stoker", "baseline")
        rows.append({"loader": label, "generators": count, "extra time": extra, **rates})
    return rows


def cheap_rows(workload: str, options: Options) -> list[dict]:
    dataset, rows = WORKLOADS[workload].build(CHEAP[workload]), []
    for label, workers, seed in settings():
        turns = in_turn(dataset, workload, workers, seed, options.turns(5))
        rows.append({"loader": f"{workload}, {label}", "extra time": turns.extra_time("Stoker", "baseline")})
    return rows


def first_batch_rows(size: int, pairs: int) -> list[dict]:
    import stoker

    dataset, rows = Paths(size), []

    def milliseconds(looks: bool, workers: int) -> float:
        with looking(looks):
            started = time.perf_counter()
            with stoker.DataLoader(dataset, 64, shuffle=True, num_workers=workers, seed=0) as loader:
                next(batches := iter(loader))
                elapsed = time.perf_counter() - started
                del batches
        return elapsed * 1e3

    for workers in (2, 0):
        milliseconds(False, workers)  # imports
        runs = [
            {looks: milliseconds(looks, workers) for looks in (True, False)[:: (-1) ** pair]}
            for pair in range(pairs)
        ]
        rows.append(
            {
                "loader": f"{workers or 'no'} workers",
                "first batch": median(run[True] for run in runs),
                "added by looking": median(run[True] - run[False] for run in runs),
            }
        )
    return rows


def with_libraries(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, in a process of the environment that has the other libraries."""
    if not PYTHON.exists():
        raise MeasurementFailed(f"there is no {PYTHON}: `make bench` builds it")
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "call")).write_bytes(pickle.dumps((function, args)))
        environment = os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1"}
        subprocess.run([PYTHON, "-m", __name__, file], cwd=ROOT, env=environment, check=True, timeout=900)
        return pickle.loads(file.read_bytes())


def run(options: Options) -> Iterator[Table]:
    baseline = "the same loader when it does not look inside the dataset, ± the standard error."
    if options.wants("photos"):
        files = photo_files(PHOTOS)
        yield Table(
            "The cost of saving or seeding private generators, on photos",
            [row for library in PIPELINES for row in with_libraries(photo_rows, library, files, options)],
            f"The extra time is over {baseline} The last two columns are samples a second. "
            "This table uses the newest torch, which those libraries' environment has.",
        )
    yield Table(
        "The cost on a dataset with no private generator",
        [row for name in filter(options.wants, CHEAP) for row in in_fresh_process(cheap_rows, name, options)],
        f"Over {baseline}",
    )
    if options.wants("paths"):
        size, pairs = (PATHS // 10, 3) if options.quick else (PATHS, PAIRS)
        yield Table(
            f"Milliseconds to the first batch of a dataset that holds {size:,} paths",
            in_fresh_process(first_batch_rows, size, pairs, timeout=300),
            f"With `shuffle=True, seed=0`. Medians of {pairs} pairs of new loaders.",
        )


if __name__ == "__main__":
    call = Path(sys.argv[1])
    function, args = pickle.loads(call.read_bytes())
    call.write_bytes(pickle.dumps(function(*args)))
