"""Which devices are accepted, and which calls reach torch's accelerator."""

import threading
from concurrent.futures import ThreadPoolExecutor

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


class FourDevices(threading.local):
    """Stands in for torch.accelerator; as there, each thread starts on device 0 and its default stream."""

    def __init__(self):
        self.index, self.streams, self.touched = 0, {}, set()

    def current_device_index(self):
        return self.index

    def set_device_index(self, index):
        self.index = index
        self.touched.add(index)

    def current_stream(self, index):
        self.touched.add(index)
        return self.streams.setdefault(index, NamedStream(torch.device("cuda", index), "default"))

    def set_stream(self, stream):
        self.set_device_index(stream.device.index)
        self.streams[self.index] = stream


class NamedStream:
    def __init__(self, device, name="side"):
        self.device, self.name, self.waited_for = device, name, []

    def wait_stream(self, other):
        self.waited_for.append(other.name)


class NamedEvent:
    def __init__(self, device, *, enable_timing):
        self.name = None

    def record(self, stream):
        self.name = f"event on {stream.name}"

    def wait(self, stream):
        stream.waited_for.append(self.name)

    def synchronize(self):
        pass


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    for name, value in (("accelerator", FourDevices()), ("Stream", NamedStream), ("Event", NamedEvent)):
        monkeypatch.setattr(torch, name, value)
    return torch.accelerator


def test_the_background_thread_touches_only_the_ranks_device(accelerator):
    accelerator.set_device_index(2)
    stage = DeviceStage("cuda", lambda _: (accelerator.index, accelerator.current_stream(2)))

    def background():
        with stage.side_stream():
            staged = stage.send(None)
            assert accelerator.current_stream(2).name == "side"
        return staged, accelerator.touched, accelerator.current_stream(2).name

    with ThreadPoolExecutor(1) as pool:
        staged, touched, stream_afterwards = pool.submit(background).result()
    index, stream = stage.receive(staged)
    assert (stage.device, index, touched) == (torch.device("cuda", 2), 2, {2})
    assert (stream.name, stream.waited_for, stream_afterwards) == ("side", ["default"], "default")
    assert accelerator.current_stream(2).waited_for == ["event on side"]


def test_the_trainers_thread_keeps_its_device_and_stream(accelerator):
    accelerator.set_device_index(1)
    DeviceStage("cuda:3").send(None)
    assert (accelerator.index, accelerator.current_stream(3).name) == (1, "default")
