"""Each library's loader, built as its users build it, with random augmentation.

A builder takes the folder of `library_files`, a seed for the library's own generators, and torch's options
for workers. With None for a seed, those generators start from the operating system's entropy.
"""

import io
import random

import albumentations
import av
import cv2
import datasets
import h5py
import lmdb
import monai
import numpy as np
import timm.data
import torch
import torch_geometric
import webdataset
from library_files import CLASSES, COUNT, SHARDS
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

BATCH = 4


def augmentation():
    return v2.Compose(
        [
            v2.ToImage(),
            v2.RandomResizedCrop(16),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.ToPureTensor(),
        ]
    )


def torchvision_folder(folder, own_seed, **workers):
    mix = v2.RandomChoice([v2.CutMix(num_classes=CLASSES), v2.MixUp(num_classes=CLASSES)])

    def collate(samples):
        return mix(*torch.utils.data.default_collate(samples))

    dataset = ImageFolder(folder / "images", augmentation())
    return DataLoader(dataset, BATCH, shuffle=True, collate_fn=collate, **workers)


def timm_plain(folder, own_seed, use_prefetcher=False, **options):
    defaults = {"is_training": True, "re_prob": 0.5, "re_mode": "pixel", "auto_augment": "rand-m9-n1"}
    dataset = timm.data.ImageDataset(str(folder / "images"))
    return timm.data.create_loader(
        dataset,
        (3, 16, 16),
        BATCH,
        use_prefetcher=use_prefetcher,
        device=torch.device("cpu"),
        **defaults | options,
    )


def timm_prefetcher(folder, own_seed, **options):
    mixup = timm.data.FastCollateMixup(cutmix_alpha=1.0, num_classes=CLASSES)
    return timm_plain(folder, own_seed, use_prefetcher=True, **{"collate_fn": mixup} | options)


