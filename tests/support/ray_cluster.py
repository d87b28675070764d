"""A real Ray for tests, which talks to nothing but loopback.

Left alone, Ray reports usage, asks the cloud metadata addresses where it runs, and finds its own address by
aiming a socket at a public one. `offline_environment` switches off all three.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1]
_NODES = """
import json, sys
from ray.cluster_utils import Cluster
head = {"include_dashboard": False, "_system_config": {"enable_worker_prestart": False}}
head["_system_config"] |= {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
cluster = Cluster()
for line in sys.stdin:
    node = cluster.add_node(**json.loads(line), **({} if cluster.head_node else head))
    ids = {row["RayletSocketName"]: row["NodeID"] for row in cluster.global_state.node_table()}
    raylet = node.all_processes["raylet"][0].process
    print("ready", cluster.address, ids[node.raylet_socket_name], raylet.pid, flush=True)
"""
STORE_BYTES = 100 << 20


@contextlib.contextmanager
def offline_environment():
    """The environment for a process that uses Ray. Its home has a short path, as Ray's sockets need."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        Path(home, ".ray").mkdir()
        Path(home, ".ray", "auth_token").write_text(secrets.token_hex())
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        yield inherited | {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_worker_niceness": "0",  # or a busy machine starves them
            "PYTHONPATH": os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]),
        }


class Nodes:
    """A head and any further nodes, under a process of their own."""

    def __init__(self, environment):
        self.environment, self.address, self.ids = environment, None, []
        self._raylets = {}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([sys.executable, "-c", _NODES], env=environment, **pipes)

    def add(self, **options):
        """Start a node, the first of which is the head, and return its id."""
        print(
            json.dumps({"object_store_memory": STORE_BYTES, **options}), file=self._process.stdin, flush=True
        )
        _, self.address, node, pid = next(
            line for line in self._process.stdout if line.startswith("ready")
        ).split()
        self.ids.append(node)
        self._raylets[node] = psutil.Process(int(pid))
        return node

    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def actors(self):
        """The processes of Stoker's actors."""
        return {process for process in self.processes() if command_of(process).startswith("ray::Stoker")}

    def kill(self, node):
        """As if its machine had lost power."""
        if is_alive(raylet := self._raylets[node]):
            kill([raylet, *raylet.children(recursive=True)])

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        kill(self.processes())
        self._process.kill()
        self._process.communicate()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, seconds=60):
    """For what Ray gives no event of."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.05)


def wait_until_gone(processes):
    wait_until(lambda: not any(map(is_alive, processes)))


def command_of(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until_gone(processes)
