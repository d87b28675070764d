"""Each mistake gets an error that names its cause."""

import importlib.util
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import stoker
from remote.conftest import HEAD_CPUS
from remote.parts import ON_RAY, mapped
from stoker.engine.ray import handle, startup
from stoker.engine.ray.folders import private_folders

pytestmark = ON_RAY


def first_batch(executor, dataset=range(4), num_workers=1):
    with stoker.DataLoader(dataset, num_workers=num_workers, executor=executor) as loader:
        return next(iter(loader))


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"address": 6379}, TypeError, "address must be a string"),
        ({"address": "head"}, ValueError, "HOST:PORT"),
        ({"address": "head:port"}, ValueError, "HOST:PORT"),
        ({"address": "ray://head:10001"}, ValueError, "Ray Client"),
        ({"hosts": "node1"}, TypeError, "hosts must be a list"),
        ({"hosts": [1]}, TypeError, "hosts must be a list"),
        ({"hosts": []}, ValueError, "a host for each rank"),
        ({"actor_options": ["num_cpus"]}, TypeError, "must be a dict"),
        ({"actor_options": {"max_restarts": 1}}, ValueError, "cannot set max_restarts"),
        ({"actor_options": {"num_cpus": "2"}}, ValueError, "num_cpus"),
        ({"actor_options": {"resources": {"disk": -1}}}, ValueError, "disk"),
        ({"actor_options": {"resources": "disk"}}, TypeError, "resources"),
        ({"hosts": ["a"], "actor_options": {"scheduling_strategy": "SPREAD"}}, ValueError, "only one"),
    ],
)
def test_bad_arguments(arguments, kind, message):
    with pytest.raises(kind, match=message):
        stoker.RayCluster(**arguments)


def test_bad_arguments_for_a_dataset():
    with pytest.raises(TypeError, match="factory must be"):
        stoker.RayCluster().dataset([1, 2])
    with pytest.raises(TypeError, match=r"such as \('/data',\)"):
        stoker.RayCluster().dataset(list, "/data")


@pytest.mark.parametrize("executor", ["ray", stoker.RayCluster()])
def test_no_workers(executor):
    with pytest.raises(ValueError, match="number of Ray actors"):
        stoker.DataLoader(range(4), executor=executor)
    with pytest.raises(ValueError, match="num_workers of at least 1"):
        mapped(abs, range(4), executor, 0)


def test_ray_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'stoker\[ray\]'"):
        first_batch("ray")


@pytest.mark.parametrize(
    ("server", "reason"), [("closed", "refused"), ("silent", "timed out"), ("web", "not Ray's")]
)
def test_an_address_that_does_not_answer(server, reason, monkeypatch):
    def answer_as_a_web_server():
        connection, _ = listener.accept()
        with connection:
            connection.recv(1024)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    if server == "silent":
        monkeypatch.setattr(startup, "ANSWER_SECONDS", 0.2)
    with socket.socket() as listener, ThreadPoolExecutor() as threads:
        listener.bind(("127.0.0.1", 0))
        if server != "closed":
            listener.listen()
        if server == "web":
            threads.submit(answer_as_a_web_server)
        address = "{}:{}".format(*listener.getsockname())
        with pytest.raises(ConnectionError, match=f"No Ray cluster answers at {address} .*{reason}"):
            startup.join(None, address)


@pytest.mark.parametrize("address", [None, "auto"])
def test_a_client_address_in_the_environment(monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    with pytest.raises(ValueError, match="Ray Client"):
        startup.join(None, startup.chosen_address(address))


def test_a_folder_for_a_local_ray_that_cannot_be_made(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / "file"))
    with pytest.raises(stoker.StokerError, match="needs a folder in .*file.*RAY_TMPDIR"), private_folders():
        pass


