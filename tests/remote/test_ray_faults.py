"""The local fault checks, on Ray. Each death costs a new actor, so most cells run only with --full."""

import sys

import psutil
import pytest

import stoker
from remote.parts import ON_RAY, mapped, pid_of
from stoker.engine import supervisor
from stoker.engine.ray import backend
from support import faults
from support.ray_cluster import command_of, kill, wait_until_gone

pytestmark = ON_RAY
full = pytest.mark.full
STUCK_SECONDS = 2.0  # a worker on a loaded machine must not look stuck
USUAL = [("segfault", "collate"), ("exit", "pickling"), ("gil", "fetch")]


@pytest.mark.parametrize("place", faults.PLACES)
def test_an_exception(warm, tmp_path, place):
    faults.check_fault(tmp_path, "raise", place, executor=warm)


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        pytest.param(kind, place, marks=() if (kind, place) in USUAL else full)
        for kind in (*faults.CAUSES, *faults.STUCK)
        for place in faults.PLACES
    ],
)
def test_a_death(warm, tmp_path, kind, place, monkeypatch):
    monkeypatch.setitem(faults.CAUSES, "exit", "os._exit()")  # Ray does not tell the exit code
    if place == "start":
        monkeypatch.setattr(supervisor, "START_SECONDS", 10.0)
        monkeypatch.setattr(supervisor, "_START_SAMPLES", 1)
    timeout = STUCK_SECONDS if kind in faults.STUCK else None
    faults.check_fault(tmp_path, kind, place, executor=warm, sample_timeout=timeout)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (faults.StatefulFaultyStream, {"persistent_workers": True}),
        pytest.param(faults.FaultyStream, {}, marks=full),
        pytest.param(faults.Faulty, {}, marks=full),
        pytest.param(faults.Faulty, {"seed": 1, "in_order": False}, marks=full),
    ],
)
def test_deaths_change_no_bit(warm, tmp_path, make, options):
    faults.check_same_bits(tmp_path, make, executor=warm, **options)


def test_a_sample_that_kills_every_worker_is_named(warm, tmp_path):
    _, message = faults.check_poison(tmp_path, executor=warm, max_retries=1)
    assert "SIGKILL" in message
    assert "last memory reading" in message


@full
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_such_a_sample_is_a_bad_sample(warm, tmp_path, on_error):
    faults.check_poison_is_a_bad_sample(tmp_path, on_error, executor=warm, max_retries=1)


@full
def test_a_stream_that_cannot_be_replayed(warm, tmp_path):
    faults.check_unrepeatable_stream(tmp_path, executor=warm)


@full
def test_a_worker_that_never_starts(warm, tmp_path):
    faults.check_never_starts(tmp_path, executor=warm)


def test_timeout_names_the_index_and_the_stack_and_the_stuck_actor_is_not_used_again(
    warm, tmp_path, monkeypatch
):
    faults.check_timeout(tmp_path, executor=warm)
    monkeypatch.setattr(backend, "FINISH_SECONDS", 0.1)
    assert faults.run(faults.Faulty(), executor=warm) == faults.unbroken(faults.Faulty())


@full
def test_sys_exit_in_a_worker_is_a_death(warm):
    (error,) = faults.run([4], collate_fn=lambda batch: sys.exit(4), executor=warm, max_retries=0)
    assert isinstance(error, stoker.WorkerDied)
    assert "index 0" in str(error)


def test_an_actor_that_dies_between_passes_is_replaced(cluster):
    with mapped(pid_of, [0], cluster) as pipeline:
        (first,) = pipeline
        kill([psutil.Process(first)])
        (second,) = pipeline
    assert first != second


@full
def test_the_work_goes_on_when_the_nodes_agent_is_killed(nodes):
    node = nodes.add(num_cpus=1)
    others = nodes.actors()
    try:
        with mapped(lambda item: item, range(500), stoker.RayCluster(hosts=[node])) as pipeline:
            items = iter(pipeline)
            found = [next(items)]
            started = nodes.actors() - others
            kill([process for process in started if "NodeAgent" in command_of(process)])
            assert found + list(items) == list(range(500))
        wait_until_gone(started)
    finally:
        nodes.kill(node)
