"""Moving work to a pipeline's threads and workers changes neither torch's modes nor what a fork does."""

import multiprocessing
import os
import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import stoker
from stoker import Pipeline

MODES = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": partial(torch.autocast, "cpu", torch.float16),
    "device": partial(torch.device, "meta"),
}


def modes(_=None):
    weight = torch.ones(2, 2, device="cpu", requires_grad=True)
    product = weight @ weight
    return product.requires_grad, product.is_inference(), str(product.dtype), torch.empty(1).device.type


class Modes:
    def __iter__(self):
        return map(modes, range(3))


PLACES = {
    "source": lambda: Pipeline(Modes()).prefetch(),
    "before a map": lambda: Pipeline(Modes()).map(tuple, 1),
    "before to": lambda: Pipeline(Modes()).to("cpu"),
    "threads": lambda: Pipeline(range(3)).map(modes, 2),
    "processes": lambda: Pipeline(range(3)).map(modes, 1, "process"),
    "map_batches": lambda: Pipeline(range(3)).map_batches(partial(map, modes), 2),
}


@pytest.mark.parametrize("build", PLACES.values(), ids=PLACES)
@pytest.mark.fork
def test_each_pass_has_the_modes_of_its_caller(build):
    with build() as pipeline:
        for mode in (*MODES.values(), nullcontext):
            with mode():
                assert list(pipeline) == [modes()] * 3


def test_a_spawned_worker_has_them_too():
    method = multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    try:
        with torch.inference_mode(), MODES["autocast"]():
            assert list(Pipeline([0]).map(modes, 1, "process")) == [modes()]
    finally:
        multiprocessing.set_start_method(method, force=True)


def test_a_mode_that_the_source_enters_lasts_from_item_to_item():
    def source():
        with torch.enable_grad():
            yield from Modes()

    with torch.no_grad():
        assert list(stoker.prefetch(source())) == list(source())


class Native:
    """Like a thread-local object that, when it is freed, joins threads which a forked child lacks."""

    def __init__(self):
        self.pid = os.getpid()

    def __del__(self):
        if os.getpid() != self.pid:
            os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, stoker.DataLoader])
class TestAForkFreesNoThreadLocalValue:
    def test_of_the_trainer(self, kind):
        def batches():
            yield from kind(range(4), None, num_workers=1, multiprocessing_context="fork")

        local = threading.local()
        local.value = Native()
        assert list(stoker.prefetch(stoker.prefetch(batches()))) == [0, 1, 2, 3]

    def test_of_a_pipelines_thread(self, kind):
        def decode(number):
            local.value = Native()
            return number

        local = threading.local()
        with Pipeline(range(1000)).map(decode, 1) as pipeline:
            next(items := iter(pipeline))
            assert list(kind(range(2), None, num_workers=1, multiprocessing_context="fork")) == [0, 1]
            items.close()
