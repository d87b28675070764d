"""A `stoker.Stream` under each framework, on one rank. `stream_runs.scenarios` has those on two."""

import warnings
from itertools import islice

import lightning
import pytest
import stream_runs
from accelerate_runs import make_accelerator
from framework_data import check_resumes, mark, no_stoker_warnings
from lightning_runs import Module, fit, make_fabric, make_trainer
from stream_runs import (
    LIMIT,
    NUM_SAMPLES,
    TRAINS,
    StreamCase,
    case_for,
    check_training,
    language_trainer,
    make_stream,
    without_framework,
)
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, TrainerCallback
from transformers_runs import StockTrainer, trainer_run

import stoker
from stoker.integrations.accelerate import prepare

KINDS = ("finite", "endless", "epochs")


def indices_of(batches):
    return [index for indices, _ in batches for index in indices]


@pytest.mark.parametrize("data", KINDS)
@pytest.mark.parametrize("framework", TRAINS)
def test_a_stream_trains_and_resumes(framework, data, tmp_path):
    check_training(framework, case_for(framework, data, size=9), tmp_path, stride=3)


@pytest.mark.full
@pytest.mark.parametrize(("workers", "accumulation"), [(0, 1), (0, 2), (2, 1), ("auto", 2)])
@pytest.mark.parametrize("data", KINDS)
@pytest.mark.parametrize("framework", TRAINS)
def test_a_stream_resumes_from_everywhere(framework, data, workers, accumulation, tmp_path):
    case = case_for(framework, data, size=11, workers=workers, accumulation=accumulation)
    check_training(framework, case, tmp_path)


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.full)])
def test_lightning_resumes_an_endless_stream_around_validations(stride, tmp_path):
    settings = {"max_steps": 6, "val_check_interval": 2, "validation_workers": 0, "inside_steps": True}
    check_training("lightning", case_for("lightning", "endless", settings=settings), tmp_path, stride)


