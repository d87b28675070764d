"""What `StokerTrainerMixin` does besides the plain resume."""

import json
from functools import partial

import datasets
import pytest
import torch
from framework_data import (
    BATCH,
    Case,
    Net,
    Samples,
    check_options_are_kept,
    check_resumes,
    have_equal_weights,
    mark,
    no_stoker_warnings,
)
from transformers import Trainer, TrainerCallback
from transformers_runs import Marks, StockTrainer, StokerTrainer, arguments, trainer_run

import stoker
from stoker.integrations.accelerate import prepare
from stoker.integrations.transformers import StokerTrainerMixin
from support.matrix import sampled

pytestmark = pytest.mark.foreign_resources


def test_every_option_is_kept(tmp_path):
    check_options_are_kept(trainer_run, tmp_path)


@sampled(data=["sized", "stream"], workers=[0, 2])
def test_without_seed_the_run_is_the_stock_trainers(tmp_path, data, workers):
    case = Case(data, "global", workers, 2, size=6, settings={"max_steps": 4, "save_strategy": "no"})
    ours, theirs = (trainer_run(case, tmp_path, None, kind).net for kind in (StokerTrainer, StockTrainer))
    assert ours.seen == theirs.seen and have_equal_weights(ours, theirs)


def test_unused_columns_are_removed_and_options_may_be_a_class_attribute(tmp_path):
    class Mine(StokerTrainer):
        stoker_options = {"batch_transform": mark}

    rows = datasets.Dataset.from_list([{"x": [0.0] * 4, "index": i, "unused": 1} for i in range(4)])
    Mine(net := Net(), arguments(tmp_path, save_strategy="no"), train_dataset=rows).train()
    assert len(net.seen) == 6


@sampled(data=["sized", "stream"])
def test_resumes_after_a_callback_ended_the_epoch(tmp_path, data):
    class EndsEpochs(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = state.global_step % 2 == 0

    case = Case(data, settings={"save_strategy": "epoch", **({"max_steps": 8} if data == "stream" else {})})
    check_resumes(partial(trainer_run, callbacks=[EndsEpochs()]), case, tmp_path)


@sampled(
    data=["sized", "stream"], event=["on_step_begin", "on_pre_optimizer_step", "on_step_end"], step=[1, 2, 3]
)
def test_resumes_from_a_checkpoint_that_sigterm_asked_for(tmp_path, data, event, step):
    class Preempted(StokerTrainer):
        def train(self, *args):
            handler = self.callback_handler
            (manager,) = [each.jit_manager for each in handler.callbacks if hasattr(each, "jit_manager")]

            def request(args, state, control, **kwargs):
                manager.is_checkpoint_requested = state.global_step == step  # as the signal's timer does

            handler.callbacks.insert(0, TrainerCallback())
            setattr(handler.callbacks[0], event, request)
            return super().train(*args)

    settings = {"max_steps": 5, "save_strategy": "no", "enable_jit_checkpoint": True}
    case = Case(data, "global", accumulation=2, size=6, settings=settings)
    unbroken = trainer_run(case, tmp_path, None).net
    trainer_run(case, tmp_path, None, Preempted)
    resumed = trainer_run(case, tmp_path, tmp_path / f"checkpoint-{step}").net
    assert resumed.seen == unbroken.seen[-len(resumed.seen) :] and have_equal_weights(resumed, unbroken)


def test_resumes_a_loader_of_the_users_own(tmp_path):
    class Mine(StokerTrainer):
        def get_train_dataloader(self):
            return prepare(self.accelerator, Case(size=6).loader())

    check_resumes(partial(trainer_run, kind=Mine), Case(size=6), tmp_path)


def test_a_loader_that_is_not_stokers_is_reported_and_may_not_drop_options(tmp_path):
    class Mine(Marks, StokerTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(Samples(2))

    with pytest.warns(UserWarning, match="Return stoker.integrations.accelerate.prepare"):
        Mine(Net(), arguments(tmp_path, save_strategy="no")).train()
    with pytest.raises(ValueError, match="lacks batch_transform, seed of stoker_options"):
        trainer_run(Case(), tmp_path, None, Mine)


@sampled(data=["sized", "stream"], randomness=["seed", "global"], accumulation=[1, 2], step=[2, 3, 4])
def test_a_stock_trainers_epoch_is_finished_and_can_be_resumed_again(
    tmp_path, data, randomness, accumulation, step
):
    case = Case(data, randomness, 0, accumulation, 6 * accumulation, settings={"max_steps": 6})
    stock = trainer_run(case, tmp_path / "stock", None, StockTrainer).indices
    with no_stoker_warnings():
        first = trainer_run(case, tmp_path, tmp_path / "stock" / f"checkpoint-{step}", saves=True)
        second = trainer_run(case, tmp_path, tmp_path / f"checkpoint-{step + 1}")
    done = step * accumulation * BATCH
    left = -done % case.size if randomness == "seed" and data == "sized" else None
    assert len(first.indices) == len(stock) - done and first.indices[:left] == stock[done:][:left]
    assert second.net.seen == first.net.seen[accumulation:] and have_equal_weights(first.net, second.net)


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ({"accelerator_config": {"use_seedable_sampler": False}},) * 2 + ("order of its unfinished epoch",),
        ({}, {"per_device_train_batch_size": 1}, "another batch size"),
    ],
)
def test_a_stock_trainers_epoch_that_cannot_be_finished_is_refused(tmp_path, before, after, reason):
    trainer_run(Case(size=6, settings={"max_steps": 3, **before}), tmp_path, None, StockTrainer)
    with pytest.raises(stoker.StateMismatch, match=f"{reason}.*ignore_data_skip=True"):
        trainer_run(Case(size=6, settings=after), tmp_path, tmp_path / "checkpoint-1")
    ignoring = Case(size=6, settings={"ignore_data_skip": True, **after})
    assert sorted(trainer_run(ignoring, tmp_path, tmp_path / "checkpoint-1").indices[:6]) == list(range(6))
    whole_epochs = trainer_run(Case(size=6, settings=after), tmp_path, tmp_path / "checkpoint-3")
    assert sorted(whole_epochs.indices) == sorted([*range(6)] * 2)


