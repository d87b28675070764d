"""Two gloo ranks on loopback. One launch of torchrun runs all scenarios, since starting it is the cost."""

import json
import os
import socket
import subprocess
import sys

import bucket_runs
import pytest
import stream_runs
import two_ranks
from accelerate_runs import accelerate_loop
from framework_data import Case, no_stoker_warnings
from lightning_runs import fabric_loop, fit
from transformers_runs import trainer_run

import stoker

pytestmark = [pytest.mark.foreign_resources, pytest.mark.timeout(600)]
FRAMEWORKS = {  # with the name of the first checkpoint
    "lightning": (fit, "1-batch.ckpt"),
    "fabric": (fabric_loop, "1-batch.ckpt"),
    "accelerate": (accelerate_loop, "1-batch"),
    "transformers": (trainer_run, "checkpoint-1"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("two_ranks")


@pytest.fixture(scope="module")
def failures(folder):
    return launch(folder, two_ranks.SCENARIOS)


def launch(folder, names):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", two_ranks.__file__, folder, *names]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=580, check=False)
    assert done.returncode == 0, done.stderr[-5000:]
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


def test_every_scenario(failures, subtests):
    for name in two_ranks.SCENARIOS:
        with subtests.test(name):
            assert not (found := failures[0][name] + failures[1][name]), found


@pytest.mark.full
def test_every_full_scenario(tmp_path, subtests):
    stream_runs.save_on_one_rank(tmp_path)
    bucket_runs.save_on_one_rank(tmp_path)
    failures = launch(tmp_path, two_ranks.FULL_SCENARIOS)
    for name in two_ranks.FULL_SCENARIOS:
        with subtests.test(name):
            assert not (found := failures[0][name] + failures[1][name]), found
    for name in FRAMEWORKS:
        for data in ("finite", "endless"):
            with subtests.test(f"{name}: {data}, on one rank"):
                stream_runs.check_goes_on(name, data, tmp_path / f"stream, {name}: {data}", tmp_path / "one")
        with subtests.test(f"{name}: from an epoch's end, on one rank"):
            stream_runs.check_next_pass_is_whole(name, tmp_path / f"stream, {name}: finite", tmp_path / "one")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_stream_of_two_ranks_goes_on_with_one(failures, folder, tmp_path, framework):
    stream_runs.check_goes_on(framework, "epochs", folder / f"stream, {framework}: epochs", tmp_path)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_buckets_of_two_ranks_go_on_with_one(failures, folder, tmp_path, framework):
    saved = folder / f"buckets, {framework}: no seed"
    bucket_runs.check_rest(framework, bucket_runs.BucketCase(), saved, tmp_path, steps=[2])


def test_a_seeded_epoch_of_two_ranks_is_finished_by_one(failures, folder, tmp_path):
    order = list(stoker.DistributedSampler(range(12), 1, 0, seed=5))
    for name, (train, first_checkpoint) in FRAMEWORKS.items():
        with no_stoker_warnings():
            run = train(Case(), tmp_path, folder / f"{name}: seed" / "unbroken" / first_checkpoint)
        assert run.indices[:8] == order[4:], name
        assert sorted(run.indices[8:20]) == list(range(12)), name


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_drawn_seed_of_two_ranks_goes_on_with_one(failures, folder, tmp_path, framework):
    train, first_checkpoint = FRAMEWORKS[framework]
    with no_stoker_warnings():
        run = train(two_ranks.AUTO, tmp_path, folder / f"{framework}: auto" / "unbroken" / first_checkpoint)
    assert run.indices[:4] == list(stoker.DistributedSampler(range(8), 1, 0, seed=run.loader.seed))[4:]
    assert sorted(run.indices[4:12]) == list(range(8))


def test_streams_of_two_ranks_are_refused_by_one(failures, folder, tmp_path):
    checkpoint = folder / "lightning: accumulated stream" / "unbroken" / "2-batch.ckpt"
    with pytest.raises(stoker.StateMismatch, match="world size"):
        fit(Case("stream", accumulation=2), tmp_path, checkpoint)
