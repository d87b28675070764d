"""`num_workers="auto"` and `prefetch_next_epoch` on Ray."""

import itertools

import pytest

import stoker
from remote.parts import ON_RAY
from stoker.engine.ray import connection
from stoker.loader.shared import LoaderState
from support import faults
from support.ray_cluster import wait_until
from support.resizing import RandomAutoscaler

pytestmark = ON_RAY


def build(seconds=0.0, **options):
    dataset = faults.Faulty(length=60, seconds=seconds)
    return stoker.DataLoader(dataset, 2, shuffle=True, seed=1, **options)


def live_actors():
    held = connection.acquire(None)
    try:
        return held.live_actors()
    finally:
        held.release().result()


def test_it_adds_actors_as_far_as_the_cluster_has_room(nodes):
    cluster = stoker.RayCluster(hosts=nodes.ids[:1], actor_options={"num_cpus": 3})
    reference, others = build(), len(live_actors())
    with build(0.02, num_workers="auto", executor=cluster, prefetch_next_epoch=True) as loader:
        while len(busy := loader.stats().worker_busy) < 2 or not all(busy):
            assert faults.outcomes(loader) == faults.outcomes(reference)
        assert max(count for _, count in loader.stats().worker_counts) <= 4
        assert loader.stats().restarts == 0
    assert len(live_actors()) == others


@pytest.mark.full
def test_a_retired_actor_ends_and_its_work_is_redone(cluster, monkeypatch):
    scaler, others = RandomAutoscaler(0, chance=0), len(live_actors())
    monkeypatch.setattr(LoaderState, "autoscaler", lambda *_: scaler)
    scaler.count, found = 2, []
    with build(0.01, num_workers="auto", executor=cluster) as loader:
        batches = iter(loader)
        found += map(faults.plain, itertools.islice(batches, 5))
        scaler.count = 1
        found += map(faults.plain, batches)
        wait_until(lambda: len(live_actors()) == others + 1, 60)
    assert found == faults.outcomes(build())
