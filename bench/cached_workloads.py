"""Datasets whose decoding can be cached, for Stoker's cache and for MONAI's."""

from __future__ import annotations

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from bench.workloads import CACHE, photo_files

_MEAN, _DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


def decode(path: Path) -> Any:
    from PIL import Image

    return Image.open(path).convert("RGB")


def read_and_shrink(path: Path) -> Any:
    """With a shorter side of 256."""
    from PIL import Image

    return decode(path).resize((341, 256), Image.BILINEAR)


def augment(photo: Any) -> torch.Tensor:
    """As the photos workload does."""
    from PIL import Image

    side = photo.height * 4 // 5
    x, y = random.randint(0, photo.width - side), random.randint(0, photo.height - side)
    photo = photo.crop((x, y, x + side, y + side)).resize((224, 224), Image.BILINEAR)
    pixels = torch.from_numpy(np.array(photo)).permute(2, 0, 1).contiguous()
    if random.random() < 0.5:
        pixels = pixels.flip(2)
    return pixels.float().div_(255)


def evaluate(path: Path) -> torch.Tensor:
    """ImageNet's usual preparation: the shorter side to 256, the central 224, and normalised floats."""
    photo = read_and_shrink(path).crop((58, 16, 282, 240))
    pixels = torch.from_numpy(np.array(photo)).permute(2, 0, 1).contiguous()
    return pixels.float().div_(255).sub_(_MEAN).div_(_DEVIATION)


_READERS = {"photos": decode, "shrunk photos": read_and_shrink}


class Photos(Dataset):
    """Each sample is `transform(load(path))` and a label."""

    def __init__(self, files: list[Path], load: Callable, transform: Callable | None = None) -> None:
        self.files, self.load, self.transform = files, load, transform

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, i: int) -> tuple:
        sample = self.load(self.files[i])
        return self.transform(sample) if self.transform else sample, i % 1000


def files_of(workload: str) -> list[Path]:
    """No photo comes twice, or the first epoch would have hits. A validation set is keyed by index."""
    if workload == "volumes":
        return volume_files()
    return photo_files(1024) * (4 if workload == "validation" else 1)


def build(workload: str, cache: Any = None, size: int | None = None) -> Dataset:
    files = files_of(workload)[:size]
    if read := _READERS.get(workload):
        return Photos(files, cache.function(read) if cache else read, augment)
    dataset = Photos(files, evaluate)
    return cache.dataset(dataset) if cache else dataset


def monai_steps(workload: str, files: list[Path]) -> tuple[list, list, list]:
    """The records, the transforms that can be cached, and the random ones."""
    from monai import transforms as T

    if workload == "volumes":
        fixed = [T.LoadImaged("image"), T.EnsureChannelFirstd("image", channel_dim="no_channel")]
        fixed += [T.Resized("image", (96, 96, 96), mode="trilinear"), T.NormalizeIntensityd("image")]
        drawn = [T.RandSpatialCropd("image", (64, 64, 64)), T.RandFlipd("image", 0.5, 0)]
        return [{"image": str(path)} for path in files], fixed, drawn

    def as_array(path: Path) -> np.ndarray:  # PersistentDataset stores no PIL image
        return np.array(_READERS[workload](path))

    class Step(T.Transform):
        def __call__(self, record: dict) -> dict:
            return record | {"image": (as_array if workload in _READERS else evaluate)(record["image"])}

    class Augment(T.RandomizableTransform):
        def __call__(self, record: dict) -> dict:
            from PIL import Image

            return record | {"image": augment(Image.fromarray(np.asarray(record["image"])))}

    records = [{"image": str(path), "label": i} for i, path in enumerate(files)]
    return records, [Step()], [Augment()] if workload in _READERS else []


def volume_files(count: int = 128) -> list[Path]:
    """Volumes of 128 cubed 16-bit voxels of noise, written once."""
    (folder := CACHE / "volumes").mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{i}.npy" for i in range(count)]
    for i, path in enumerate(paths):
        if not path.exists():
            np.save(path, np.random.default_rng(i).integers(0, 4096, (128, 128, 128), np.int16))
    return paths
