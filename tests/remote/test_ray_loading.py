"""What works locally works on Ray, with torch's loader as the oracle."""

import random
import types
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import WeightedRandomSampler, default_collate

import stoker
from remote.parts import ON_RAY, mapped, note, notes, pid_of, wait_for_note
from remote.remote_datasets import EveryDtype, Informed, Logged, Oddities, Span, Writing, narrow, set_offset
from stoker.engine.ray.backend import RayExecutor
from stoker.engine.ray.handle import ActorHandle
from support import faults, resuming
from support.monitor_logs import rows_of, summary_of
from support.ray_cluster import STORE_BYTES
from support.torch_oracle import assert_same, drain, draws, seed_all

pytestmark = ON_RAY


def as_torch(executor, dataset, epochs=1, fresh=dict, **options):
    """Compare with torch, and return the batches of each epoch. `fresh` gives options that have a state."""
    runs = []
    for make in (partial(stoker.DataLoader, executor=executor), torch.utils.data.DataLoader):
        seed_all()
        loader = make(dataset, **{"num_workers": 2, **options, **fresh()})
        runs.append(([drain(loader) for _ in range(epochs)], draws()))
        getattr(loader, "close", dict)()
    assert_same(*runs)
    return runs[0][0]


def noisy(batch):
    return batch, random.random(), np.random.random(), torch.rand(())


def noisy_collate(samples):
    return noisy(default_collate(samples))


ORDERS = {
    "shuffle": lambda: {"shuffle": True, "batch_size": 3},
    "generator": lambda: {"shuffle": True, "batch_size": 3, "generator": torch.Generator().manual_seed(4)},
    "sampler": lambda: {"sampler": WeightedRandomSampler(range(11), 9), "batch_size": 2, "drop_last": True},
    "batch sampler": lambda: {"batch_sampler": [[3, 1], [0], [9, 9, 2]], "prefetch_factor": 1},
    "unbatched": lambda: {"batch_size": None, "collate_fn": noisy, "timeout": 200},
}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_batches_and_noise_are_torchs(warm, order, persistent):
    as_torch(warm, range(11), 3, ORDERS[order], collate_fn=noisy_collate, persistent_workers=persistent)


@pytest.mark.parametrize("persistent", [False, True])
def test_worker_info_and_worker_init_fn(warm, persistent):
    as_torch(warm, Informed(), 2, worker_init_fn=set_offset, persistent_workers=persistent)


def test_an_iterable_dataset(warm):
    as_torch(warm, Span(0, 10), 2, batch_size=2, worker_init_fn=narrow)


@pytest.mark.parametrize("width", [3, 3000, 70_000])
def test_every_dtype_is_equal_aligned_and_writable(warm, width):
    (batches,) = as_torch(warm, EveryDtype(width), batch_size=2)
    for tensor in batches[0].values():
        assert tensor.data_ptr() % 64 == 0
        tensor.view(torch.uint8).fill_(1)
    assert_same(batches[1], default_collate([EveryDtype(width)[index] for index in (2, 3)]))


@pytest.mark.parametrize("width", [3, 70_000])
def test_other_values_are_equal_and_writable(warm, width):
    dataset = Oddities(width)
    with stoker.DataLoader(dataset, None, collate_fn=dict, num_workers=2, executor=warm) as loader:
        batches = list(loader)
    assert_same(batches, [dataset[index] for index in range(len(dataset))])


def test_a_dataset_may_write_to_its_own_arrays(warm):
    as_torch(warm, Writing())


def test_local_functions_and_classes_run_in_the_worker(warm):
    @dataclass
    class Made:
        collated_in: int
        transformed_in: int

    options = {"collate_fn": lambda samples: pid_of(0), "batch_transform": lambda pid: Made(pid, pid_of(0))}
    with stoker.DataLoader(range(2), num_workers=2, executor=warm, **options) as loader:
        batches = list(loader)
    assert [type(batch) for batch in batches] == [Made, Made]
    assert all(batch.collated_in == batch.transformed_in != pid_of(0) for batch in batches)


