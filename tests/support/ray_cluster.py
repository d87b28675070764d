"""A real Ray for tests, which talks to nothing but loopback.

Left alone, Ray reports usage, asks the cloud metadata addresses where it runs, and finds its own address by
aiming a socket at a public one. `offline_environment` switches off all three.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1]
_NODES = """
import sys
from ray.cluster_utils import Cluster
head, *others = map(int, sys.argv[1:])
memory = {"object_store_memory": 200 << 20}
quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "enable_worker_prestart": False}
cluster = Cluster(
    initialize_head=True,
    head_node_args={"num_cpus": head, "include_dashboard": False, "_system_config": quick, **memory},
)
nodes = [cluster.add_node(num_cpus=cpus, **memory) for cpus in others]
print("ready", cluster.address, cluster.head_node.node_id, *(node.node_id for node in nodes), flush=True)
sys.stdin.read()
cluster.shutdown()
"""


def offline_environment(home):
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return inherited | {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_TMPDIR": str(home),
        "RAY_AUTH_MODE": "disabled",
        "RAY_worker_niceness": "0",  # or a busy machine starves them
        "PYTHONPATH": os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]),
    }


@contextlib.contextmanager
def offline_home():
    """The environment for a process that uses Ray. Its folder has a short path, as Ray's sockets need."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        yield offline_environment(home)


class Nodes:
    """A head and any further nodes, with so many CPUs each, under a process of their own."""

    def __init__(self, environment, *cpus):
        self.environment = environment
        command = [sys.executable, "-c", _NODES, *map(str, cpus)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(command, env=environment, **pipes)
        try:
            ready = next(line for line in self._process.stdout if line.startswith("ready"))
        except BaseException:
            self.close()
            raise
        _, self.address, *self.ids = ready.split()

    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def actors(self):
        """The processes of Stoker's actors."""
        return [process for process in self.processes() if _command(process).startswith("ray::Stoker")]

    def kill(self, node):
        """As if its machine had lost power."""
        (raylet,) = (
            process
            for process in self.processes()
            if _command(process).split(" ")[0].endswith("/raylet")
            and f"--node_id={node}" in _command(process)
        )
        _kill([raylet, *raylet.children(recursive=True)])

    def close(self):
        processes = self.processes()
        _kill(processes)
        self._process.kill()
        self._process.communicate()
        wait_until(lambda: not any(map(is_alive, processes)))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, seconds=30):
    """For what Ray gives no event of."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.05)


def _command(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
