"""A dataset over a folder of images with one subfolder a class, and a sample folder to try it on."""

from __future__ import annotations

import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import Dataset

SHRUNK, SIDE = 160, 128  # in pixels: a photograph's shorter side, and a crop's
EXTENSIONS = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
PHOTOGRAPHS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "retina.jpg",
)


class FolderError(Exception):
    """The folder cannot be trained on. The message says why, in one line."""


def read_and_shrink(path: Path) -> Image.Image:
    """The part of the work that is the same in every epoch."""
    with Image.open(path) as image:
        photo = ImageOps.exif_transpose(image).convert("RGB")
    if min(photo.size) > SHRUNK:
        photo = ImageOps.cover(photo, (SHRUNK, SHRUNK), Image.Resampling.BILINEAR)
    return photo


def augment(photo: Image.Image) -> torch.Tensor:
    """The part that is random: a crop and a flip."""
    photo = photo.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box=random_square(photo, random))
    pixels = torch.from_numpy(np.array(photo)).permute(2, 0, 1).contiguous()
    if random.random() < 0.5:
        pixels = pixels.flip(2)
    return pixels.float().div_(255)


class ImageFolder(Dataset):
    """Random crops with their class numbers. A damaged file raises when it is read."""

    def __init__(self, root: Path, read: Callable[[Path], Image.Image] = read_and_shrink) -> None:
        if not root.is_dir():
            raise FolderError(f"{root} {'is not a folder' if root.exists() else 'does not exist'}")
        self.root, self.read = root, read
        self.classes: list[str] = []
        self.files: list[tuple[Path, int]] = []
        for folder in sorted(root.iterdir()):
            if folder.is_dir() and not folder.name.startswith(".") and (paths := image_files(folder)):
                self.files += [(path, len(self.classes)) for path in paths]
                self.classes.append(folder.name)
        if not self.files:
            raise FolderError(
                f"{root} has no images in subfolders; it needs one for each class, like cats/1.jpg"
            )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.files[index]
        return augment(self.read(path)), label


def image_files(folder: Path) -> list[Path]:
    """The files below `folder` that are named like images, less the hidden ones."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in EXTENSIONS
        and (path.is_file() or not path.exists())  # a broken link is kept, so that it gets reported
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def random_square(photo: Image.Image, rng) -> tuple[int, int, int, int]:
    side = max(1, round(min(photo.size) * rng.uniform(0.6, 1)))
    x, y = rng.randint(0, photo.width - side), rng.randint(0, photo.height - side)
    return x, y, x + side, y + side


def write_sample_folder(root: Path, per_class: int = 160) -> None:
    """Crops of scikit-image's photographs, a class for each, among the files that real folders collect."""
    import skimage.data

    rng = random.Random(0)
    for name in PHOTOGRAPHS:
        folder = root / Path(name).stem
        folder.mkdir(parents=True)
        with Image.open(Path(skimage.data.__file__).parent / name) as image:
            photo = image.convert("RGB")
        photo.thumbnail((640, 640))
        for number in range(per_class):
            photo.crop(random_square(photo, rng)).save(folder / f"{number}.jpg", quality=90)

    photo.convert("L").save(folder / "grey.JPG")
    photo.convert("RGBA").save(folder / "rétine vue de près.png")
    whole = (folder / "0.jpg").read_bytes()
    (folder / "cut short.jpg").write_bytes(whole[: len(whole) // 2])
    (folder / "empty.jpg").touch()
    (folder / "not found.jpg").write_text("<h1>404</h1>")
    (folder / "._0.jpg").write_bytes(bytes(64))