def test_pin_memory_happens_in_the_trainer(warm, monkeypatch):
    device = types.SimpleNamespace(type="cuda", current_device=int, set_device=int)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: device)
    monkeypatch.setattr(torch, "get_device_module", lambda *_: device)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: -tensor)
    with stoker.DataLoader(range(4), 2, num_workers=2, executor=warm, pin_memory=True) as loader:
        assert [batch.tolist() for batch in loader] == [[0, -1], [-2, -3]]


@pytest.mark.parametrize(
    "options",
    [{}, {"in_order": False}, {"concurrency": 3}, {"device": "cpu"}, {"persistent_workers": True}],
    ids=str,
)
def test_with_a_seed_the_workers_do_not_show(warm, options):
    resuming.check_same_bits_as_no_workers(num_workers=2, executor=warm, **options)


@pytest.mark.parametrize(("persistent", "copies"), [(False, 6), (True, 2)])
def test_the_dataset_is_sent_once_a_worker_and_an_epoch_at_most(warm, tmp_path, persistent, copies):
    options = {"num_workers": 2, "executor": warm, "persistent_workers": persistent}
    with stoker.DataLoader(Logged(tmp_path), **options) as loader:
        pids = {pid.item() for _ in range(3) for _, pid, _ in loader}
    assert len(pids) == 2
    assert len(notes(tmp_path, "unpickled")) == copies


def test_cheap_batches_share_a_call(warm, monkeypatch):
    messages, send = [], RayExecutor.send
    monkeypatch.setattr(RayExecutor, "send", lambda *arguments: messages.append(send(*arguments)))
    with stoker.DataLoader(range(1000), num_workers=2, executor=warm) as loader:
        assert torch.cat(list(loader)).tolist() == list(range(1000))
    assert len(messages) < 500


def test_a_slow_batch_does_not_hold_back_those_in_the_same_call(warm, tmp_path):
    with stoker.DataLoader(Logged(tmp_path, 200, 2000, gate=150), num_workers=2, executor=warm) as loader:
        batches = iter(loader)
        received = [next(batches)[0].unique().item() for _ in range(150)]
        note(tmp_path, "go")
        assert received + [batch[0].unique().item() for batch in batches] == list(range(200))


@pytest.mark.parametrize(
    ("options", "most"), [({"max_buffer_bytes": 5 << 20}, 5), ({"prefetch_factor": 2}, 4)]
)
def test_reading_ahead_is_bounded(warm, tmp_path, options, most):
    dataset = Logged(tmp_path, 40, width=1 << 18)
    with stoker.DataLoader(dataset, num_workers=2, executor=warm, **options) as loader:
        for received, _ in enumerate(loader, 1):
            assert len(notes(tmp_path, "read")) <= received + most


def test_held_batches_are_not_in_the_object_store(nodes, warm, tmp_path):
    count = 2 * STORE_BYTES >> 22
    options = {"num_workers": 2, "executor": warm, "max_buffer_bytes": 20 << 20}
    with stoker.DataLoader(Logged(tmp_path, count, width=1 << 20), **options) as loader:
        held = [batch[0] for batch in loader]
        # A full store spills to one kind of file, and then allocates from another.
        assert not list(Path(nodes.environment["RAY_TMPDIR"]).glob("**/ray_spilled_objects*/*"))
        assert len({area.path for area in psutil.Process().memory_maps() if "plasma" in area.path}) == 1
    assert [(batch.min(), batch.max()) for batch in held] == [(index, index) for index in range(count)]


@pytest.mark.parametrize("persistent", [False, True])
def test_leaving_the_loop_cancels_what_is_outstanding(warm, tmp_path, persistent, monkeypatch):
    handles, cancel = [], ActorHandle.cancel
    monkeypatch.setattr(
        ActorHandle, "cancel", lambda handle, number: (handles.append(handle), cancel(handle, number))
    )
    options = {"num_workers": 1, "executor": warm, "persistent_workers": persistent}
    with stoker.DataLoader(
        Logged(tmp_path, 100, gate=20), sampler=(order := list(range(100))), **options
    ) as loader:
        for batch in loader:
            if batch[0].item() == 19:
                wait_for_note(tmp_path, "waiting")
                break
        if persistent:
            order[:] = [0]
            batches = iter(loader)
        # The agent serves its calls in order, so its answer comes after the cancellation.
        handles[-1].connection.post(int).result()
        handles[-1].stack()
        note(tmp_path, "go")
        if not persistent:
            order[:] = [0]
            batches = iter(loader)
        assert [batch[0].item() for batch in batches] == [0]
    assert notes(tmp_path, "waiting") == ["20"]


