"""A rank touches only its own GPU, on every thread."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stoker
from stoker.device.stage import DeviceStage

RANK = 3
DEVICE = f"cuda:{RANK}"


class OnBareCuda:
    """Each sample is the GPU that "cuda" meant where it was loaded."""

    def __init__(self, gpus):
        self.use = lambda *_: gpus.use()

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.use()


def loader(dataset, **options):
    return stoker.DataLoader(dataset, None, **options)


def on_each(function):
    return lambda items: [function(item) for item in items]


WITH_DEVICE = {
    "transform": lambda data: loader(range(6), device=DEVICE, device_transform=data.use),
    "processes": lambda data: loader(range(6), num_workers=1, device=DEVICE, device_transform=data.use),
    "thread workers": lambda data: loader(data, num_workers=2, executor="thread", device=DEVICE),
    "concurrency": lambda data: loader(data, concurrency=2, device=DEVICE),
    "source before to": lambda data: stoker.Pipeline(map(data.use, range(6))).to(DEVICE),
    "map before to": lambda data: stoker.Pipeline(range(6)).map(data.use, 2).to(DEVICE),
    "map after to": lambda data: stoker.Pipeline(range(6)).to(DEVICE).map(data.use, 2),
    "prefetch after to": lambda data: stoker.Pipeline(range(6)).to(DEVICE).map(data.use).prefetch(),
    "map_batches": lambda data: stoker.Pipeline(range(6)).map_batches(on_each(data.use), 2, DEVICE),
    "loader in a pipeline": lambda data: stoker.Pipeline(loader(data, device=DEVICE)).prefetch(),
}


class Pins:
    def __init__(self, use):
        self.pin_memory = use


WITHOUT_DEVICE = {
    "pinning": lambda data: loader([Pins(data.use)] * 6, num_workers=1, executor="thread", pin_memory=True),
    "thread workers": lambda data: loader(data, num_workers=2, executor="thread"),
    "concurrency": lambda data: loader(data, concurrency=2),
    "concurrency in a worker": lambda data: loader(data, num_workers=1, executor="thread", concurrency=2),
    "map": lambda data: stoker.Pipeline(range(6)).map(data.use, 2),
    "prefetch": lambda data: stoker.Pipeline(range(6)).map(data.use).prefetch(),
}


def check(gpus, build):
    with build(OnBareCuda(gpus)) as batches:
        assert list(batches) == [RANK] * 6
        batches.stats()
    del batches
    assert list(gpus.contexts) == [RANK], gpus.contexts


@pytest.mark.parametrize("selects", [True, False], ids=["set_device", "name_only"])
@pytest.mark.parametrize("build", WITH_DEVICE.values(), ids=WITH_DEVICE)
def test_with_a_device(gpus, build, selects):
    if selects:
        gpus.set_device(RANK)
    check(gpus, build)
    assert gpus.current_device() == (RANK if selects else 0)


@pytest.mark.parametrize("selects", [True, False], ids=["set_device", "name_only"])
@pytest.mark.parametrize("build", WITHOUT_DEVICE.values(), ids=WITHOUT_DEVICE)
def test_without_a_device(gpus, build, selects):
    (gpus.set_device if selects else gpus.use)(RANK)
    check(gpus, build)


def test_a_trainer_that_uses_gpu_0_keeps_it_for_its_threads(gpus):
    gpus.use(0)
    with stoker.Pipeline(range(2)).map(OnBareCuda(gpus).use, 1).to(DEVICE) as pipeline:
        assert list(pipeline) == [0, 0]


@pytest.mark.parametrize(
    "build",
    [WITHOUT_DEVICE["pinning"], lambda data: stoker.Pipeline(range(6)).map(data.use).to("cpu")],
    ids=["pinning", "to"],
)
def test_a_thread_that_outlasts_a_pass_follows_the_trainer(gpus, build):
    with build(OnBareCuda(gpus)) as batches:
        for index in (2, 0, 1):
            gpus.set_device(index)
            gpus.use()
            assert set(batches) == {index}


def test_threads_do_not_initialize_cuda(gpus, tmp_path):
    with loader(range(4), num_workers=1, executor="thread", concurrency=2, monitor=tmp_path) as batches:
        assert list(stoker.prefetch(batches)) == [0, 1, 2, 3]
    assert not gpus.is_initialized


def test_any_thread_may_drop_a_stage_and_its_batches(gpus):
    gpus.set_device(RANK)
    stage = DeviceStage("cuda")
    held = [stage, stage.send(1), stage.receive(stage.send(2))]
    del stage
    with ThreadPoolExecutor(1) as foreign:
        foreign.submit(lambda: (held.clear(), gc.collect())).result()
    assert list(gpus.contexts) == [RANK], gpus.contexts


def test_a_bare_cuda_is_the_trainers_gpu_and_each_thread_keeps_its_stream(gpus):
    gpus.set_device(2)
    stage = DeviceStage("cuda", lambda _: (gpus.current_device(), gpus.current_stream(2)))

    def background():
        with stage.side_stream():
            staged = stage.send(None)
            assert gpus.current_stream(2).name == "side"
        return staged, gpus.current_stream(2).name

    with ThreadPoolExecutor(1) as pool:
        staged, stream_afterwards = pool.submit(background).result()
    index, stream = stage.receive(staged)
    assert (stage.device, index, list(gpus.contexts)) == (torch.device("cuda", 2), 2, [2])
    assert (stream.name, stream.waited_for, stream_afterwards) == ("side", ["default"], "default")
    assert gpus.current_stream(2).waited_for == ["event on side"]


def test_the_trainers_thread_keeps_its_gpu_and_stream(gpus):
    gpus.set_device(1)
    DeviceStage("cuda:3").send(None)
    assert (gpus.current_device(), gpus.current_stream(3).name) == (1, "default")
