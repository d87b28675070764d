"""Each hazard gives right values as the stage is, and wrong ones with its one safeguard taken out."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from simulated_device import DEVICE, Event, Stream

from stoker.device.stage import DeviceStage
from stoker.device.transfer import PinnedPool


def batch(number, size=8):
    return torch.full((size,), float(number))


def expected(count):
    return [batch(number).tolist() for number in range(count)]


class Opaque:
    __slots__ = ("get",)

    def __init__(self, tensor):
        self.get = lambda: tensor


def read_at_once(simulated):
    stage = DeviceStage(DEVICE, lambda x: x * 1)
    return [stage.receive(stage.send(batch(number))).tolist() for number in range(4)]


def adopted_results(simulated):
    stage, results = DeviceStage(DEVICE), []
    for number in range(4):
        with stage.side_stream():
            staged = stage.adopt([simulated.tensor(batch(number))])
        results.append(stage.receive(staged)[0].tolist())
    return results


def slow_trainer(simulated, wrap=lambda x: x, unwrap=lambda x: x):
    """The trainer's kernels are still queued when it drops each batch and the side stream moves on."""
    stage, results = DeviceStage(DEVICE, wrap), []
    for number in range(4):
        results.append(unwrap(stage.receive(stage.send(batch(number)))) * 1)
        simulated.side_stream.run()
    return [result.tolist() for result in results]


def slow_trainer_with_custom_objects(simulated):
    return slow_trainer(simulated, lambda x: {"deep": [Opaque(x[:])]}, lambda x: x["deep"][0].get())


def slow_trainer_on_its_own_stream(simulated):
    with simulated.using(Stream()):
        return slow_trainer(simulated)


def more_batches_than_slots(simulated):
    stage = DeviceStage(DEVICE, depth=1)
    staged = [stage.send(batch(number)) for number in range(4)]
    return [stage.receive(item).tolist() for item in staged]


def closed_during_copies(simulated):
    stage = DeviceStage(DEVICE, depth=4)
    staged = [stage.send(batch(number)) for number in range(4)]
    stage.close()
    assert not simulated.pinned
    return [stage.receive(item).tolist() for item in staged]


def dropped_during_copies(simulated):
    stage = DeviceStage(DEVICE, depth=4)
    staged = [stage.send(batch(number)) for number in range(4)]
    del stage
    assert not simulated.pinned
    simulated.side_stream.run()
    return [item.value.tolist() for item in staged]


def pinned_source_freed(simulated):
    stage = DeviceStage(DEVICE, depth=4)
    staged = [stage.send(simulated.allocate_pinned(32, torch.float32).fill_(n)) for n in range(4)]
    return [stage.receive(item).tolist() for item in staged]


def pinned_source_refilled(simulated):
    stage, source = DeviceStage(DEVICE, depth=4), simulated.allocate_pinned(32, torch.float32)
    staged = [stage.send(source.fill_(number)) for number in range(4)]
    assert simulated.pinned_allocations == 1
    return [stage.receive(item).tolist() for item in staged]


def inputs_from_the_device(simulated, faster_stream):
    stage, staged = DeviceStage(DEVICE, lambda x: x * 1), []
    for number in range(4):
        staged.append(stage.send(simulated.tensor(batch(number))))
        faster_stream.run()
    return [stage.receive(item).tolist() for item in staged]


def input_made_on_another_stream(simulated):
    return inputs_from_the_device(simulated, simulated.side_stream)


def input_freed_on_another_stream(simulated):
    return inputs_from_the_device(simulated, simulated.default_stream)


def weights_still_on_their_way(simulated):
    layer = torch.nn.Linear(8, 8, bias=False)
    torch.nn.init.eye_(layer.weight)
    stage = DeviceStage(DEVICE, layer)
    staged = [stage.send(batch(number)) for number in range(4)]
    simulated.side_stream.run()
    return [stage.receive(item).tolist() for item in staged]


HAZARDS = {
    read_at_once: "wait",
    adopted_results: "wait",
    slow_trainer: "keep",
    slow_trainer_with_custom_objects: "keep",
    slow_trainer_on_its_own_stream: "keep",
    input_freed_on_another_stream: "keep",
    more_batches_than_slots: "hold",
    closed_during_copies: "hold",
    dropped_during_copies: "hold",
    pinned_source_freed: "hold",
    pinned_source_refilled: "hold",
    input_made_on_another_stream: "wait_for_origin",
    weights_still_on_their_way: "wait_for_origin",
}


@pytest.mark.parametrize("hazard", HAZARDS)
def test_batches_are_intact(simulated, hazard):
    assert hazard(simulated) == expected(4)


@pytest.mark.parametrize(("hazard", "safeguard"), HAZARDS.items())
def test_batches_are_corrupt_without_the_safeguard(simulated, monkeypatch, hazard, safeguard):
    owner, name = (Event, "synchronize") if safeguard == "hold" else (simulated, safeguard)
    if safeguard == "hold":  # only the stage's waits go: reading a result must still wait
        real = Event.synchronize
        monkeypatch.setattr(owner, name, lambda event: event.stream is simulated.side_stream or real(event))
    else:
        monkeypatch.setattr(owner, name, lambda *_: None)
    assert hazard(simulated) != expected(4)


def test_synchronising_the_side_stream_does_not_replace_record_stream(simulated, monkeypatch):
    monkeypatch.setattr(simulated, "wait", Event.synchronize)
    monkeypatch.setattr(simulated, "keep", lambda tensor: None)
    assert slow_trainer(simulated) != expected(4)


def test_only_the_background_thread_waits_for_a_changing_state(simulated):
    stage = DeviceStage(DEVICE, torch.nn.BatchNorm1d(2).train())
    with ThreadPoolExecutor(1) as background:
        for _ in range(5):
            stage.receive(background.submit(stage.send, torch.rand(4, 2)).result())
    assert simulated.host_waits
    assert threading.current_thread() not in simulated.host_waits
    assert simulated.default_stream.queue


def test_a_frozen_network_makes_no_thread_wait(simulated):
    stage = DeviceStage(DEVICE, torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).eval())
    stage.receive(stage.send(torch.rand(4, 2)))
    stage.snapshot()
    assert simulated.host_waits == []
    assert simulated.side_stream.done == 0


def test_pinned_and_device_memory_are_bounded_and_reused(simulated):
    stage = DeviceStage(DEVICE, depth=2)
    for round_ in range(10):
        staged = [stage.send([batch(round_, 10_000), batch(n, 30_000)]) for n in range(6)]
        for number, item in enumerate(staged):
            first, second = (part.to("cpu") for part in stage.receive(item))
            assert torch.equal(first, batch(round_, 10_000))
            assert torch.equal(second, batch(number, 30_000))
    assert len(simulated.pinned) == 3
    assert simulated.pinned_allocations == 6  # each slot outgrew its first buffer once
    assert simulated.reuses > 90


def test_a_slot_is_guarded_after_an_error_in_mid_batch(simulated):
    pool = PinnedPool(simulated, 1)
    with pytest.raises(KeyError), pool.lease() as slot:
        first = simulated.upload(slot.pin(batch(1)))
        raise KeyError
    with pool.lease() as slot:
        slot.pin(batch(2))
    assert first.tolist() == batch(1).tolist()


def test_the_transform_runs_on_the_side_stream_without_gradients(simulated):
    stage = DeviceStage(DEVICE, lambda x: (simulated.current, torch.is_grad_enabled(), x.device))
    assert stage.receive(stage.send(batch(0))) == (simulated.side_stream, False, DEVICE)
    assert simulated.current is simulated.default_stream
    assert torch.is_grad_enabled()
