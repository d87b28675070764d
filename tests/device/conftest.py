import pytest
import torch
from simulated_device import DEVICE, SimulatedDevice, SimulatedGpus


@pytest.fixture
def simulated(monkeypatch):
    return SimulatedDevice().install(monkeypatch)


@pytest.fixture
def gpus(monkeypatch):
    return SimulatedGpus().install(monkeypatch)


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, simulated):
    """Each kind of device in turn, as the tensors on it name it."""
    if request.param == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return DEVICE if request.param == "simulated" else torch.device("cpu")
