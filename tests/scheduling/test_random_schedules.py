"""No schedule of resizing, deaths and early work shows in a batch, a state or a count of errors."""

import contextlib
import multiprocessing
import os
import random
import signal

import psutil
import pytest

import stoker
from stoker.engine.backend import Backend
from stoker.loader.shared import LoaderState
from support.matrix import sampled
from support.resizing import RandomAutoscaler, random_loop
from support.resuming import ORDERS, Noisy, plain
from support.scripted import ScriptedExecutor, at_random

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:This is a second pass", "ignore:The loaded state is inside"
)

SIZE = 24
BAD = {"raise": (), "skip": (3,), "replace": (3, 4, 11)}
OPTIONS = {
    "auto": {"num_workers": "auto"},
    "early": {"num_workers": 3, "prefetch_next_epoch": True},
    "both": {"num_workers": "auto", "prefetch_next_epoch": True},
}
# The others are read as far ahead as torch would read them, which is in the state.
FORESEEN = [
    "sequential",
    "shuffle",
    "random",
    "subset",
    "weighted",
    "torch distributed",
    "distributed",
    "mixture",
]


def builder(order, on_error="raise", **options):
    def build():
        data = Noisy(SIZE, bad=BAD[on_error])
        arguments = {
            "seed": 5,
            "on_error": on_error,
            "max_retries": 999,
            **ORDERS[order](data, None),
            **options,
        }
        return stoker.DataLoader(data, 1 if "batch_sampler" in arguments else 3, **arguments)

    return build


@pytest.fixture
def schedule(monkeypatch):
    def use(seed, *, is_scripted=True):
        script, scaler = at_random(seed, deaths=0.05), RandomAutoscaler(seed)
        if is_scripted:
            monkeypatch.setattr(
                Backend, "start", lambda _, job, count, __: ScriptedExecutor(job, count, script)
            )
        monkeypatch.setattr(LoaderState, "autoscaler", lambda *_: scaler)
        return scaler

    return use


@sampled(order=FORESEEN, option=list(OPTIONS), on_error=["raise", "skip", "replace"], tight=[False, True])
def test_on_scripted_workers(schedule, order, option, on_error, tight):
    for seed in range(8):
        schedule(seed)
        expected = random_loop(builder(order, on_error, num_workers=2), seed)
        limit = {"max_buffer_bytes": 1 << 20} if tight else {}
        assert random_loop(builder(order, on_error, **OPTIONS[option], **limit), seed) == expected, seed


@sampled(order=["list", "stateful sampler", "stateful batch sampler"], option=["auto", "both"])
def test_other_samplers_are_read_as_for_sixteen_workers(schedule, order, option):
    for seed in range(4):
        schedule(seed)
        expected = random_loop(builder(order, num_workers=16), seed)
        assert random_loop(builder(order, **OPTIONS[option]), seed) == expected, seed


@pytest.mark.parametrize("option", OPTIONS)
def test_in_free_order_each_epoch_has_its_own_batches(schedule, option):
    reference = builder("shuffle")()
    expected = [sorted(map(plain, reference)) for _ in range(5)]
    for seed in range(20):
        schedule(seed)
        with builder("shuffle", in_order=False, **OPTIONS[option])() as loader:
            assert [sorted(map(plain, loader)) for _ in range(5)] == expected, seed


@pytest.mark.fork
@sampled(option=list(OPTIONS), seed=range(4), device=[None, "cpu"])
def test_on_processes_that_are_killed(schedule, option, seed, device):
    expected = random_loop(builder("shuffle", "skip", device=device), seed)
    pids, draws = multiprocessing.RawArray("q", 4), random.Random(seed)
    scaler = schedule(seed, is_scripted=False)

    def enlist(worker):
        pids[worker] = os.getpid()

    def kill():
        ours = {child.pid: child for child in psutil.Process().children(recursive=True)}
        if draws.random() < 0.1 and (worker := ours.get(pids[draws.randrange(4)])):
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.send_signal(signal.SIGKILL)

    build = builder("shuffle", "skip", device=device, worker_init_fn=enlist, **OPTIONS[option])
    assert random_loop(build, seed, after_batch=kill) == expected
    assert scaler.resizes or option == "early"
