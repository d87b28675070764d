"""Each private name of Ray's that Stoker relies on is still there. No Ray is started.

tests/remote shows their effects: a local Ray without a dashboard, and actors refused for lack of room.
"""

import inspect
import os
import subprocess
import sys

import pytest

from stoker._compat import ray as ray_compat
from support.ray_cluster import offline_environment

pytestmark = pytest.mark.foreign_resources


@pytest.fixture(scope="module")
def ray():
    return pytest.importorskip("ray")


def test_what_keeps_a_local_ray_to_this_machine_is_set_and_then_undone(ray, monkeypatch):
    def settings():
        return (
            dict(os.environ),
            services.ConsolePopen,
            services.start_api_server,
            constants.ENABLE_RAY_CLUSTER,
        )

    services, constants = ray._private.services, ray._private.ray_constants
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    before = settings()
    with ray_compat.kept_to_this_machine(ray):
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        assert not constants.ENABLE_RAY_CLUSTER
        assert services.start_api_server() == (None, None)
    assert settings() == before


def test_ray_looks_those_names_up_where_they_are_replaced(ray):
    from ray._private import node

    assert "services.start_api_server(" in inspect.getsource(node)
    assert "= ConsolePopen(" in inspect.getsource(ray._private.services)
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(ray._private.services)


@pytest.mark.parametrize("may_go_elsewhere", [False, True])
def test_node_affinity(ray, may_go_elsewhere):
    strategy = ray_compat.node_affinity(ray, "a" * 56, may_go_elsewhere=may_go_elsewhere)
    assert strategy.soft == strategy._spill_on_unavailable == may_go_elsewhere


def test_available_resources(ray, monkeypatch):
    monkeypatch.setattr(ray._private.state, "available_resources_per_node", lambda: {"node": {"CPU": 1}})
    assert ray_compat.available_resources(ray) == {"node": {"CPU": 1}}


def test_ray_registers_its_exit_hook_as_it_is_imported():
    script = """
import atexit
hooks, register = [], atexit.register
atexit.register = lambda hook, *args, **kwargs: (hooks.append(hook), register(hook, *args, **kwargs))[1]
import ray
assert ray.shutdown in hooks, hooks
"""
    with offline_environment() as environment:
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)
