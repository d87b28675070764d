"""What the stage's thread may do beside the trainer: not MPS, not always compiled code, and on one core."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from device_transforms import RunningSum
from simulated_device import DEVICE
from torch.fx.experimental.proxy_tensor import make_fx

import stoker
from stoker.device import overlap
from stoker.device.stage import DeviceStage
from stoker.loader.prefetcher import DevicePrefetcher


@pytest.fixture
def mps(monkeypatch):
    """A device of that name, for batches without tensors. Returns the threads that sent each batch to it."""
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: torch.zeros(8, dtype=torch.uint8))
    senders, send = [], DeviceStage.send

    def noted_send(*args, **options):
        senders.append(threading.current_thread())
        return send(*args, **options)

    monkeypatch.setattr(DeviceStage, "send", noted_send)
    return senders


@pytest.fixture
def handed_over(monkeypatch):
    """For each batch that a loader gave its thread: whether the giver then waited for it, and the giver."""
    jobs, hand_over = [], DevicePrefetcher._hand_over

    def noted_hand_over(prefetcher, job):
        jobs.append((job.is_in_turn, threading.current_thread()))
        hand_over(prefetcher, job)

    monkeypatch.setattr(DevicePrefetcher, "_hand_over", noted_hand_over)
    return jobs


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("transform", [None, abs])
@pytest.mark.parametrize("wrap", [iter, stoker.prefetch])
def test_a_loader_uses_mps_only_while_the_trainer_waits(mps, handed_over, workers, transform, wrap):
    options = {"num_workers": workers, "device": "mps", "device_transform": transform}
    with stoker.DataLoader(range(6), None, **options) as loader:
        assert list(wrap(loader)) == list(range(6))
    assert handed_over == [(True, threading.current_thread())] * 6


AFTERWARDS = {
    "nothing": lambda pipeline: pipeline,
    "prefetch": lambda pipeline: pipeline.prefetch(),
    "map": lambda pipeline: pipeline.map(abs, 2),
    "another to": lambda pipeline: pipeline.map(abs, 1).to("mps").prefetch(),
    "another pipeline": stoker.prefetch,
}


@pytest.mark.parametrize("then", AFTERWARDS.values(), ids=AFTERWARDS)
def test_a_pipeline_uses_mps_only_on_the_consumers_thread(mps, then):
    readers = set()
    source = stoker.Pipeline(range(9)).map(lambda item: readers.add(threading.current_thread()) or item)
    with then(source.to("mps")) as pipeline:
        assert list(pipeline) == list(range(9))
    assert set(mps) == {threading.current_thread()}
    assert threading.current_thread() not in readers


def test_map_batches_uses_mps_only_on_the_consumers_thread(mps):
    def threads(items):
        return [threading.current_thread()] * len(items)

    with stoker.Pipeline(range(5)).map_batches(threads, 2, "mps").prefetch() as pipeline:
        assert list(pipeline) == [threading.current_thread()] * 5
        assert pipeline.stats().stages[2].items == 5


@pytest.fixture
def nothing_overlaps(monkeypatch):
    monkeypatch.setattr(overlap, "must_not_overlap", lambda *_: True)


class NoisySum(RunningSum):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def __call__(self, x):
        return super().__call__(x) + self.rng.random()


@pytest.mark.parametrize("then", list(AFTERWARDS.values())[:2], ids=list(AFTERWARDS)[:2])
def test_a_stage_on_the_consumers_thread_gives_the_same_items_and_states(device, then, request):
    def run(state=None):
        with then(stoker.Pipeline(list(torch.arange(6.0))).to(device, NoisySum())) as pipeline:
            if state:
                pipeline.load_state_dict(json.loads(state))
            left = iter(pipeline)
            items = [next(left).item(), next(left).item()]
            state = json.dumps(pipeline.state_dict())
            return items + [item.item() for item in pipeline], state

    expected, state = run()
    resumed, _ = run(state)
    request.getfixturevalue("nothing_overlaps")
    items, own_state = run()
    assert (items, run(state)[0], run(own_state)[0]) == (expected, resumed, resumed)


def compiled(function):
    return torch.compile(function, backend="eager")


class Doubles(torch.nn.Module):
    def forward(self, x):
        return x * 2


class CompilesItself:
    model = None

    def __call__(self, batch):
        if self.model is None:
            self.model = compiled(Doubles())
        return self.model(batch)


def calling(model):
    return lambda batch: model(batch)  # noqa: PLW0108


def compiled_in_place():
    module = Doubles()
    module.compile(backend="eager")
    return torch.nn.Sequential(module)


COMPILED = {
    "function": lambda: compiled(lambda x: x * 2),
    "module": lambda: compiled(Doubles()),
    "in place": compiled_in_place,
    "closure": lambda: calling(compiled(Doubles())),
    "at the first call": CompilesItself,
}


@pytest.mark.parametrize("make", COMPILED.values(), ids=COMPILED)
def test_on_older_torch_compiled_code_runs_only_while_the_trainer_waits(monkeypatch, handed_over, make):
    monkeypatch.setattr(overlap, "COMPILES_BESIDE_THREADS", False)
    with stoker.DataLoader(torch.arange(4), None, device="cpu", device_transform=make()) as loader:
        assert list(loader) == [0, 2, 4, 6]
    assert handed_over == [(True, threading.current_thread())] * 4
    assert not overlap.must_not_overlap("cpu", Doubles())


@pytest.mark.parametrize("is_pipeline", [False, True], ids=["loader", "pipeline"])
def test_a_compiled_transform_survives_the_trainers_compiling(is_pipeline):
    """If the transform runs ahead, its second call is made while the trainer traces."""
    is_tracing, has_ended = threading.Event(), threading.Event()
    doubles = compiled(Doubles())

    def transform(batch):
        if batch == 1 and not runs_in_turn:
            assert is_tracing.wait(60)
        try:
            return doubles(batch)
        finally:
            if batch == 1:
                has_ended.set()

    def traced(x):
        is_tracing.set()
        assert runs_in_turn or has_ended.wait(60)
        return x

    def backend(graph, inputs):
        make_fx(traced)(torch.ones(1))  # as the default backend does
        return graph

    runs_in_turn = overlap.must_not_overlap("cpu", transform)
    values = torch.arange(4)
    if is_pipeline:
        batches = stoker.Pipeline(values).to("cpu", transform)
    else:
        batches = stoker.DataLoader(values, None, device="cpu", device_transform=transform)
    with batches:
        step = torch.compile(lambda x: x + 1, backend=backend)
        assert [step(batch) for batch in batches] == [1, 3, 5, 7]
    assert is_tracing.is_set()


@pytest.fixture
def cores():
    if torch.get_num_threads() == 1:
        pytest.skip("torch has one thread already")
    return torch.get_num_threads()


class CountsThreads:
    def pin_memory(self):
        return torch.get_num_threads()

    def to(self, device):
        return torch.get_num_threads()


def count_on_a_new_thread():
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(torch.get_num_threads).result()


def test_pinning_takes_one_core_and_limits_no_other_thread(gpus, cores):
    with stoker.DataLoader([CountsThreads()] * 2, None, num_workers=1, pin_memory=True) as loader:
        assert list(loader) == [1, 1]
        assert torch.get_num_threads() == count_on_a_new_thread() == cores


def test_the_copy_takes_one_core_and_the_transform_all(simulated, cores):
    options = {"device": DEVICE, "device_transform": lambda count: (count, torch.get_num_threads())}
    with stoker.DataLoader([CountsThreads()] * 2, None, **options) as loader:
        assert list(loader) == [(1, cores)] * 2