@sampled(size=[1, 3, 5], accumulation=[1, 2], step=[2, 7])
def test_another_batch_size_trains_on_each_sample_once_to_the_end(tmp_path, size, accumulation, step):
    whole = trainer_run(Case(size=13, settings={"num_train_epochs": 2}), tmp_path / "old", None).indices
    settings = {"num_train_epochs": 2, "per_device_train_batch_size": size}
    case = Case(size=13, accumulation=accumulation, settings=settings)
    first = trainer_run(case, tmp_path, tmp_path / "old" / f"checkpoint-{step}", saves=True)
    assert first.indices == whole[min(step * BATCH, 13) :]
    last = max(tmp_path.glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))
    state = json.loads((last / "trainer_state.json").read_text())
    assert state["global_step"] == state["max_steps"]  # at which the learning rate has come to its end
    second = trainer_run(case, tmp_path, tmp_path / f"checkpoint-{step + 1}")
    assert second.net.seen == first.net.seen[accumulation:] and have_equal_weights(first.net, second.net)


def test_data_seed_decides_the_order_too_and_is_resumed(tmp_path):
    first = check_resumes(trainer_run, Case(size=4, settings={"data_seed": 1}), tmp_path)
    assert first.indices != trainer_run(Case(size=4, settings={"data_seed": 2}), tmp_path, None).indices


class SplitsBatches:
    """Like DeepSpeed's adapter for sequence parallelism: one iterator, and two batches for each one."""

    def __init__(self, loader):
        self.loader, self.batches, self.waiting = loader, iter(loader), []

    def __len__(self):
        return 2 * len(self.loader)

    def __iter__(self):
        return self

    def __next__(self):
        if not self.waiting:
            batch = next(self.batches, None)
            if batch is None:
                self.batches = iter(self.loader)
                raise StopIteration
            self.waiting = [{name: rows[[half]] for name, rows in batch.items()} for half in range(2)]
        return self.waiting.pop(0)


@sampled(randomness=["seed", "global"], accumulation=[1, 2, 3])
def test_resumes_under_sequence_parallelism(tmp_path, randomness, accumulation):
    class Parallel(StokerTrainer):
        def get_sp_size(self):
            return 2

        def _prepare_for_training(self, *args):
            model, loader = super()._prepare_for_training(*args)
            return model, SplitsBatches(loader)

    case = Case("sized", randomness, accumulation=accumulation, size=6, settings={"num_train_epochs": 2})
    check_resumes(partial(trainer_run, kind=Parallel), case, tmp_path)


def test_the_advice_on_a_shuffled_stream_names_stoker_options(tmp_path):
    with pytest.warns(UserWarning, match="shuffle buffer") as caught:
        trainer_run(Case("hugging face", settings={"max_steps": 1}), tmp_path, None)
    (advice,) = [str(each.message) for each in caught if "shuffle buffer" in str(each.message)]
    assert "stoker_options" in advice


def test_ignore_data_skip_resumes_exactly_unless_the_data_is_other(tmp_path):
    settings = {"ignore_data_skip": True, "num_train_epochs": 2}
    check_resumes(trainer_run, Case(size=6, settings=settings), tmp_path)
    other = trainer_run(Case(size=8, settings=settings), tmp_path, tmp_path / "unbroken" / "checkpoint-1")
    assert sorted(other.indices[:8]) == list(range(8))


def test_a_stream_with_another_number_of_workers_is_refused(tmp_path):
    trainer_run(Case("stream", settings={"max_steps": 2}), tmp_path, None)
    with pytest.raises(stoker.StateMismatch, match="num_workers"):
        trainer_run(Case("stream", workers=1, settings={"max_steps": 2}), tmp_path, tmp_path / "checkpoint-1")


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="before Trainer"):
        type("Wrong", (Trainer, StokerTrainerMixin), {})


@pytest.mark.parametrize("name", ["persistent_workers", "sede"])
def test_an_option_that_is_not_stokers_is_named(tmp_path, name):
    with pytest.raises(ValueError, match=f"cannot hold {name}.*TrainingArguments"):
        StokerTrainer(Net(), arguments(tmp_path), stoker_options={name: 1})
