"""Which devices are accepted."""

import pytest
import torch

import stoker
from stoker.device.stage import DeviceStage, check_device


@pytest.mark.parametrize(
    "device", ["gpu", "", "cuda:", "cuda:-1", "cpu:x", -1, 2**70, 1.5, True, None, ["cpu"]]
)
def test_a_malformed_device(device):
    with pytest.raises(ValueError, match="is not a device"):
        check_device(device)


@pytest.mark.parametrize("device", ["cuda:99", "xpu:99", "hpu:99", "cuda:256", torch.device("cuda", 99)])
def test_a_device_that_is_not_there(device):
    with pytest.raises(ValueError, match=r"device=.*(cuda|xpu|hpu).* is not (available|a device)"):
        check_device(device)


def test_checking_only_counts_devices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name in ("is_available", "init", "_lazy_init", "current_device"):
        monkeypatch.setattr(torch.cuda, name, None)
    assert check_device("cuda") == torch.device("cuda")
    assert check_device("cuda:1") == torch.device("cuda", 1)
    with pytest.raises(ValueError, match="sees 2 cuda devices"):
        check_device("cuda:2")


def test_bad_arguments():
    with pytest.raises(TypeError, match="device_transform must be callable"):
        stoker.DataLoader(range(2), device="cpu", device_transform="normalise")
    with pytest.raises(TypeError, match="transform must be callable"):
        stoker.Pipeline(range(2)).to("cpu", "normalise")
    with pytest.raises(ValueError, match="device_prefetch"):
        stoker.DataLoader(range(2), device="cpu", device_prefetch=-1)


def test_a_device_without_streams():
    stage = DeviceStage("meta", torch.nn.Linear(2, 3))
    result = stage.receive(stage.send(torch.ones(4, 2)))
    assert (result.is_meta, result.shape) == (True, (4, 3))