class Segmentation(Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = cv2.imread(str(self.paths[index]), cv2.IMREAD_COLOR_RGB)
        return self.transform(image=image, mask=(image[..., 0] > 127).astype(np.uint8))


def albumentations_masks(folder, own_seed, **workers):
    steps = [
        albumentations.RandomCrop(16, 16),
        albumentations.HorizontalFlip(),
        albumentations.OneOf([albumentations.GaussNoise(), albumentations.RandomBrightnessContrast()], p=0.9),
        albumentations.Normalize(),
        albumentations.ToTensorV2(),
    ]
    dataset = Segmentation(sorted(folder.glob("images/*/*")), albumentations.Compose(steps, seed=own_seed))
    return DataLoader(dataset, BATCH, shuffle=True, **workers)


def monai_patches(folder, own_seed, kind=monai.data.Dataset, **workers):
    keys, transforms = ("image", "label"), monai.transforms
    steps = [
        transforms.LoadImaged(keys, ensure_channel_first=True),
        transforms.RandCropByPosNegLabeld(keys, "label", (8, 8), num_samples=2),
        transforms.RandFlipd(keys, prob=0.5),
        transforms.RandGaussianNoised("image", prob=0.9),
    ]
    scans = [
        {"image": folder / "scans" / f"{index}.npy", "label": folder / "scans" / f"{index}-mask.npy"}
        for index in range(COUNT)
    ]
    dataset = kind(scans, transforms.Compose(steps).set_random_state(own_seed))
    return monai.data.DataLoader(dataset, batch_size=BATCH, shuffle=True, **workers)


def monai_cached(folder, own_seed, **workers):
    def cached(scans, transform):
        return monai.data.CacheDataset(scans, transform, progress=False)

    return monai_patches(folder, own_seed, cached, **workers)


class Graphs(torch_geometric.data.InMemoryDataset):
    def __init__(self, transform):
        super().__init__(transform=transform)
        self.data, self.slices = self.collate([ring(3 + index % 5, index) for index in range(COUNT)])


def ring(size, label=0):
    nodes = torch.arange(size)
    edges = torch.stack([nodes, nodes.roll(1)])
    return torch_geometric.data.Data(edge_index=edges, pos=edges.T.float(), y=torch.tensor([label]))


def geometric_graphs(folder, own_seed, **workers):
    transforms = torch_geometric.transforms
    dataset = Graphs(transforms.Compose([transforms.RandomJitter(0.1), transforms.RandomRotate(90)]))
    return torch_geometric.loader.DataLoader(dataset, BATCH, shuffle=True, follow_batch=["pos"], **workers)


class RandomNeighbour(torch_geometric.sampler.BaseSampler):
    """Stands in for `NeighborLoader`'s sampler, which needs a compiled extension."""

    def sample_from_nodes(self, index):
        count = len(index.node)
        nodes, targets = torch.cat([index.node, torch.randint(COUNT, (count,))]), torch.arange(count)
        return torch_geometric.sampler.SamplerOutput(
            nodes, targets + count, targets, index.node, metadata=(index.input_id, index.time)
        )

    def sample_from_edges(self, index, neg_sampling=None):
        raise NotImplementedError


def geometric_nodes(folder, own_seed, **options):
    graph = ring(COUNT)
    return torch_geometric.loader.NodeLoader(
        graph, RandomNeighbour(), batch_size=BATCH, shuffle=True, **options
    )


def webdataset_shards(folder, own_seed, **workers):
    dataset = (
        webdataset.WebDataset(
            f"{folder}/{{0..{SHARDS - 1}}}.tar", shardshuffle=SHARDS, detshuffle=True, seed=1
        )
        .compose(webdataset.detshuffle(8, 4, seed=1))
        .decode("pil")
        .to_tuple("png", "cls")
        .map_tuple(augmentation(), None)
        .batched(BATCH)
    )
    return DataLoader(dataset, batch_size=None, **workers)


def datasets_table(folder, own_seed, **workers):
    augment = augmentation()
    dataset = datasets.load_from_disk(folder / "arrow").with_transform(
        lambda rows: {"image": [augment(image) for image in rows["image"]], "label": rows["label"]}
    )
    return DataLoader(dataset, BATCH, shuffle=True, **workers)


def parquet_stream(folder, shuffle=False):
    augment, paths = augmentation(), sorted(map(str, folder.glob("*.parquet")))
    stream = datasets.IterableDataset.from_parquet(paths, cache_dir=folder / "cache")
    if shuffle:  # before the augmentation, since what comes before a shuffle runs on datasets' own threads
        stream = stream.shuffle(seed=1, buffer_size=6, max_buffer_input_shards=2)
    return stream.map(lambda row: {"image": augment(row["image"])})


def datasets_stream(folder, own_seed, **workers):
    return DataLoader(parquet_stream(folder), BATCH, **workers)


def datasets_shuffled_stream(folder, own_seed, **workers):
    return DataLoader(parquet_stream(folder, shuffle=True), BATCH, **workers)


class Wrapped(IterableDataset):
    """A user's dataset that holds a stream, and passes on its epoch and its state."""

    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return ((row["image"], row["label"]) for row in self.stream)

    def set_epoch(self, epoch):
        self.stream.set_epoch(epoch)

    def state_dict(self):
        return {"stream": self.stream.state_dict()}

    def load_state_dict(self, state):
        self.stream.load_state_dict(state["stream"])


def datasets_wrapped_stream(folder, own_seed, **workers):
    return DataLoader(Wrapped(parquet_stream(folder)), BATCH, **workers)


def datasets_wrapped_shuffled_stream(folder, own_seed, **workers):
    return DataLoader(Wrapped(parquet_stream(folder, shuffle=True)), BATCH, **workers)


class Hdf5Crops(Dataset):
    """It opens its file before the workers are forked, and has a generator of its own."""

    def __init__(self, path, seed):
        self.file, self.rng = h5py.File(path), np.random.default_rng(seed)

    def __len__(self):
        return len(self.file["labels"])

    def __getitem__(self, index):
        top, left = self.rng.integers(16, size=2)
        return self.file["pixels"][index, top : top + 16, left : left + 16], self.file["labels"][index]


def h5py_crops(folder, own_seed, **workers):
    return DataLoader(Hdf5Crops(folder / "images.h5", own_seed), BATCH, shuffle=True, **workers)


class LmdbImages(Dataset):
    """It opens its environment before the workers are forked, as torchvision's LSUN does."""

    def __init__(self, path):
        self.environment = lmdb.open(str(path), readonly=True, lock=False, readahead=False)
        self.transform = augmentation()

    def __len__(self):
        return self.environment.stat()["entries"]

    def __getitem__(self, index):
        with self.environment.begin() as transaction:
            return self.transform(Image.open(io.BytesIO(transaction.get(b"%d" % index)))), index

    def close(self):
        self.environment.close()  # a process can have it open only once


def lmdb_images(folder, own_seed, **workers):
    return DataLoader(LmdbImages(folder / "lmdb"), BATCH, shuffle=True, **workers)


class Clips(Dataset):
    """Two frames from a random moment of a video."""

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        with av.open(self.paths[index % len(self.paths)]) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        start = random.randrange(len(frames) - 1)
        return np.stack(frames[start : start + 2]), index


def av_clips(folder, own_seed, **workers):
    return DataLoader(Clips(sorted(folder.glob("*.mkv"))), BATCH, shuffle=True, **workers)


class Frames(IterableDataset):
    """Every frame of this worker's videos, decoded as they are read."""

    def __init__(self, paths):
        self.paths, self.transform = paths, augmentation()

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for path in self.paths[worker.id :: worker.num_workers] if worker else self.paths:
            with av.open(path) as container:
                for frame in container.decode(video=0):
                    yield self.transform(frame.to_ndarray(format="rgb24")), frame.pts


def av_frames(folder, own_seed, **workers):
    return DataLoader(Frames(sorted(folder.glob("*.mkv"))), BATCH, **workers)


MAP_STYLE = [
    torchvision_folder,
    timm_plain,
    timm_prefetcher,
    albumentations_masks,
    monai_patches,
    monai_cached,
    geometric_graphs,
    geometric_nodes,
    datasets_table,
    h5py_crops,
    lmdb_images,
    av_clips,
]
STREAMS = [
    webdataset_shards,
    datasets_stream,
    datasets_shuffled_stream,
    datasets_wrapped_stream,
    datasets_wrapped_shuffled_stream,
    av_frames,
]
