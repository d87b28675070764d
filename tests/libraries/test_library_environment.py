"""The environment in which this folder runs."""

import os

import torch
import torchvision


def test_torchvision_loads_beside_this_torch():
    boxes = torch.tensor([[0.0, 0.0, 2.0, 2.0], [0.0, 0.0, 2.0, 2.1]])
    assert torchvision.ops.nms(boxes, torch.tensor([0.9, 0.1]), 0.5).tolist() == [0]


def test_the_libraries_stay_off_the_network():
    from huggingface_hub import constants

    assert constants.HF_HUB_OFFLINE
    assert os.environ["NO_ALBUMENTATIONS_UPDATE"] == "1"
