"""`prefetch_next_epoch`: when early work is done, used and dropped."""

import time
from collections import Counter

import pytest
import torch
from torch.utils.data import Dataset, Subset

import stoker
from stoker.engine.backend import Backend
from support import faults
from support.resuming import DATASETS, ORDERS, Noisy, steps
from support.scripted import ScriptedExecutor, everyone_works

pytestmark = pytest.mark.filterwarnings("ignore:This is a second pass")
SIZE = 12


class Logged(Dataset):
    """Writes down the epoch of each sample that is loaded."""

    def __init__(self, log):
        self.log, self.scale = log, 1

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        with open(self.log, "a") as file:
            file.write(f"{stoker.context().epoch}\n")
        return torch.tensor(self.scale * index + stoker.context().rng.random())

    def loads(self):
        return Counter(map(int, self.log.read_text().split()))


class WithEpoch(Logged):
    def set_epoch(self, epoch):
        self.scale = epoch


@pytest.fixture
def data(tmp_path):
    return Logged(tmp_path / "log")


@pytest.fixture
def scripted(monkeypatch):
    """Workers that do all that they have been sent, whenever the trainer looks."""

    class Eager(ScriptedExecutor):
        def send(self, worker, message):
            super().send(worker, message)
            self.work(worker)

    monkeypatch.setattr(Backend, "start", lambda _, job, count, __: Eager(job, count, everyone_works))


def early(dataset, order="shuffle", **options):
    arguments = {"num_workers": 2, "seed": 0, "prefetch_next_epoch": True, **ORDERS[order](dataset, None)}
    return stoker.DataLoader(dataset, 2, **arguments | options)


def wait_for(dataset, epoch):
    while not dataset.loads()[epoch]:
        time.sleep(0.005)


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"concurrency": 3}], ids=str)
def test_workers_start_on_the_next_epoch_and_their_work_is_used(data, options):
    with early(data, **options) as loader:
        assert loader.persistent_workers
        for epoch in range(3):
            assert len(list(loader)) == SIZE // 2
            wait_for(data, epoch + 1)
    assert [data.loads()[epoch] for epoch in range(3)] == [SIZE] * 3
    assert max(data.loads()) == 3


@pytest.mark.usefixtures("scripted")
@pytest.mark.parametrize("order", ["sequential", "shuffle", "weighted", "torch distributed", "mixture"])
@pytest.mark.parametrize("loop", ["set_epoch", "set_epoch after iter", "sampler", "never at the end"])
def test_usual_loops_load_nothing_twice(data, order, loop):
    with early(data, order) as loader:
        for epoch in range(4):
            if loop in ("set_epoch", "never at the end"):
                loader.set_epoch(epoch)
            elif loop == "sampler" and hasattr(loader.sampler, "set_epoch"):
                loader.sampler.set_epoch(epoch)
            batches = iter(loader)
            if loop == "set_epoch after iter":
                loader.set_epoch(epoch)
            assert data.loads()[epoch] if epoch else True
            assert len([next(batches) for _ in range(len(loader))] if "end" in loop else list(batches))
    assert [data.loads()[epoch] for epoch in range(1, 4)] == [len(loader.sampler)] * 3


@pytest.mark.usefixtures("scripted")
@pytest.mark.parametrize("step", [0, 5])
def test_another_step_between_epochs_is_learned(data, step):
    with early(data) as loader:
        for number in range(3):
            loader.set_epoch(number * step)
            list(loader)
        before = data.loads().total()
        loader.set_epoch(3 * step)
        list(loader)
    assert data.loads().total() - before == SIZE  # those of the pass after it


@pytest.mark.parametrize("is_nested", [False, True])
def test_it_does_nothing_where_the_dataset_has_set_epoch(tmp_path, is_nested):
    data = WithEpoch(tmp_path / "log")
    with early(Subset(data, range(SIZE)) if is_nested else data, "sequential") as loader:
        for scale in (1, 100):
            data.set_epoch(scale)
            assert torch.cat(list(loader)).floor().tolist() == [scale * index for index in range(SIZE)]
    assert data.loads() == {0: SIZE, 1: SIZE}


def build_logged(kind, log):
    return kind(log)


@pytest.mark.parametrize("kind", [Logged, WithEpoch])
def test_a_dataset_that_only_workers_see_is_loaded_early_unless_it_has_set_epoch(data, kind):
    with early(stoker.LazyDataset(build_logged, (kind, data.log), length=SIZE), "sequential") as loader:
        for epoch in range(1, 4):
            batches = iter(loader)
            loader.set_epoch(epoch)
            scale = epoch if kind is WithEpoch else 1
            assert torch.cat(list(batches)).floor().tolist() == [scale * index for index in range(SIZE)]
            if kind is Logged:
                wait_for(data, epoch + 1)
    assert data.loads()[3] == SIZE if kind is Logged else not data.loads()[4]


@pytest.mark.usefixtures("scripted")
def test_a_samplers_set_epoch_is_called_by_the_user_alone(data):
    calls = []

    class Noting(stoker.DistributedSampler):
        def set_epoch(self, epoch):
            calls.append(epoch)
            self.seed = 7 * epoch  # so that the guess is wrong
            super().set_epoch(epoch)

    def run(**options):
        with stoker.DataLoader(data, 2, sampler=Noting(data, 1, 0), seed=0, **options) as loader:
            return [loader.set_epoch(epoch) or torch.cat(list(loader)).tolist() for epoch in range(3)]

    assert run(num_workers=2, prefetch_next_epoch=True) == run()
    assert calls == [0, 1, 2] * 2


def test_threads_see_a_change_of_the_dataset_between_epochs(data):
    with early(data, "sequential", executor="thread") as loader:
        list(loader)
        assert data.loads() == {0: SIZE}
        data.scale = 100
        assert torch.cat(list(loader)).floor().tolist() == [100 * index for index in range(SIZE)]


@pytest.mark.parametrize("kind", ["stateful map", "stream", "stateful stream"])
def test_datasets_with_a_state_give_what_they_give_without_it(kind):
    def run(**options):
        with stoker.DataLoader(DATASETS[kind](), 2, num_workers=2, seed=0, **options) as loader:
            return [list(steps(loader)) for _ in range(3)]

    assert run(prefetch_next_epoch=True) == run(persistent_workers=True)


@pytest.mark.usefixtures("scripted")
def test_bad_samples_count_only_in_their_own_epoch():
    with early(Noisy(SIZE, bad=(1, 5)), on_error="skip", max_errors=2) as loader:
        for epoch in range(3):
            list(loader)
            assert {(bad.index, bad.epoch) for bad in loader.errors} == {(1, epoch), (5, epoch)}
            assert loader.stats().errors == 2 * (epoch + 1)


def test_a_sample_that_kills_fails_in_its_own_place_in_each_epoch(tmp_path):
    dataset = faults.Faulty(faults.Fault(tmp_path, "exit", index=0, times=faults.ALWAYS), length=SIZE)
    with early(dataset, "sequential", max_retries=0) as loader:
        for _ in range(3):
            first, *rest = faults.outcomes(loader)
            assert isinstance(first, stoker.WorkerDied)
            assert [indices for indices, _ in rest] == [[n, n + 1] for n in range(2, SIZE, 2)]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"seed": None}, ValueError, 'needs seed= or num_workers="auto"'),
        ({"num_workers": 0}, ValueError, "needs workers"),
        ({"prefetch_next_epoch": 2}, TypeError, "True or False"),
    ],
)
def test_what_it_needs(options, error, text):
    with pytest.raises(error, match=text):
        early(Noisy(), **options)