@pytest.mark.parametrize("stride", [4, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("data", KINDS)
def test_a_loader_that_lightning_reloads_goes_on_from_the_last(data, stride, tmp_path):
    case = case_for("lightning", data, size=7, settings={"reload_dataloaders_every_n_epochs": 1})

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return stoker.DataLoader(case.dataset(), 2, batch_transform=mark)

    run = check_resumes(lambda *args: fit(*args, Data), case, tmp_path, stride)
    assert len(run.net.seen) >= 3 * LIMIT
    assert run.net.seen == without_framework(case)[: len(run.net.seen)]


def test_a_reloaded_loader_of_other_data_starts_at_its_beginning():
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return StreamCase("endless", size=7 + self.trainer.current_epoch).loader()

    trainer = make_trainer(max_epochs=2, limit_train_batches=2, reload_dataloaders_every_n_epochs=1)
    trainer.fit(module := Module(), Data())
    assert module.net.seen[2:] == without_framework(StreamCase("endless", size=8))[:2]


@pytest.mark.parametrize("data", KINDS)
def test_lightning_may_set_the_epoch(data, tmp_path, monkeypatch):
    monkeypatch.setattr(Module, "sets_epoch", lambda *_: True)
    check_training("lightning", case_for("lightning", data, size=7), tmp_path, stride=4)


def test_what_lightning_has_read_ahead_goes_to_the_next_trainer():
    case, module = StreamCase("endless"), Module()
    loader = case.loader()
    for _ in range(2):
        make_trainer(max_steps=3).fit(module, loader)
    assert module.net.seen == without_framework(case)[:6]


def test_lightning_resumes_from_a_checkpoint_that_follows_fit(tmp_path):
    case, trainer = StreamCase("endless"), make_trainer(max_steps=3)
    trainer.fit(Module(), case.loader())
    trainer.save_checkpoint(tmp_path / "last")
    make_trainer(max_steps=6).fit(module := Module(), case.loader(), ckpt_path=tmp_path / "last")
    assert module.net.seen == without_framework(case)[3:6]


def test_what_lightning_has_read_ahead_goes_to_the_next_epoch():
    skipped = []

    class Leaving(Module):
        def on_train_batch_start(self, batch, batch_idx):
            skipped.append(batch["index"].tolist())
            return -1 if batch_idx == 2 else None

    make_trainer().fit(Leaving(), StreamCase("endless").loader())
    assert skipped == [indices for indices, _ in without_framework(StreamCase("endless"))[:9]]


@pytest.mark.parametrize("data", ["endless", "epochs"])
@pytest.mark.parametrize("framework", ["accelerate", "fabric"])
def test_a_loop_that_breaks_loses_and_repeats_nothing(framework, data):
    loader = StreamCase(data).loader()
    is_fabric = framework == "fabric"
    loader = make_fabric().setup_dataloaders(loader) if is_fabric else prepare(make_accelerator(), loader)
    seen = [index for _ in range(3) for batch in islice(loader, 2) for index in batch["index"].tolist()]
    assert seen == indices_of(without_framework(StreamCase(data))[:6])


def test_an_epoch_that_a_callback_of_transformers_ends_loses_nothing(tmp_path):
    class Ending(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = state.global_step % 2 == 0

    case = case_for("transformers", "endless", settings={"max_steps": 5})
    run = check_resumes(lambda *args: trainer_run(*args, callbacks=[Ending()]), case, tmp_path)
    assert run.net.seen == without_framework(case)[:5]


@pytest.mark.parametrize("framework", TRAINS)
def test_another_batch_size_finishes_the_epoch(framework, tmp_path):
    train = TRAINS[framework]
    whole = train(case_for(framework, "epochs", batch_size=4), tmp_path, None)
    checkpoint = next(path for path, batches in whole.checkpoints.items() if batches == 3)
    with no_stoker_warnings():
        rest = train(case_for(framework, "epochs", batch_size=1), tmp_path / "rest", checkpoint)
    assert rest.indices == whole.indices[12:] and len(whole.indices) == 3 * NUM_SAMPLES


def test_transformers_finishes_a_pass_with_less_accumulation(tmp_path):
    case = case_for("transformers", "finite", accumulation=3, settings={"max_steps": 3})
    trainer_run(case, tmp_path, None)
    case = case_for("transformers", "finite", settings={"max_steps": 6})
    assert trainer_run(case, tmp_path, tmp_path / "checkpoint-2").net.seen == without_framework(case)[6:10]


def test_transformers_goes_on_from_the_stock_trainer_only_in_the_same_order(tmp_path):
    case = case_for("transformers", "endless", settings={"max_steps": 4})
    whole, checkpoint = trainer_run(case, tmp_path, None, StockTrainer), tmp_path / "checkpoint-2"
    assert trainer_run(case, tmp_path, checkpoint).indices == whole.indices[4:]
    with pytest.raises(stoker.StateMismatch, match="cannot be made again"):
        trainer_run(
            case_for("transformers", "endless", workers=2, settings=case.settings), tmp_path, checkpoint
        )


@pytest.mark.parametrize(
    "check",
    [
        stream_runs.accelerate_gathers_each_sample_once,
        stream_runs.lightning_validates_each_sample_once,
        stream_runs.transformers_evaluates_each_sample_once,
        stream_runs.language_model_resumes,
    ],
)
def test_on_one_rank(check, tmp_path):
    check(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("workers", [2, "auto"])
def test_a_language_model_resumes_with_workers(workers, tmp_path):
    stream_runs.language_model_resumes(tmp_path, workers)


def test_the_default_collator_of_a_tokenizer_adds_no_mask_to_packed_rows(tmp_path):
    words = Tokenizer(models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")

    def first_batch(transform):
        stream = make_stream(transform=transform)
        trainer = language_trainer(tmp_path, train_dataset=stream, processing_class=tokenizer)
        return next(iter(trainer.get_train_dataloader()))

    assert set(first_batch(lambda row: row | {"unused": "text"})) == {"input_ids", "position_ids", "labels"}
    assert set(first_batch(lambda row: {"input_ids": row["input_ids"]})) == {"input_ids", "attention_mask"}


def test_an_endless_evaluation_is_refused(tmp_path):
    with pytest.raises(ValueError, match="give it num_samples"):
        language_trainer(tmp_path).evaluate(make_stream("endless"))


def test_a_data_seed_that_the_stream_does_not_have_is_pointed_out(tmp_path):
    def open_loader(seed):
        trainer = language_trainer(tmp_path, {"data_seed": 3}, train_dataset=make_stream(seed=seed))
        trainer.get_train_dataloader()

    with pytest.warns(UserWarning, match="Pass seed=3 to the Stream"):
        open_loader(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "data_seed")
        open_loader(3)
