"""What the simulated devices show, on real ones. A spinning kernel makes a stream late."""

import subprocess
import sys
import threading
from pathlib import Path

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
    assert not staged.marks.ready.query()
    assert result.item() == 1


@pytest.fixture
def last():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    return torch.cuda.device_count() - 1


def test_a_bare_cuda_is_the_trainers_device(last):
    def where(batch):
        return batch.device.index, torch.cuda.current_device()

    with torch.cuda.device(last):
        assert set(stoker.Pipeline(batches()).to("cuda", where)) == {(last, last)}


@pytest.mark.parametrize("selects", ["set_device", "name_only"])
def test_a_rank_makes_a_context_only_on_its_own_gpu(last, selects):
    """In a process of its own, since a context lasts."""
    command = [sys.executable, Path(__file__).with_name("one_rank.py"), str(last), selects]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout.strip()) == (0, f"contexts: [{last}]"), result.stderr


def test_a_slow_transform_is_timed_on_the_device():
    def slow(batch):
        stall(200_000_000)
        return batch

    with stoker.DataLoader(range(COUNT), device="cuda", device_transform=slow) as loader:
        assert [batch.item() for batch in loader] == list(range(COUNT))
    stats = loader.stats()
    assert stats.device_wait_seconds > 0
    assert "device stage's transform" in stats.bottleneck


def test_a_thread_local_graph_capture_survives_the_stage():
    may_go_on, has_allocated = threading.Event(), threading.Event()

    def source():
        yield torch.ones(1)
        assert may_go_on.wait(60)
        yield torch.ones(SIZE)  # larger, so that pinned and device memory are allocated for it
        has_allocated.set()

    graph, total = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    # torch hands out streams from a pool for each priority, and the stage has one of the usual priority.
    stream = torch.cuda.Stream(priority=-1)
    with stoker.Pipeline(source()).to("cuda") as pipeline:
        items = iter(pipeline)
        total += next(items)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            total += 1
            may_go_on.set()
            assert has_allocated.wait(60)
        graph.replay()
        assert (total.item(), next(items).sum().item()) == (2, SIZE)
