"""Each library's dataset with a cache, as its users would write it, and a script that reads them.

A builder takes the folder of `library_files`, a cache, the `Recipe` of the cached part, and gives a dataset.
It imports its own library, so that a spawned worker does not import them all.
"""

import contextlib
import functools
import io
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

import stoker

COUNT, BATCH = 32, 4


@dataclass(frozen=True)
class Recipe:
    size: int = 24  # stands for any parameter that the samples depend on
    is_random: bool = False  # the user's mistake: a random transform in the cached part


class NoCache:
    """The same program without a cache."""

    def function(self, function):
        return function

    def dataset(self, dataset, transform=None):
        return dataset if transform is None else Transformed(dataset, transform)


class Transformed(Dataset):
    def __init__(self, dataset, transform):
        self.dataset, self.transform = dataset, transform

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.transform(self.dataset[index])


def shrinking(recipe):
    from torchvision.transforms import v2

    return v2.Compose([v2.Resize(recipe.size), *[v2.RandomHorizontalFlip()] * recipe.is_random])


def augmentation():
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    return v2.Compose([v2.ToImage(), *steps])


def read_and_shrink(path, shrink):
    from torchvision.datasets.folder import default_loader

    return shrink(default_loader(path))


def torchvision_loader(files, cache, recipe):
    from torchvision.datasets import ImageFolder

    read = functools.partial(read_and_shrink, shrink=shrinking(recipe))
    return ImageFolder(files / "images", augmentation(), loader=cache.function(read))


def torchvision_validation(files, cache, recipe):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    steps = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.2] * 3)]
    return cache.dataset(ImageFolder(files / "images", v2.Compose([shrinking(recipe), *steps])))


class Detection(Dataset):
    def __init__(self, paths, transforms):
        self.paths, self.transforms = paths, transforms

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        from torchvision import io, tv_tensors

        image = tv_tensors.Image(io.decode_image(self.paths[index]))
        boxes = tv_tensors.BoundingBoxes([[2, 3, 20, 9 + index % 9]], format="XYWH", canvas_size=(32, 32))
        return self.transforms({"image": image, "boxes": boxes, "mask": tv_tensors.Mask(image[0] > 127)})


def torchvision_boxes(files, cache, recipe):
    dataset = Detection(sorted(files.glob("images/*/*")), shrinking(recipe))
    return cache.dataset(dataset, transform=augmentation())


def monai_parts(files, recipe):
    from monai import transforms

    keys = ("image", "label")
    fixed = [
        transforms.LoadImaged(keys, "NumpyReader", ensure_channel_first=True),
        transforms.Spacingd(keys, (1.25, 1.25), mode=("bilinear", "nearest")),
        transforms.ScaleIntensityd("image"),
        transforms.CropForegroundd(keys, "image"),
        transforms.Resized(keys, (recipe.size,) * 2, mode=("area", "nearest")),
        *[transforms.RandFlipd(keys, prob=0.5)] * recipe.is_random,
    ]
    random = [transforms.RandSpatialCropd(keys, (8, 8)), transforms.RandGaussianNoised("image", prob=0.9)]
    scans = [
        {"image": str(files / f"scans/{index}.npy"), "label": str(files / f"scans/{index}-mask.npy")}
        for index in range(COUNT)
    ]
    return scans, transforms.Compose(fixed), transforms.Compose(random).set_random_state(7)


def monai_dataset(files, cache, recipe):
    from monai.data import Dataset

    scans, fixed, random = monai_parts(files, recipe)
    return cache.dataset(Dataset(scans, fixed), transform=random)


def monai_function(files, cache, recipe):
    from monai.data import Dataset
    from monai.transforms import Compose

    scans, fixed, random = monai_parts(files, recipe)
    whole = Compose([cache.function(fixed), random])
    random.set_random_state(7)  # `whole` would deal out other seeds, as a cached step is not `Randomizable`
    return Dataset(scans, whole)


