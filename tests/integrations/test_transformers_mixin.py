"""What `StokerTrainerMixin` does besides the plain resume."""

from functools import partial

import datasets
import pytest
import torch
from framework_data import Case, Net, Samples, check_options_are_kept, check_resumes, have_equal_weights, mark
from transformers import Trainer, TrainerCallback
from transformers_runs import StokerTrainer, arguments, trainer_run

import stoker
from stoker.integrations.accelerate import prepare
from stoker.integrations.transformers import StokerTrainerMixin
from support.matrix import sampled

pytestmark = pytest.mark.foreign_resources


class Marks:
    """Takes batches from any loader."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(model, mark(inputs), *args, **kwargs)


class StockTrainer(Marks, Trainer):
    pass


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


def test_a_loader_that_is_not_stokers_is_reported(tmp_path):
    class Mine(Marks, StokerTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(Samples(2))

    with pytest.warns(UserWarning, match="Return stoker.integrations.accelerate.prepare"):
        trainer_run(Case(settings={"save_strategy": "no"}), tmp_path, None, Mine)


def test_a_stock_trainers_checkpoint_loads_with_a_warning(tmp_path):
    case = Case(size=6, settings={"num_train_epochs": 1})
    trainer_run(case, tmp_path, None, StockTrainer)
    with pytest.warns(UserWarning, match="position was not restored"):
        assert len(trainer_run(case, tmp_path, tmp_path / "checkpoint-1").net.seen) >= 2


def test_the_advice_on_a_shuffled_stream_names_stoker_options(tmp_path):
    with pytest.warns(UserWarning, match="shuffle buffer") as caught:
        trainer_run(Case("hugging face", settings={"max_steps": 1}), tmp_path, None)
    (advice,) = [str(each.message) for each in caught if "shuffle buffer" in str(each.message)]
    assert "stoker_options" in advice


def test_ignore_data_skip_is_reported(tmp_path):
    case = Case(size=4, settings={"ignore_data_skip": True})
    trainer_run(case, tmp_path, None)
    with pytest.warns(UserWarning, match="not exact: ignore_data_skip"):
        trainer_run(case, tmp_path, tmp_path / "checkpoint-1")


def test_a_stream_with_another_number_of_workers_is_refused(tmp_path):
    trainer_run(Case("stream", settings={"max_steps": 2}), tmp_path, None)
    with pytest.raises(stoker.StateMismatch, match="num_workers"):
        trainer_run(Case("stream", workers=1, settings={"max_steps": 2}), tmp_path, tmp_path / "checkpoint-1")


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="before Trainer"):
        type("Wrong", (Trainer, StokerTrainerMixin), {})


@pytest.mark.parametrize("name", ["num_workers", "sede"])
def test_an_option_that_is_not_stokers_is_named(tmp_path, name):
    with pytest.raises(ValueError, match=f"cannot hold {name}.*TrainingArguments"):
        StokerTrainer(Net(), arguments(tmp_path), stoker_options={name: 1})
