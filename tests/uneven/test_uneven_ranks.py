"""Three gloo ranks on loopback. One launch runs all scenarios, since starting it is the cost."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import uneven_scenarios

WORLD = 3


def launch(folder, size):
    """Not under torchrun, so that the store is in the first rank's process and goes with it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(WORLD),
        "OMP_NUM_THREADS": "1",
    }
    command, ranks = [sys.executable, uneven_scenarios.__file__, folder, size], []
    with ExitStack() as stack:
        for rank in range(WORLD):
            log = stack.enter_context((folder / f"rank{rank}.log").open("w"))
            ranks.append(subprocess.Popen(command, env=environment | {"RANK": str(rank)}, stderr=log))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        return [rank.wait() for rank in ranks]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("size", ["sampled", pytest.param("full", marks=pytest.mark.full)])
def test_every_scenario(size, tmp_path, subtests):
    codes = launch(tmp_path, size)
    reports = [tmp_path / f"rank{rank}.json" for rank in range(WORLD)]
    failures = [json.loads(report.read_text()) for report in reports if report.exists()]
    for name, _ in uneven_scenarios.scenarios(size == "full"):
        with subtests.test(name):
            assert not (found := "".join(each.get(name, "It was never reached. ") for each in failures)), (
                found
            )
    assert codes == [0] * WORLD, [(tmp_path / f"rank{rank}.log").read_text()[-3000:] for rank in range(WORLD)]
