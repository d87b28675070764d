"""ignite's two engines, and their ways to resume."""

import pytest
import torch
from ignite.engine import DeterministicEngine, Engine, Events
from ignite.engine.deterministic import keep_random_state
from ignite.handlers import Checkpoint, DiskSaver
from library_training import WORKERS

import stoker
from support import faults
from support.matrix import sampled
from support.resuming import Stream, plain, seed_trainer, set_trainer_generators, trainer_generators

pytestmark = pytest.mark.foreign_resources

SIZE, BATCH, EPOCHS = 20, 4, 3


class Augmented:
    def __init__(self, fault=None):
        self.fault = fault

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        if self.fault:
            self.fault.reach("fetch", index)
        return index, torch.rand(())


def run(kind, loader, prepare=None):
    seen = []
    engine = kind(lambda _, batch: seen.append(plain(batch)))
    if prepare:
        prepare(engine)
    engine.run(loader, max_epochs=EPOCHS)
    return seen


@sampled(kind=[Engine, DeterministicEngine], workers=WORKERS)
def test_without_seed_the_batches_are_torchs(kind, workers):
    runs = []
    for loader_class in (stoker.DataLoader, torch.utils.data.DataLoader):
        seed_trainer(0)
        runs.append(run(kind, loader_class(Augmented(), BATCH, shuffle=True, **WORKERS[workers])))
    assert runs[0] == runs[1]


@sampled(seed=[None, 0], workers=WORKERS, step=[7, 10])
def test_an_engine_resumes_exactly_from_a_checkpoint_that_holds_the_loader(seed, workers, step, tmp_path):
    def build(trainer_seed):
        seed_trainer(trainer_seed)
        return stoker.DataLoader(Augmented(), BATCH, shuffle=True, seed=seed, **WORKERS[workers])

    def save(engine):
        saver = Checkpoint({"engine": engine, "loader": loader}, DiskSaver(tmp_path))
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=step), saver)
        engine.add_event_handler(
            Events.ITERATION_COMPLETED(once=step), lambda: rng.append(trainer_generators())
        )

    def load(engine):
        Checkpoint.load_objects({"engine": engine, "loader": loader}, tmp_path / f"checkpoint_{step}.pt")
        set_trainer_generators(rng[0])

    rng = []
    with build(0) as loader:
        unbroken = run(Engine, loader, save)
    with build(1) as loader:
        assert run(Engine, loader, load) == unbroken[step:]


def test_a_deterministic_engine_resumes_by_itself_without_seed():
    def train(prepare):
        seed_trainer(0)
        return run(DeterministicEngine, stoker.DataLoader(Augmented(), BATCH, True, num_workers=2), prepare)

    def save(engine):
        engine.add_event_handler(Events.EPOCH_COMPLETED(once=2), lambda: states.append(engine.state_dict()))

    states = []
    unbroken = train(save)
    assert train(lambda engine: engine.load_state_dict(states[0])) == unbroken[10:]


@sampled(kind=[Engine, DeterministicEngine], workers=["new", "persistent"])
def test_a_killed_worker_changes_no_batch(kind, workers, tmp_path):
    runs, fault = [], faults.Fault(tmp_path, "sigkill", index=9)
    for dataset in (Augmented(), Augmented(fault)):
        seed_trainer(0)
        runs.append(run(kind, stoker.DataLoader(dataset, BATCH, shuffle=True, **WORKERS[workers])))
    assert runs[0] == runs[1]
    assert fault.strikes == 1


class SizedStream(Stream):
    def __len__(self):
        return SIZE


@pytest.mark.parametrize("dataset", [Augmented, SizedStream])
@pytest.mark.parametrize("batch_size", [BATCH, None])
def test_a_deterministic_engine_refuses_seed_before_its_first_step(dataset, batch_size):
    engine = DeterministicEngine(lambda _, batch: pytest.fail("a step ran"))
    with pytest.raises(ValueError, match="Leave out seed"):
        engine.run(stoker.DataLoader(dataset(), batch_size, seed=0), epoch_length=2)


def test_a_handler_of_that_engine_may_read_a_seeded_loader():
    validation, seen = stoker.DataLoader(range(4), 2, seed=0), []
    engine = DeterministicEngine(lambda _, batch: None)
    engine.add_event_handler(Events.EPOCH_COMPLETED, keep_random_state(lambda: seen.extend(validation)))
    engine.run(stoker.DataLoader(range(4), 2))
    assert len(seen) == 2
