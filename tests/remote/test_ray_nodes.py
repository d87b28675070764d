"""A head and two worker nodes."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import stoker
from remote.parts import ON_RAY, mapped, node_id, note, notes, wait_for_note
from remote.remote_datasets import Located
from stoker.engine.ray.placement import Placer, Settings
from support import faults

pytestmark = ON_RAY


@pytest.fixture(scope="module")
def pair(nodes):
    added = [nodes.add(num_cpus=2, resources={"disk": number}) for number in range(2)]
    yield added
    for node in added:
        nodes.kill(node)


def nodes_of(cluster, num_workers, folder):
    def meet(item):
        note(folder, "arrived")
        wait_for_note(folder, "arrived", num_workers)
        return node_id()

    with mapped(meet, range(num_workers), cluster, num_workers) as pipeline:
        return sorted(pipeline)


def test_workers_spread_over_the_nodes(nodes, pair, tmp_path):
    assert nodes_of("ray", 3, tmp_path) == sorted([nodes.ids[0], *pair])


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.full), 1])
def test_hosts_divide_a_cluster_among_trainers(pair, tmp_path, rank):
    assert nodes_of(stoker.RayCluster(hosts=pair[rank::2]), 2, tmp_path) == [pair[rank]] * 2


@pytest.mark.parametrize("host", [socket.gethostname(), "127.0.0.1"], ids=["name", "address"])
def test_a_host_by_name_or_address_with_actor_options(pair, tmp_path, host):
    cluster = stoker.RayCluster(hosts=[host], actor_options={"resources": {"disk": 1}})
    assert nodes_of(cluster, 1, tmp_path) == [pair[1]]


def test_a_worker_that_reserves_no_cpu_is_kept_off_a_node_without_any(nodes):
    def places(settings, **options):
        placer = Placer(settings)
        try:
            strategies = [each.options["scheduling_strategy"] for each in placer.choose(8, [], **options)]
        finally:
            placer.connection.release().result()
        assert not any(strategy.soft for strategy in strategies)
        return {strategy.node_id for strategy in strategies}

    empty = nodes.add(num_cpus=0)
    try:
        assert empty not in places(Settings(), reserve_cpus=False)
        assert empty not in places(
            Settings(actor_options={"scheduling_strategy": "SPREAD"}), reserve_cpus=False
        )
        assert empty not in places(Settings(actor_options={"num_cpus": 0}))
        assert places(Settings(hosts=(empty,), actor_options={"num_cpus": 0})) == {empty}
        with pytest.raises(stoker.StokerError, match="1 CPU each.*0 CPU in all"):
            places(Settings(hosts=(empty,)), reserve_cpus=False)
    finally:
        nodes.kill(empty)


def test_a_node_that_is_killed_in_mid_epoch_has_its_work_redone_on_the_other_host(nodes, pair, tmp_path):
    def kill_when_stuck():
        wait_for_note(tmp_path, "waiting")
        nodes.kill(pair[0])

    expected = faults.unbroken(faults.Faulty(width=20_000), num_workers=2)
    dataset = Located(tmp_path, doomed=pair[0], width=20_000)
    with faults.logged_warnings() as warnings, ThreadPoolExecutor() as threads:
        killing = threads.submit(kill_when_stuck)
        found = faults.run(dataset, num_workers=2, executor=stoker.RayCluster(hosts=pair))
        killing.result()
    assert found == expected
    assert set(notes(tmp_path, "nodes")) == set(pair)
    assert any("perhaps with its node" in text and "is being replaced" in text for text in warnings), warnings


def test_losing_the_last_host_is_an_error(nodes, pair):
    with mapped(abs, range(10_000), stoker.RayCluster(hosts=pair[1:])) as pipeline:
        items = iter(pipeline)
        next(items)
        nodes.kill(pair[1])
        with pytest.raises(stoker.WorkerDied, match="None of hosts=.* is alive"):
            list(items)