def test_a_host_that_is_not_in_the_cluster(nodes):
    with pytest.raises(ValueError, match=f"'elsewhere' is not in the Ray cluster.*{nodes.ids[0]}"):
        first_batch(stoker.RayCluster(hosts=[nodes.ids[0], "elsewhere"]))


@pytest.mark.parametrize(
    ("options", "workers", "message"),
    [
        ({}, 100, "100 more workers would need 1 CPU each"),
        ({"num_gpus": 1}, 1, "1 GPU.*room for 0"),
        ({"resources": {"tape": 2}}, 1, "2 tape.*0 tape in all"),
        ({"num_cpus": 99, "scheduling_strategy": "SPREAD"}, 1, "99 CPU"),
    ],
)
def test_too_few_resources(nodes, options, workers, message):
    with pytest.raises(stoker.StokerError, match=f"Too few resources.*{message}"):
        first_batch(stoker.RayCluster(actor_options=options), num_workers=workers)


def test_resources_that_another_loader_holds(nodes, monkeypatch):
    cluster = stoker.RayCluster(hosts=nodes.ids[:1], actor_options={"num_cpus": HEAD_CPUS // 2 + 1})
    with mapped(abs, [-1], cluster) as holder:
        assert list(holder) == [1]
        with monkeypatch.context() as patches:
            patches.setattr("stoker.engine.ray.placement.RELEASE_SECONDS", 0.2)
            with pytest.raises(stoker.StokerError, match="Too few resources.*close other loaders"):
                first_batch(cluster)
    with mapped(abs, [-1], cluster) as successor:
        assert list(successor) == [1]


def test_a_worker_that_ray_never_places(nodes, monkeypatch):
    from ray.util import placement_group, remove_placement_group, scheduling_strategies

    monkeypatch.setattr(handle, "START_SECONDS", 0.5)
    group = placement_group([{"CPU": 1, "tape": 1}])
    strategy = scheduling_strategies.PlacementGroupSchedulingStrategy(group)
    with pytest.raises(stoker.StokerError, match="has not started a worker in 0.5 seconds"):
        first_batch(stoker.RayCluster(actor_options={"scheduling_strategy": strategy}))
    remove_placement_group(group)


def test_an_option_that_ray_does_not_know(nodes):
    with pytest.raises(ValueError, match="cpus"):
        first_batch(stoker.RayCluster(actor_options={"cpus": 1}))


def test_a_dataset_that_cannot_be_pickled(cluster):
    with pytest.raises(TypeError, match="must be pickled.*lock.*cluster.dataset"):
        first_batch(cluster, [threading.Lock()])


@pytest.fixture
def trainers_module(tmp_path, monkeypatch):
    """Imported here, from a folder that is on nobody's path."""
    path = tmp_path / "only_here.py"
    path.write_text("def double(item):\n    return 2 * item\n")
    spec = importlib.util.spec_from_file_location("only_here", path)
    monkeypatch.setitem(sys.modules, "only_here", importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules["only_here"])
    return sys.modules["only_here"]


def test_a_module_that_is_missing_on_a_worker(warm, trainers_module):
    message = f"'only_here' on the Ray node {socket.gethostname()}.*runtime_env"
    with pytest.raises(ModuleNotFoundError, match=message):
        first_batch(warm, [trainers_module.double])


def test_a_runtime_env_supplies_it(nodes, trainers_module, tmp_path):
    path = f"{tmp_path}:{nodes.environment['PYTHONPATH']}"
    cluster = stoker.RayCluster(actor_options={"runtime_env": {"env_vars": {"PYTHONPATH": path}}})
    with mapped(trainers_module.double, [4], cluster) as pipeline:
        assert list(pipeline) == [8]


def test_a_runtime_env_that_cannot_be_set_up(nodes):
    cluster = stoker.RayCluster(actor_options={"runtime_env": {"working_dir": "file:///no/such/code.zip"}})
    with pytest.raises(stoker.WorkerDied, match="(?s)could not be started.*code.zip"):
        first_batch(cluster)
