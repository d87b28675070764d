"""Which Ray is used, and what is left when a loader or its trainer ends."""

import contextlib
import gc
import os
import re
import signal
import socket
import stat
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

import stoker
from remote.parts import ON_RAY, forever, mapped, pid_of
from stoker.engine.ray import connection, startup
from support.ray_cluster import (
    Nodes,
    command_of,
    is_alive,
    kill,
    offline_environment,
    wait_until,
    wait_until_gone,
)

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


def open_to_others(folder):
    """All that other users can reach in it and read or write."""
    found = [path for path in Path(folder).iterdir() if stat.S_IMODE(path.lstat().st_mode) & 0o077]
    return found + [path for each in found if each.is_dir() for path in open_to_others(each)]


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


@pytest.mark.parametrize(
    ("host", "is_another"),
    [("127.0.0.2", True), ("127.0.0.1", False), ("localhost", False), (socket.gethostname(), False)],
    ids=["another", "address", "localhost", "name"],
)
def test_another_head_on_the_same_port_is_told_from_the_same_head(nodes, caplog, host, is_another):
    connection.acquire(f"{host}:{nodes.address.split(':')[1]}").release().result()
    assert ("has joined Ray at" in caplog.text) == is_another


@pytest.mark.full
def test_a_program_that_joined_through_ray_client_is_refused(nodes):
    pytest.importorskip("grpc")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = [sys.executable, "-m", "ray.util.client.server", "--mode=legacy", "--host=127.0.0.1"]
    script = f"""
        ray.init("ray://127.0.0.1:{port}")
        try:
            list(pids("ray"))
        except stoker.StokerError as error:
            say(ray.get(ray.put("usable")), error)
    """
    command = [*server, f"--port={port}", f"--address={nodes.address}"]
    with subprocess.Popen(command, env=nodes.environment) as serving:
        try:
            wait_until(
                lambda: any(c.laddr.port == port for c in psutil.Process(serving.pid).net_connections())
            )
            with trainer(nodes.environment, script) as process:
                assert " ".join(heard(process)).startswith("usable This program has joined Ray at a ray://")
        finally:
            serving.kill()


@pytest.mark.full
def test_a_replacement_that_reserves_no_cpu_stays_off_a_head_without_cpus():
    script = """
        from remote.parts import node_id
        cluster = stoker.RayCluster(input())
        items = iter(stoker.Pipeline(range(10**9)).map(lambda item: (os.getpid(), node_id()), 2, cluster))
        workers = {}
        while len(workers) < 2:
            workers.update([next(items)])
        say(*workers.values())
        input()
        while len(workers) < 3:
            workers.update([next(items)])
        say(*workers.values())
    """
    with offline_environment() as environment, Nodes(environment) as nodes:
        _, doomed, other = (nodes.add(num_cpus=count) for count in (0, 1, 1))
        with trainer(environment, script) as process:
            print(nodes.address, file=process.stdin, flush=True)
            assert sorted(heard(process)) == sorted([doomed, other])
            nodes.kill(doomed)
            assert sorted(answer(process)) == sorted([doomed, other, other])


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


def test_a_local_ray_is_private_outlives_signals_to_the_group_and_ends_with_its_last_worker(tmp_path):
    folder = tmp_path / ("too_long_for_a_socket" * 5)
    script = f"""
        os.umask(0)
        os.environ["RAY_TMPDIR"] = {str(folder)!r}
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
        assert list(folder.glob("*/ray/session_latest/logs/raylet.out"))
        assert open_to_others(folder) == []
        link = Path(psutil.Process(int(actor)).environ()["RAY_TMPDIR"])
        assert stat.S_IMODE(link.stat().st_mode) == 0o700
        os.killpg(process.pid, signal.SIGINT)
        os.killpg(process.pid, signal.SIGTERM)
        assert answer(process) == [actor, "2"]
        assert answer(process) == ["True", "False"]
        wait_until_gone(started)
        assert not [*folder.iterdir(), *filter(Path.exists, [link])]
        assert process.wait() == 0


@pytest.mark.full
@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_a_local_ray_ends_with_a_trainer_that_closes_nothing(ending, tmp_path):
    script = """
        items = iter(pids("ray", range(10_000)))
        say(next(items))
        input()
    """
    folders = {"RAY_TMPDIR": str(tmp_path), "RAY_object_spilling_directory": str(tmp_path)}
    with offline_environment() as environment, trainer(environment | folders, script) as process:
        heard(process)
        started = descendants(process)
        assert len(list(tmp_path.iterdir())) == 2
        assert open_to_others(tmp_path) == []
        if ending == "kill":
            process.kill()
            # Ray's two agents would spend a minute trying to report that their node is gone.
            kill([child for child in started if re.search("Agent|/agent", command_of(child))])
        else:
            process.communicate("\n")
            assert process.returncode == 0
            assert not any("raylet" in command_of(child) for child in started)
        wait_until_gone(started)
        assert list(tmp_path.iterdir()) == []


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
        startup.start_local(ray, {})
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
    pytest.importorskip("ray", minversion="2.52", reason="Ray has tokens from 2.52 on")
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