def test_passes_that_give_a_busy_actor_no_task_do_not_cancel_its_next_job(warm, tmp_path):
    options = {"num_workers": 1, "executor": warm, "timeout": 30}
    order = [0]
    with stoker.DataLoader(
        Logged(tmp_path, gate=0), sampler=order, persistent_workers=True, **options
    ) as loader:
        iter(loader)
        wait_for_note(tmp_path, "waiting")
        order.clear()
        assert [list(loader) for _ in range(3)] == [[], [], []]
    note(tmp_path, "go")
    with stoker.DataLoader(range(2), **options) as loader:
        assert [batch.item() for batch in loader] == [0, 1]


def test_two_iterators_at_once(warm):
    with stoker.DataLoader(range(6), num_workers=1, executor=warm) as loader:
        assert [(a.item(), b.item()) for a, b in zip(loader, loader, strict=True)] == [
            (n, n) for n in range(6)
        ]


@pytest.mark.parametrize("in_order", [True, False])
def test_a_pipelines_map_gives_what_processes_give_and_resumes(warm, in_order):
    def draw(item):
        return item, stoker.context().rng.random(), random.random(), np.full(5000, item).tolist()[-1]

    build = partial(mapped, draw, range(30), num_workers=2, in_order=in_order)
    with build("process") as local, build(warm) as remote:
        expected, items = sorted(local), iter(remote)
        first, state = [next(items) for _ in range(7)], remote.state_dict()
    with build(warm) as resumed:
        resumed.load_state_dict(state)
        found = first + list(resumed)
    assert (found if in_order else sorted(found)) == expected


def test_a_pipelines_map_takes_writable_arrays_and_raises_in_place(warm):
    def invert(array):
        array += 1
        return array * (1 // int(array[0] - 3))

    found = []
    with (
        pytest.raises(ZeroDivisionError, match="item 2"),
        mapped(invert, [np.full(50_000, n) for n in range(5)], warm, 2) as pipeline,
    ):
        found.extend(array[-1] for array in pipeline)
    assert found == [-1, -2]


def test_seed_free_order_on_error_device_and_monitor_together(cluster, tmp_path):
    def build(*more, **options):
        dataset = faults.Faulty(faults.Fault(tmp_path, "raise", times=faults.ALWAYS), *more)
        shared = {"seed": 7, "shuffle": True, "on_error": "replace", "in_order": False, "device": "cpu"}
        return faults.loader(dataset, num_workers=2, device_transform=doubled, **shared, **options)

    def doubled(batch):
        return {**batch, "data": 2 * batch["data"]}

    with build() as local:
        expected = [sorted(faults.outcomes(local)) for _ in range(2)]
    logs, death = tmp_path / "logs", faults.Fault(tmp_path, "sigkill", index=5)
    with build(death, executor=cluster, monitor=stoker.Monitor(logs, interval=0.1, trace=True)) as loader:
        assert sorted(faults.outcomes(loader)) == expected[0]
        assert [bad.index for bad in loader.errors] == [faults.BAD]
        batches = iter(loader)
        first, state = [faults.plain(next(batches)) for _ in range(3)], loader.state_dict()
        stats = loader.stats()
        assert loader.close(60)
    with build() as local:
        local.load_state_dict(state)
        assert sorted(first + faults.outcomes(local)) == expected[1]
    assert (stats.batches, stats.restarts, death.strikes) == (13, 1, 1)
    rows = rows_of(logs, "worker0") + rows_of(logs, "worker1")
    assert len({row["pid"] for row in rows} - {str(pid_of(0))}) >= 2
    assert {row["loader_id"] for row in rows} == {row["loader_id"] for row in rows_of(logs, "trainer")}
    assert summary_of(logs)
    assert len(stats.worker_busy) == 2
    assert any(stats.worker_busy)
    assert stats.slowest
    assert list(logs.glob("*trace*.json"))
