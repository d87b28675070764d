"""The wrappers' `epoch` and `batches_done` are the training loop's, whatever has been read ahead."""

from functools import partial
from itertools import islice

import pytest
import torch
from accelerate_runs import make_accelerator
from framework_data import Case
from lightning_runs import make_fabric
from transformers import TrainerCallback
from transformers_runs import trainer_run

from stoker.integrations import accelerate, fabric

pytestmark = pytest.mark.foreign_resources

WRAPPERS = {
    "fabric": lambda loader: fabric.prepare(make_fabric(), loader),
    "sharded": lambda loader: accelerate.prepare(make_accelerator(dispatch_batches=False), loader),
    "dispatched": lambda loader: accelerate.prepare(make_accelerator(dispatch_batches=True), loader),
}


@pytest.fixture(
    params=[(wrapper, data) for wrapper in WRAPPERS for data in ("sized", "stream")], ids=" ".join
)
def build(request):
    """Gives a wrapped loader of three batches."""
    wrapper, data = request.param
    return lambda randomness="seed": WRAPPERS[wrapper](Case(data, randomness, size=6).loader())


def position(loader):
    return loader.epoch, loader.batches_done


def positions(loader, epochs):
    """At each step up to that epoch, and after each pass."""
    seen = []
    for _ in range(loader.epoch, epochs):
        seen += [position(loader) for _ in loader]
        seen.append(position(loader))
    return seen


TWO_EPOCHS = [(0, 1), (0, 2), (0, 3), (1, 0), (1, 1), (1, 2), (1, 3), (2, 0)]


@pytest.mark.parametrize("randomness", ["seed", "global"])
def test_they_follow_the_training_loop(build, randomness):
    loader = build(randomness)
    assert position(loader) == (0, 0)
    assert positions(loader, 2) == TWO_EPOCHS


@pytest.mark.parametrize("randomness", ["seed", "global"])
def test_they_are_the_saved_ones_after_a_load(build, randomness):
    loader, states = build(randomness), []
    for _ in range(2):
        states += [loader.state_dict() for _ in loader]
        states.append(loader.state_dict())
    for number, state in enumerate(states):
        (resumed := build(randomness)).load_state_dict(state)
        assert [position(resumed), *positions(resumed, 2)] == TWO_EPOCHS[number:]


@pytest.mark.parametrize("steps", [1, 3])
def test_they_stay_after_a_break_until_the_next_pass(build, steps):
    loader = build()
    assert len(list(islice(loader, steps))) == steps
    assert position(loader) == (0, steps)
    assert [position(loader) for _ in loader] == [(1, 1), (1, 2), (1, 3)]


@pytest.mark.parametrize("randomness", ["seed", "generator"])
def test_a_resume_finishes_a_training_pass_that_was_left_but_not_an_evaluation(build, randomness):
    def values(loader):
        return [batch["index"].tolist() for batch in loader]

    training, evaluation = build(randomness), build(randomness)
    for _ in islice(training, 1):
        torch.optim.SGD([torch.zeros(1)]).step()
    next(iter(evaluation))
    (resumed := build(randomness)).load_state_dict(training.state_dict())
    assert len(values(resumed)) == 2
    (resumed := build(randomness)).load_state_dict(evaluation.state_dict())
    assert values(resumed) == values(evaluation)


def test_set_epoch_moves_them(build):
    loader = build()
    next(iter(loader))
    loader.set_epoch(5)
    assert position(loader) == (5, 0)
    assert positions(loader, 6) == [(5, 1), (5, 2), (5, 3), (6, 0)]


@pytest.mark.parametrize("data", ["sized", "stream"])
def test_they_follow_the_trainer_of_transformers(tmp_path, data):
    class Notes(TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **kwargs):
            seen.append(position(train_dataloader))

    train = partial(trainer_run, Case(data, size=6, settings={"max_steps": 6}))
    steps = [each for each in TWO_EPOCHS if each[1]]
    for done in (0, 2, 3):
        seen = []
        train(tmp_path, tmp_path / f"checkpoint-{done}" if done else None, callbacks=[Notes()])
        assert seen == steps[done:]
