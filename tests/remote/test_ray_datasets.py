"""`cluster.dataset`."""

import gc
import os

import psutil
import pytest
import torch
from torch.utils.data import Subset

import stoker
from remote.parts import ON_RAY, notes
from remote.remote_datasets import (
    Changing,
    Listed,
    Logged,
    Running,
    Span,
    keep_half,
    keep_own,
    narrow,
    set_offset,
)
from support import resuming
from support.ray_cluster import is_alive, kill, wait_until_gone

pytestmark = ON_RAY


def builders(folder):
    return [psutil.Process(int(pid)) for pid in notes(folder, "built")]


def test_it_is_built_once_in_each_worker_and_lives_until_the_loader_is_closed(cluster, tmp_path):
    dataset = cluster.dataset(Logged, (tmp_path,), {"length": 6})
    assert len(dataset) == 6
    with pytest.raises(stoker.StokerError, match="only inside Ray workers"):
        dataset[0]
    with pytest.raises(ValueError, match="pass executor=cluster"):
        stoker.DataLoader(dataset, num_workers=1)
    with stoker.DataLoader(Subset(dataset, [5, 0, 3]), num_workers=2, executor=cluster) as loader:
        epochs = [
            [torch.cat(column).flatten().tolist() for column in zip(*loader, strict=True)] for _ in range(3)
        ]
        workers = builders(tmp_path)
        assert len(workers) == 2
        assert os.getpid() not in {worker.pid for worker in workers}
        for indices, pids, _ in epochs:
            assert (indices, set(pids)) == ([5, 0, 3], {worker.pid for worker in workers})
        assert epochs[0][2] != epochs[1][2], "the workers were not reseeded"
        kill(workers[:1])
        assert len(list(loader)) == 3
        assert len(notes(tmp_path, "built")) == 3
        assert loader.close(60)
        assert not is_alive(workers[1])


def test_a_stream_is_divided_afresh_by_worker_init_fn_and_hears_set_epoch(cluster):
    dataset = cluster.dataset(Span, (0, 8))
    with stoker.DataLoader(dataset, num_workers=2, executor=cluster, worker_init_fn=narrow) as loader:
        with pytest.raises(TypeError, match="has no len"):
            len(loader)
        for epoch in range(3):
            loader.set_epoch(epoch)
            assert sorted(batch.item() for batch in loader) == [100 * epoch + number for number in range(8)]


@pytest.mark.parametrize(
    "how", ["list", *(pytest.param(how, marks=pytest.mark.full) for how in ("array", "inner"))]
)
def test_what_worker_init_fn_changes_in_place_does_not_add_up_over_epochs(cluster, how):
    dataset = cluster.dataset(Listed, (how,))
    with stoker.DataLoader(dataset, None, num_workers=2, executor=cluster, worker_init_fn=keep_own) as loader:
        assert [sorted(loader) for _ in range(3)] == [list(range(8))] * 3


@pytest.mark.filterwarnings("ignore:Workers draw the same", "ignore:Every worker reads the whole")
@pytest.mark.parametrize("how", ["caches", "pops", pytest.param("counts", marks=pytest.mark.full)])
def test_every_epoch_is_that_of_local_workers_and_a_cache_costs_no_second_build(cluster, tmp_path, how):
    def epochs(dataset, executor):
        with stoker.DataLoader(
            dataset, None, num_workers=2, worker_init_fn=keep_half, executor=executor
        ) as loader:
            found = [list(loader), list(loader)]
            for epoch in (1, 2):
                loader.set_epoch(epoch)
                found.append(list(loader))
        return found

    assert epochs(cluster.dataset(Changing, (tmp_path, how)), cluster) == epochs(
        Changing(tmp_path, how), "process"
    )
    assert len(notes(tmp_path, "built")) == 1 + 2 * (1 if how == "caches" else 4)


@pytest.mark.filterwarnings("ignore:Every worker reads the whole")
def test_one_that_holds_an_iterator_is_dropped_and_built_again(cluster, tmp_path):
    dataset = cluster.dataset(Running, (tmp_path,))
    with stoker.DataLoader(dataset, None, num_workers=2, executor=cluster) as loader:
        assert [list(loader) for _ in range(3)] == [[0, 0, 1, 1, 2, 2, 3, 3]] * 3


def test_a_worker_init_fn_that_only_assigns_costs_no_second_build(cluster, tmp_path):
    dataset = cluster.dataset(Logged, (tmp_path, 2))
    with stoker.DataLoader(dataset, num_workers=1, executor=cluster, worker_init_fn=set_offset) as loader:
        assert len([*loader, *loader]) == 4
    assert len(notes(tmp_path, "built")) == 1


@pytest.mark.parametrize("data", ["stateful map", pytest.param("stateful stream", marks=pytest.mark.full)])
def test_its_state_is_a_local_datasets(cluster, data):
    case = resuming.Case(data, options={"num_workers": 1})
    expected, points = resuming.unbroken(case)
    dataset = cluster.dataset(resuming.DATASETS[data])
    with stoker.DataLoader(dataset, resuming.BATCH, seed=5, num_workers=1, executor=cluster) as loader:
        assert [list(resuming.steps(loader)) for _ in range(2)] == expected[:2]
        loader.load_state_dict(points[2].state)
        assert list(resuming.steps(loader)) == expected[0][2:]


@pytest.mark.full
def test_a_dataset_that_no_loader_takes_frees_its_worker(cluster, tmp_path):
    dataset = cluster.dataset(Logged, (tmp_path,))
    workers = builders(tmp_path)
    del dataset
    gc.collect()
    wait_until_gone(workers)


@pytest.mark.full
def test_the_worker_of_an_unused_dataset_gives_way_to_a_loader(nodes, tmp_path):
    node = nodes.add(num_cpus=1)
    try:
        cluster = stoker.RayCluster(hosts=[node])
        datasets = [cluster.dataset(Logged, (tmp_path, length)) for length in (2, 3)]
        for dataset in datasets:
            with stoker.DataLoader(dataset, num_workers=1, executor=cluster) as loader:
                assert len(list(loader)) == len(dataset)
    finally:
        nodes.kill(node)


def test_a_factory_that_raises(nodes, cluster):
    def open_shards(path):
        return open(path)

    before = nodes.actors()
    with pytest.raises(FileNotFoundError, match="(?s)in open_shards.*no/such/shards"):
        cluster.dataset(open_shards, ("/no/such/shards",))
    wait_until_gone(nodes.actors() - before)


@pytest.mark.full
@pytest.mark.parametrize(
    ("factory", "kind", "message"),
    [
        (object, TypeError, "not object"),
        (os.abort, stoker.WorkerDied, "SIGABRT.*to build the dataset"),
    ],
)
def test_a_factory_that_gives_no_dataset(cluster, factory, kind, message):
    with pytest.raises(kind, match=message):
        cluster.dataset(factory)
