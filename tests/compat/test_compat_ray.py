"""Each private name of Ray's that Stoker relies on is still there. No Ray is started.

tests/remote shows their effects: a local Ray without a dashboard, and actors refused for lack of room.
"""

import subprocess
import sys

import pytest

import stoker
from stoker._compat import ray as ray_compat
from stoker.engine.ray import startup
from support.ray_cluster import offline_environment

pytestmark = pytest.mark.foreign_resources


@pytest.fixture(scope="module")
def ray():
    return pytest.importorskip("ray")


def test_what_keeps_a_local_ray_to_this_machine_is_set_and_then_undone(ray):
    def settings():
        return services.ConsolePopen, services.start_api_server, constants.ENABLE_RAY_CLUSTER

    services, constants = ray._private.services, ray._private.ray_constants
    before = settings()
    with ray_compat.kept_to_this_machine(ray):
        assert not constants.ENABLE_RAY_CLUSTER
        assert services.start_api_server() == (None, None)
    assert settings() == before


def test_this_ray_has_every_name_and_reads_each_where_it_is_replaced(ray):
    assert ray_compat.missing_for_local_start(ray) is None
    assert ray_compat.missing_for_placement(ray) is None
    assert ray.util.client.ray.is_connected() is ray_compat.is_client(ray) is False


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("ray_constants.ENABLE_RAY_CLUSTER", None),
        ("services.start_api_server", None),
        ("services.ConsolePopen", None),
        ("services.get_node_ip_address", lambda: "found in another way"),
        ("node.Node.start_api_server", lambda self: "started in another way"),
    ],
)
def test_a_ray_that_lacks_a_name_or_does_not_read_it_is_not_started(ray, monkeypatch, name, replacement):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    if replacement:
        monkeypatch.setattr(f"ray._private.{name}", replacement)
    else:
        monkeypatch.delattr(f"ray._private.{name}")
    with pytest.raises(stoker.StokerError, match=f"does not start Ray {ray.__version__}.*{name}.*ray.init"):
        startup.start_local(ray, {})


def test_a_ray_that_cannot_tell_its_free_resources_is_refused(ray, monkeypatch):
    monkeypatch.delattr(ray._private.state, "available_resources_per_node")
    with pytest.raises(stoker.StokerError, match="cannot place workers.*available_resources_per_node"):
        startup.check_usable(ray)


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
