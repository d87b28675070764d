"""Which Ray is used, and what is left when a loader or its trainer ends."""

import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import textwrap
from unittest.mock import patch

import psutil
import pytest

import stoker
from remote.parts import ON_RAY, forever, mapped, pid_of
from stoker.engine.ray import startup
from support.ray_cluster import command_of, is_alive, kill, offline_environment, wait_until_gone

pytestmark = ON_RAY
PREAMBLE = """
import os, signal, sys, ray, stoker
def say(*words):
    print("said", *words, flush=True)
def pids(executor, items=range(1)):
    return stoker.Pipeline(items).map(lambda item: os.getpid(), 1, executor)
"""


@contextlib.contextmanager
def trainer(environment, script):
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(script)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill([*descendants(process), psutil.Process(process.pid)])


def heard(process):
    return next(line for line in process.stdout if line.startswith("said")).split()[1:]


def answer(process):
    print(file=process.stdin, flush=True)
    return heard(process)


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def test_closing_frees_even_a_stuck_actor_and_leaves_the_programs_ray(nodes):
    import ray

    with mapped(forever, [0, 1], "ray") as pipeline:
        actor = psutil.Process(next(items := iter(pipeline)))
        assert pipeline.close(60)
        assert not is_alive(actor)
    assert list(items) == []
    assert ray.is_initialized()


def test_a_closed_pipeline_starts_new_actors_and_dropping_it_frees_them(cluster):
    pipeline = mapped(pid_of, [0], cluster)
    first, second = list(pipeline), list(pipeline)
    pipeline.close(60)
    third = list(pipeline)
    assert first == second != third
    actor = psutil.Process(*third)
    del pipeline
    gc.collect()
    wait_until_gone([actor])


@pytest.mark.full
def test_dropping_a_loader_frees_its_actors(cluster):
    loader = stoker.DataLoader([0], num_workers=1, collate_fn=pid_of, executor=cluster)
    actor = psutil.Process(*loader)
    del loader
    gc.collect()
    wait_until_gone([actor])


def test_the_ray_that_is_joined_comes_before_an_address(nodes, caplog):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        cluster = stoker.RayCluster("{}:{}".format(*unused.getsockname()))
        with mapped(abs, [-1], cluster) as pipeline:
            assert list(pipeline) == [1]
    assert f"has joined Ray at {nodes.address} already" in caplog.text


def test_an_address_is_joined_and_left_and_a_killed_trainer_frees_its_actors(nodes):
    script = f"""
        import socket
        from remote.parts import forever
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            try:
                list(pids(stoker.RayCluster("%s:%d" % closed.getsockname())))
            except ConnectionError as error:
                say(error)
        cluster = stoker.RayCluster({nodes.address!r})
        pipeline = pids(cluster)
        say(*pipeline, pipeline.close(60), ray.is_initialized())
        items = iter(stoker.Pipeline([0, 1]).map(forever, 1, cluster))
        say(next(items))
        next(items)
    """
    before = nodes.actors()
    with trainer(nodes.environment, script) as process:
        assert "No Ray cluster answers at" in " ".join(heard(process))
        assert heard(process)[1:] == ["True", "False"]
        actor = psutil.Process(int(*heard(process)))
        started = nodes.actors() - before
        assert actor in started
        process.kill()
        wait_until_gone(started)


def test_a_local_ray_outlives_signals_to_the_group_and_ends_with_its_last_worker():
    script = """
        caught = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: caught.append(number))
        pipeline = pids("ray")
        say(*pipeline)
        input()
        say(*pipeline, len(caught))
        input()
        say(pipeline.close(120), ray.is_initialized())
    """
    with offline_environment() as environment, trainer(environment, script) as process:
        (actor,) = heard(process)
        started = descendants(process)
        assert int(actor) in {child.pid for child in started}
        assert not any("dashboard.py" in command_of(child) for child in started)
        os.killpg(process.pid, signal.SIGINT)
        os.killpg(process.pid, signal.SIGTERM)
        assert answer(process) == [actor, "2"]
        assert answer(process) == ["True", "False"]
        wait_until_gone(started)
        assert process.wait() == 0


@pytest.mark.full
@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_a_local_ray_ends_with_a_trainer_that_closes_nothing(ending):
    script = """
        items = iter(pids("ray", range(10_000)))
        say(next(items))
        input()
    """
    with offline_environment() as environment, trainer(environment, script) as process:
        heard(process)
        started = descendants(process)
        if ending == "kill":
            process.kill()
            # Ray's two agents would spend a minute trying to report that their node is gone.
            kill([child for child in started if "Agent" in command_of(child)])
        else:
            process.communicate("\n")
            assert process.returncode == 0
            assert not any("raylet" in command_of(child) for child in started)
        wait_until_gone(started)


@pytest.mark.full
def test_a_scripts_own_classes_on_a_local_ray_that_is_started_twice():
    script = """
        import collections, torch
        Sample = collections.namedtuple("Sample", "square")
        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 3
            def __getitem__(self, index):
                return Sample(index**2)
        cluster = stoker.RayCluster()
        loader = stoker.DataLoader(cluster.dataset(Squares), 3, num_workers=1, executor=cluster)
        for _ in range(2):
            (batch,) = loader
            say(type(batch) is Sample, batch.square.sum().item(), loader.close(120), ray.is_initialized())
    """
    with offline_environment() as environment, trainer(environment, script) as process:
        assert heard(process) == heard(process) == ["True", "5", "True", "False"]
        assert process.wait() == 0


def test_a_local_ray_is_started_with_usage_reporting_off(nodes):
    import ray

    def init(address, **options):
        seen.update(os.environ, api_server=ray._private.services.start_api_server())

    seen = {}
    with patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="1"), patch.object(ray, "init", init):
        startup.start_local(ray)
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "1"
    assert seen["RAY_USAGE_STATS_ENABLED"] == seen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert seen["api_server"] == (None, None)


@pytest.mark.full
def test_shutting_ray_down_under_a_running_pass_is_an_error(nodes):
    script = f"""
        ray.init({nodes.address!r})
        items = iter(pids("ray", range(10_000)))
        next(items)
        ray.shutdown()
        try:
            list(items)
        except stoker.StokerError as error:
            say(ray.is_initialized(), error)
    """
    with trainer(nodes.environment, script) as process:
        assert " ".join(heard(process)).startswith("False Ray was shut down")
        assert process.wait() == 0


@pytest.mark.full
def test_ray_start_with_a_token_as_the_docs_show():
    script = """
        cluster = stoker.RayCluster(os.environ["HEAD"])
        try:
            say(len(list(pids(cluster))))
        except ConnectionError as error:
            say(repr(error))
    """
    ray = [sys.executable, "-m", "ray.scripts.scripts"]
    with offline_environment() as environment, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        environment |= {"RAY_AUTH_MODE": "token", "HEAD": f"127.0.0.1:{port}"}
        subprocess.run(
            [*ray, "get-auth-token", "--generate"], env=environment, check=True, capture_output=True
        )
        start = [
            *ray,
            "start",
            "--head",
            f"--port={port}",
            "--include-dashboard=false",
            "--num-cpus=1",
            "--block",
        ]
        unbuffered = environment | {"PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(start, env=unbuffered, stdout=subprocess.PIPE, text=True) as head:
            try:
                next(line for line in head.stdout if "Ray runtime started" in line)
                with trainer(environment, script) as process:
                    assert heard(process) == ["1"]
                with trainer(environment | {"RAY_AUTH_TOKEN": "another"}, script) as process:
                    assert "the same token" in " ".join(heard(process))
            finally:
                kill([*descendants(head), psutil.Process(head.pid)])
