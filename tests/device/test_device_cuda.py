"""The hazards of test_device_ordering.py on a real device, where a spinning kernel makes a stream late."""

import pytest
import torch

import stoker
from stoker.device.stage import DeviceStage

pytestmark = pytest.mark.cuda

COUNT = 12
SIZE = 1 << 20


def stall(cycles=20_000_000):
    torch.cuda._sleep(cycles)


def batches():
    return (torch.full((SIZE,), float(number)) for number in range(COUNT))


def assert_intact(results):
    assert [result.unique().tolist() for result in results] == [[number] for number in range(COUNT)]


def late_copy(batch):
    stall()
    return batch.clone()


def test_the_trainer_waits_for_a_slow_side_stream():
    assert_intact([batch.clone() for batch in stoker.Pipeline(batches()).to("cuda", late_copy)])


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_slow_trainer_keeps_its_memory(own_stream):
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        assert_intact([late_copy(batch) for batch in stoker.Pipeline(batches()).to("cuda")])


@pytest.mark.parametrize("pinned", [False, True])
def test_a_source_may_refill_its_buffer(pinned):
    stage, source = DeviceStage("cuda", late_copy), torch.empty(SIZE, pin_memory=pinned)
    staged = [stage.send(source.fill_(number)) for number in range(COUNT)]
    stage.close()
    assert_intact([stage.receive(item) for item in staged])


def test_an_input_made_on_the_device_is_waited_for():
    stage = DeviceStage("cuda", torch.clone)
    staged = [stage.send(late_copy(batch.cuda())) for batch in batches()]
    assert_intact([stage.receive(item) for item in staged])


def test_receiving_does_not_wait_for_the_side_stream():
    stage = DeviceStage("cuda")
    with stage.side_stream():
        assert torch.cuda.current_stream() != torch.cuda.default_stream()
        result = torch.ones(1, device="cuda")
        stall(4_000_000_000)
        staged = stage.adopt(result)
    stage.receive(staged)
    assert not staged.ready.query()
    assert result.item() == 1


def test_a_bare_cuda_is_the_trainers_device():
    last = torch.cuda.device_count() - 1
    if not last:
        pytest.skip("needs two CUDA devices")

    def where(batch):
        return batch.device.index, torch.cuda.current_device()

    with torch.cuda.device(last):
        assert set(stoker.Pipeline(batches()).to("cuda", where)) == {(last, last)}