class Segmentation(Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import cv2

        image = cv2.imread(str(self.paths[index]), cv2.IMREAD_COLOR_RGB)
        # Without `force_apply`, a Compose draws a number to decide whether it applies at all.
        return self.transform(image=image, mask=(image[..., 0] > 127).astype(np.uint8), force_apply=True)


@dataclass
class ByKeywords:
    transform: object

    def __call__(self, sample):
        return self.transform(**sample)


def albumentations_masks(files, cache, recipe):
    import albumentations as A

    fixed = A.Compose(
        [A.SmallestMaxSize(recipe.size), A.CenterCrop(18, 18), *[A.HorizontalFlip()] * recipe.is_random]
    )
    random = A.Compose([A.RandomCrop(16, 16), A.GaussNoise(), A.Normalize(), A.ToTensorV2()], seed=7)
    return cache.dataset(Segmentation(sorted(files.glob("images/*/*")), fixed), ByKeywords(random))


def table(files):
    import datasets

    return datasets.load_from_disk(files / "arrow")


def datasets_images(files, cache, recipe):
    return cache.dataset(table(files).shuffle(recipe.size, keep_in_memory=True), transform=augmentation())


def datasets_formatted(files, cache, recipe):
    import datasets

    in_memory = datasets.Dataset.from_dict(table(files).to_dict(), table(files).features)
    sized = in_memory.add_column("size", [[recipe.size]] * COUNT)
    return cache.dataset(sized.with_format("torch"), transform=augmentation())


def shrink_rows(rows, shrink):
    return {"image": [shrink(image) for image in rows["image"]], "label": rows["label"]}


def datasets_transformed(files, cache, recipe):
    shrunk = table(files).with_transform(functools.partial(shrink_rows, shrink=shrinking(recipe)))
    return cache.dataset(shrunk, transform=augmentation())


class Hdf5(Dataset):
    def __init__(self, path, shrink):
        self.path, self.shrink, self.file = path, shrink, None

    def open(self):
        import h5py

        self.file = h5py.File(self.path)
        return self

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        if self.file is None:
            self.open()
        return self.shrink(Image.fromarray(self.file["pixels"][index])), self.file["labels"][index]


def h5py_opened_late(files, cache, recipe):
    return cache.dataset(Hdf5(files / "images.h5", shrinking(recipe)), transform=augmentation())


def h5py_opened_early(files, cache, recipe):
    return cache.dataset(Hdf5(files / "images.h5", shrinking(recipe)).open(), transform=augmentation())


class Lmdb(Dataset):
    def __init__(self, path, shrink):
        import lmdb

        self.environment, self.shrink = lmdb.open(str(path), readonly=True, lock=False), shrink

    def __len__(self):
        return self.environment.stat()["entries"]

    def __getitem__(self, index):
        with self.environment.begin() as transaction:
            return self.shrink(Image.open(io.BytesIO(transaction.get(b"%d" % index)))), index


def lmdb_images(files, cache, recipe):
    return cache.dataset(Lmdb(files / "lmdb", shrinking(recipe)), transform=augmentation())


def geometric_graphs(files, cache, recipe):
    from library_graphs import Rings
    from torch_geometric import transforms

    fixed = [transforms.ToUndirected(), transforms.Distance(), transforms.Constant(recipe.size)]
    graphs = Rings(COUNT, transforms.Compose(fixed + [transforms.RandomJitter(0.1)] * recipe.is_random))
    return cache.dataset(graphs, transform=transforms.RandomRotate(90))


WITH_TRANSFORMS = [
    torchvision_loader,
    torchvision_validation,
    torchvision_boxes,
    monai_dataset,
    monai_function,
    albumentations_masks,
    datasets_transformed,
    h5py_opened_late,
    h5py_opened_early,
    lmdb_images,
    geometric_graphs,
]
BUILDERS = [*WITH_TRANSFORMS, datasets_images, datasets_formatted]


@contextlib.contextmanager
def cached_loader(build, files, cache, recipe=None, **options):
    dataset = build(files, cache, recipe or Recipe())
    if build is geometric_graphs:
        from torch_geometric.data import Batch

        options["collate_fn"] = Batch.from_data_list
    elif build in (monai_dataset, monai_function):
        from monai.data import list_data_collate

        options["collate_fn"] = list_data_collate
    try:
        with stoker.DataLoader(dataset, BATCH, shuffle=True, **options) as loader:
            yield loader
    finally:
        if build is lmdb_images:  # a process can have it open only once
            getattr(dataset, "dataset", dataset).environment.close()


def hit_rates(files, folder, workers):
    """Of one epoch of each dataset."""
    rates = {}
    for build in BUILDERS:
        with (
            stoker.Cache(folder, version=1) as cache,
            cached_loader(build, files, cache, num_workers=workers) as loader,
        ):
            list(loader)
            rates[build.__name__] = cache.stats().hit_rate
    return rates


if __name__ == "__main__":
    print(json.dumps(hit_rates(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))))
