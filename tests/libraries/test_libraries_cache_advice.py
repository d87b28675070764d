"""What `stoker profile` says about a cache for other libraries' transforms."""

import albumentations
import numpy as np
import pytest
from monai import transforms as monai_transforms
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker
from stoker.call_context import this_thread
from stoker.cli.profile.cache_trial import estimates

RESIZED_BYTES = 3 * 128 * 128


def from_albumentations():
    steps = albumentations.Compose([albumentations.RandomCrop(32, 32)], seed=0)
    return lambda image: steps(image=np.array(image.resize((128, 128))))["image"]


def from_monai():
    steps = [lambda image: np.array(image.resize((128, 128))).T, monai_transforms.RandFlip(0.5)]
    return monai_transforms.Compose(steps)


def from_torchvision(module, *steps):
    return lambda: module.Compose([module.Resize(128), *steps, module.PILToTensor()])


WHOLE = "no draw"
CASES = {  # the transform, and the step that draws
    "validation": (from_torchvision(transforms), WHOLE),
    "training": (from_torchvision(transforms, transforms.RandomResizedCrop(32)), "RandomResizedCrop"),
    "v2": (from_torchvision(v2, v2.RandomCrop(32)), "RandomCrop"),
    "albumentations": (from_albumentations, None),  # its Compose draws first, and is no step
    "monai": (from_monai, "RandFlip"),
}


@pytest.mark.parametrize(("make", "step"), CASES.values(), ids=CASES)
def test_the_repeated_part_of_an_image_folder(step, make, tmp_path, monkeypatch):
    monkeypatch.setattr(this_thread, "context", None)  # a job leaves its own in place
    (tmp_path / "cats").mkdir()
    for number in range(6):
        pixels = np.random.default_rng(number).integers(0, 256, (800, 800, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"cats/{number}.jpg")
    *_, advice = estimates(stoker.DataLoader(ImageFolder(tmp_path, make()), 2))
    assert advice.is_worthwhile
    assert (advice.first_draw["step"] if advice.first_draw else WHOLE) == step
    assert advice.bytes == pytest.approx(6 * RESIZED_BYTES, rel=0.2)
