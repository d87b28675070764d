"""A transform's state, as of each batch."""

import pytest
import torch
from device_transforms import STATEFUL, Drifting, RunningSum

import stoker
from stoker.call_context import Context, context, this_thread
from stoker.device.stage import DeviceStage
from stoker.errors import StateMismatch
from stoker.state.serialize import deserialize, serialize

BATCHES = list(torch.rand(6, 4, 2, generator=torch.Generator().manual_seed(0)))


def run(stage, batches):
    staged = [stage.send(batch) for batch in batches]
    return [stage.receive(item).tolist() for item in staged], [item.transform_state for item in staged]


@pytest.mark.parametrize("fresh", [True, False], ids=["new_transform", "rewound"])
@pytest.mark.parametrize("make", STATEFUL)
def test_resumes_exactly_from_every_batch(device, make, fresh):
    stage = DeviceStage(device, make())
    start = stage.snapshot()
    unbroken, states = run(stage, BATCHES)
    for received, state in enumerate([start, *states]):
        assert state.objects is None  # so it survives JSON, and names no device
        stage = DeviceStage(device, make()) if fresh else stage
        stage.restore(state)
        assert stage.snapshot() == state
        assert run(stage, BATCHES[received:]) == (unbroken[received:], states[received:])


def test_the_state_is_the_transforms_own_on_the_host():
    transform = RunningSum()
    assert DeviceStage("cpu", transform).send(BATCHES[0]).transform_state == serialize(transform.state_dict())


def test_weights_are_not_state(device):
    _, states = run(DeviceStage(device, Drifting().eval()), BATCHES)
    assert set(deserialize(states[0])) == {"through_data", "replaced", "_extra_state"}
    assert set(deserialize(states[-1])) == {"through_data", "replaced", "late", "_extra_state"}


def test_a_frozen_module_is_moved_keeps_its_mode_and_has_an_empty_state(device):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout()).eval()
    expected = module(BATCHES[0]).detach()
    stage = DeviceStage(device, module)
    staged = stage.send(BATCHES[0])
    result = stage.receive(staged)
    assert (module[0].weight.device, module.training, result.requires_grad) == (device, False, False)
    assert deserialize(staged.transform_state) == {}
    stage.restore(staged.transform_state)
    torch.testing.assert_close(result.to("cpu"), expected)
    assert run(stage, BATCHES[:1])[0] == [result.tolist()]


def test_a_lazy_module():
    stage = DeviceStage("cpu", torch.nn.LazyLinear(3))
    assert deserialize(stage.snapshot()) == deserialize(stage.send(BATCHES[0]).transform_state) == {}


def test_a_function_has_no_state(device):
    stage = DeviceStage(device, torch.neg)
    assert stage.snapshot() is None
    assert stage.send(BATCHES[0]).transform_state is None


@pytest.mark.parametrize("other", [None, torch.neg, torch.nn.Linear(2, 2)], ids=type)
def test_another_transforms_state_is_refused(other):
    state = DeviceStage("cpu", Drifting()).send(BATCHES[0]).transform_state
    with pytest.raises(StateMismatch, match="device transform"):
        DeviceStage("cpu", other).restore(state)


def test_the_generator_is_on_the_device_and_keyed_to_the_batch(device, monkeypatch):
    def draw(_):
        generator = context().generator
        assert context().device == device
        assert generator.device.type == device.type
        return torch.rand(2, generator=generator, device=generator.device).tolist()

    stage, draws = DeviceStage(device, draw), []
    for number in (0, 1, 0):
        monkeypatch.setattr(this_thread, "context", Context((7, number), 0, number))
        draws.append(stage.receive(stage.send(None)))
    assert draws[0] == draws[2] != draws[1]


def test_a_frozen_modules_weights_are_not_collected_for_each_batch(monkeypatch):
    stage = DeviceStage("cpu", torch.nn.Sequential(Drifting(), torch.nn.Linear(2, 2)).eval())
    monkeypatch.setattr(torch.nn.Module, "state_dict", None)
    _, states = run(stage, BATCHES[:2])
    assert set(deserialize(states[-1])) == {"0.through_data", "0.replaced", "0._extra_state"}


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.parametrize("is_pipeline", [False, True], ids=["loader", "pipeline"])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_first_pass_in_inference_mode_leaves_buffers_that_can_be_updated(device, is_pipeline):
    if is_pipeline:
        batches = stoker.Pipeline(BATCHES).to(device, Counter())
    else:
        batches = stoker.DataLoader(BATCHES, None, device=device, device_transform=Counter())
    with batches:
        with torch.inference_mode():
            assert len(list(batches)) == len(BATCHES)
        assert len(list(batches)) == len(BATCHES)


def test_a_loader_resumes_its_transform_under_inference_mode():
    def build():
        return stoker.DataLoader(BATCHES, None, device="cpu", device_transform=RunningSum())

    with build() as first, build() as second:
        batches = iter(first)
        next(batches)
        second.load_state_dict(first.state_dict())
        with torch.inference_mode():
            assert [batch.tolist() for batch in second] == [batch.tolist() for batch in batches]


@torch.inference_mode()
def test_a_program_that_is_wholly_in_inference_mode_can_leave_a_pass():
    frozen = torch.nn.Linear(2, 2)
    with stoker.DataLoader(BATCHES, None, device="cpu", device_transform=frozen) as loader:
        assert [next(iter(loader)).tolist() for _ in range(2)] == [frozen(BATCHES[0]).tolist()] * 2
    with stoker.Pipeline(BATCHES).to("cpu", Counter()) as pipeline:
        for calls in (1, 2):
            assert torch.equal(next(iter(pipeline)), BATCHES[0] + calls)
