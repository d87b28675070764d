"""`pin_memory`, without an accelerator and with a faked one."""

import dataclasses
import threading
import types

import pytest
import torch
from loader_datasets import Calls, Noisy, identity, take

import stoker
from support.matrix import sampled
from support.torch_oracle import Raised, assert_same, drain, draws, same_as_torch, seed_all


class Pins:
    def __init__(self, index):
        self.index = index

    def pin_memory(self):
        if self.index == 2:
            raise MemoryError("no pinned memory")
        return self.index, threading.current_thread() is threading.main_thread()


@dataclasses.dataclass
class Opaque:
    tensor: torch.Tensor


@pytest.fixture
def accelerator(monkeypatch):
    """Pinning a tensor negates it."""
    fake = types.SimpleNamespace(type="cuda")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: fake)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: -tensor)
    return fake


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch does not warn")
@pytest.mark.parametrize("workers", [0, 1])
def test_without_an_accelerator_it_warns_as_torch_does(workers):
    def run(loader_class):
        with pytest.warns(UserWarning, match="no accelerator is found"):
            return list(loader_class(Noisy(4), num_workers=workers, pin_memory=True))

    same_as_torch(run)


def test_on_mps_it_warns_and_does_not_pin(accelerator):
    accelerator.type = "mps"
    with pytest.warns(UserWarning, match="not supported on MPS"):
        assert list(stoker.DataLoader([1], pin_memory=True)) == [1]


def test_pin_memory_device_is_ignored_with_a_warning(accelerator):
    with pytest.warns(UserWarning, match="pin_memory_device is deprecated"):
        assert list(stoker.DataLoader([1], pin_memory=True, pin_memory_device="cuda")) == [-1]


@pytest.mark.parametrize("workers", [0, 2])
def test_it_pins_what_torch_pins(accelerator, workers):
    one = torch.ones(1)
    sample = {"list": [one, "text"], "opaque": Opaque(one)}
    (batch,) = stoker.DataLoader([sample], None, num_workers=workers, pin_memory=True, collate_fn=identity)
    assert_same(batch, {"list": [-one, "text"], "opaque": Opaque(one)})


@pytest.mark.parametrize("workers", [0, 2])
def test_with_workers_a_thread_pins(accelerator, workers):
    loader = stoker.DataLoader(Calls(Pins, 4), None, num_workers=workers, pin_memory=True)
    inline = not workers
    assert drain(loader) == [(0, inline), (1, inline), Raised(MemoryError, "no pinned memory"), (3, inline)]


@pytest.mark.parametrize("workers", [0, 1])
def test_with_the_cpu_as_device_it_pins_what_the_transform_returns(accelerator, workers):
    options = {"pin_memory": True, "device": "cpu", "device_transform": torch.abs}
    assert list(stoker.DataLoader([1, 2, 3], num_workers=workers, **options)) == [-1, -2, -3]


def test_workers_are_forked_before_torch_is_asked_for_an_accelerator(accelerator, monkeypatch):
    """torch 2.6 initialises CUDA to answer."""
    asked = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: asked.append(True) or True)
    options = {"num_workers": 2, "pin_memory": True, "multiprocessing_context": "fork"}
    assert list(stoker.DataLoader(Calls(lambda _: len(asked), 4), None, **options)) == [0] * 4
    assert asked


@sampled(persistent=[False, True], order=["shuffle", "drawing"], steps=[2, 99])
def test_the_pinning_thread_changes_no_batch_and_no_draw(accelerator, persistent, order, steps):
    class Drawing:
        def __iter__(self):
            return (int(torch.randint(23, ())) for _ in range(23))

    def run(sign, **options):
        seed_all()
        options |= {"shuffle": True} if order == "shuffle" else {"sampler": Drawing()}
        with stoker.DataLoader(Noisy(), 2, num_workers=2, persistent_workers=persistent, **options) as loader:
            return [take(((sign * b[0], sign * b[2][0], draws()) for b in loader), steps) for _ in range(3)]

    assert_same(run(-1, pin_memory=True), run(1))


@pytest.mark.cuda
@pytest.mark.parametrize("device", [None, "cpu"])
def test_batches_are_really_pinned(device):
    loader = stoker.DataLoader(torch.ones(4, 9000), num_workers=1, pin_memory=True, device=device)
    assert [batch.is_pinned() for batch in loader] == [True] * 4
