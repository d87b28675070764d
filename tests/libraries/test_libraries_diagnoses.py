"""Other libraries' datasets and transforms get a warning just when they duplicate samples or noise."""

import warnings

import albumentations
import numpy as np
import pytest
import torch
import webdataset
from monai import data as monai_data
from monai import transforms as monai_transforms
from torchvision.transforms import v2

import stoker


def findings(dataset, **options):
    with warnings.catch_warnings(), stoker.DataLoader(dataset, 4, **{"num_workers": 2, **options}) as loader:
        warnings.simplefilter("ignore")
        list(loader)
        list(loader)
    return {finding.kind for finding in loader.stats().findings} & {"shared-generator", "unsharded-stream"}


class Crops:
    def __init__(self):
        steps = [albumentations.HorizontalFlip() for _ in range(20)]
        self.transform = albumentations.Compose([*steps, albumentations.RandomCrop(2, 2)], seed=7)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.transform(image=np.arange(100, dtype=np.float32).reshape(10, 10, 1))["image"]


def test_albumentations():
    assert findings(Crops()) == findings(Crops(), num_workers=1) == {"shared-generator"}
    assert not findings(Crops(), num_workers=1, persistent_workers=True)
    assert not findings(Crops(), seed=0)


def test_monai():
    steps = [monai_transforms.RandFlip(0.5), monai_transforms.RandGaussianNoise(1.0)] * 2
    dataset = monai_data.Dataset([np.ones((1, 4, 4), np.float32)] * 32, monai_transforms.Compose(steps))
    assert findings(dataset) == {"shared-generator"}
    assert not findings(dataset, worker_init_fn=monai_data.worker_init_fn)


@pytest.fixture
def shards(tmp_path):
    with webdataset.ShardWriter(f"{tmp_path}/%d.tar", maxcount=20, verbose=0) as writer:
        for number in range(40):
            writer.write({"__key__": str(number), "cls": number})
    return f"{tmp_path}/{{0..1}}.tar"


def test_webdataset(shards):
    def labels(**options):
        return webdataset.WebDataset(shards, shardshuffle=False, **options).to_tuple("cls").map_tuple(int)

    steps = [webdataset.tarfile_to_samples(), webdataset.shuffle(10), webdataset.to_tuple("cls")]
    assert findings(webdataset.DataPipeline(webdataset.SimpleShardList(shards), *steps)) == {
        "unsharded-stream"
    }
    assert not findings(labels().shuffle(10))
    assert not any(findings(labels(resampled=True).with_epoch(20)) for _ in range(4))


def test_torchvision_on_the_device_repeats_with_seed():
    images = torch.rand(16, 3, 8, 8)

    def run():
        options = {"device": "cpu", "device_transform": v2.Compose([v2.RandomCrop(4), v2.ColorJitter(0.5)])}
        with stoker.DataLoader(images, 2, num_workers=1, seed=0, **options) as loader:
            return torch.cat([batch + 0 * torch.rand(()) for batch in loader])

    assert torch.equal(run(), run())
