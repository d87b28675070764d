"""A `BucketSampler` and a `MixtureSampler` under each framework. `bucket_runs.scenarios` has two ranks."""

from dataclasses import replace
from itertools import islice

import bucket_runs
import pytest
from accelerate_runs import make_accelerator
from bucket_runs import (
    BUDGET,
    LARGER,
    LENGTHS,
    ONE_STEP,
    SMALLER,
    BucketCase,
    batches_of,
    check_other_budgets,
    check_other_weights,
    check_training,
    evaluation_loader,
    indices_of,
    joined,
    plain_epochs,
)
from framework_data import Case, Net, Stream, have_equal_weights, no_stoker_warnings
from lightning_runs import Module, SaveEverywhere, fit, make_fabric, make_trainer
from stream_runs import TRAINS
from transformers_runs import StockTrainer, StokerTrainer, arguments, trainer_run

import stoker
from stoker.integrations.accelerate import prepare

full = pytest.mark.full


@pytest.mark.parametrize("framework", TRAINS)
def test_buckets_train_and_resume(framework, tmp_path):
    check_training(framework, BucketCase(randomness="seed", accumulation=2), tmp_path, stride=6)


@full
@pytest.mark.parametrize(("workers", "stride"), [(0, 1), ("auto", 8)])
@pytest.mark.parametrize("framework", TRAINS)
def test_buckets_without_a_seed_resume_from_everywhere(framework, workers, stride, tmp_path):
    check_training(framework, BucketCase(workers=workers), tmp_path, stride)


@pytest.mark.parametrize(
    ("accumulation", "steps"),
    [(1, [1]), pytest.param(1, range(2, 8), marks=full), pytest.param(2, range(1, 8), marks=full)],
)
@pytest.mark.parametrize("framework", TRAINS)
def test_another_budget_finishes_the_epoch(framework, accumulation, steps, tmp_path):
    check_other_budgets(framework, BucketCase(accumulation=accumulation), tmp_path, steps)


@pytest.mark.parametrize("budget", [SMALLER, LARGER, ONE_STEP])
def test_lightning_validates_at_the_end_of_an_epoch_with_another_budget(budget, tmp_path):
    class Noting(Module):
        def on_validation_end(self):
            self.validated.append(len(self.net.seen))

        def validation_step(self, batch, batch_idx):
            pass

    fit(BucketCase(), tmp_path, None)
    trainer, loader = make_trainer(max_epochs=2), BucketCase(budget=budget).loader()
    trainer.fit(module := Noting(), loader, evaluation_loader(), ckpt_path=tmp_path / "1-batch.ckpt")
    assert module.validated == [len(module.net.seen) - len(loader), len(module.net.seen)]


@pytest.mark.parametrize("budget", [SMALLER, pytest.param(LARGER, marks=full)])
def test_lightning_resumes_again_in_an_epoch_with_another_budget(budget, tmp_path):
    fit(BucketCase(), tmp_path, None)
    case, saver = BucketCase(budget=budget), SaveEverywhere(tmp_path / "second", 1)
    make_trainer(saver).fit(second := Module(), case.loader(), ckpt_path=tmp_path / "1-batch.ckpt")
    with no_stoker_warnings():
        third = fit(case, tmp_path, tmp_path / "second" / "1-batch.ckpt")
    assert third.net.seen == second.net.seen[1:] and have_equal_weights(third.net, second.net)


@pytest.mark.parametrize("budget", [SMALLER, pytest.param(LARGER, marks=full)])
def test_transformers_resumes_again_in_an_epoch_with_another_budget(budget, tmp_path):
    case = BucketCase(accumulation=2, settings={"num_train_epochs": 2})
    trainer_run(case, tmp_path, None)
    case = replace(case, budget=budget)
    second = trainer_run(case, tmp_path / "second", tmp_path / "checkpoint-1", saves=True)
    path, done = next(iter(second.checkpoints.items()))
    with no_stoker_warnings():
        third = trainer_run(case, tmp_path, path)
    assert third.net.seen == second.net.seen[done:] and have_equal_weights(third.net, second.net)


@pytest.mark.parametrize("budget", [SMALLER, LARGER])
def test_transformers_reaches_max_steps_with_another_budget(budget, tmp_path):
    trainer_run(BucketCase(settings={"max_steps": 2}), tmp_path, None)
    case = BucketCase(budget=budget, settings={"max_steps": 9})
    assert len(trainer_run(case, tmp_path, tmp_path / "checkpoint-2").net.seen) == 7


@pytest.mark.parametrize(
    "check",
    [
        *bucket_runs.ON_ANY_RANKS,
        bucket_runs.lightning_reloads,
        bucket_runs.transformers_takes_a_prepared_loader,
        bucket_runs.lightning_reloads_a_mixture,
    ],
)
def test_on_one_rank(check, tmp_path):
    check(tmp_path)


@full
@pytest.mark.parametrize("keeps_sampler", [True, False])
def test_a_loader_that_lightning_reloads_resumes_from_everywhere(keeps_sampler, tmp_path):
    bucket_runs.lightning_reloads(tmp_path, keeps_sampler=keeps_sampler, stride=1)


@full
def test_lightning_predicts_with_workers(tmp_path):
    bucket_runs.lightning_predicts_each_sample_once(tmp_path, num_workers="auto")


@pytest.mark.parametrize("framework", ["accelerate", "fabric"])
def test_a_loop_that_breaks_goes_on_with_the_next_epoch(framework):
    loader, is_fabric = BucketCase().loader(), framework == "fabric"
    loader = make_fabric().setup_dataloaders(loader) if is_fabric else prepare(make_accelerator(), loader)
    assert [indices_of(islice(loader, 2)) for _ in range(3)] == [epoch[:2] for epoch in plain_epochs()]


def test_transformers_takes_up_buckets_only_between_the_stock_trainers_epochs(tmp_path):
    size = 2 * len(plain_epochs()[0])  # as many batches, so that only the sampler tells the runs apart
    trainer_run(Case(size=size, settings={"num_train_epochs": 1}), tmp_path, None, StockTrainer)
    with pytest.raises(stoker.StateMismatch, match="Finish that epoch"):
        trainer_run(BucketCase(), tmp_path, tmp_path / "checkpoint-2")
    run = trainer_run(BucketCase(), tmp_path, tmp_path / f"checkpoint-{size // 2}")
    assert batches_of(run) == joined(plain_epochs()[1:])


def test_transformers_refuses_what_does_not_go_with_buckets(tmp_path):
    sampler = stoker.BucketSampler(LENGTHS, BUDGET)

    class Sampling(StokerTrainer):
        def _get_train_sampler(self, *_):
            return sampler

    with pytest.raises(ValueError, match="Pass it as stoker_options"):
        trainer_run(Case(size=len(LENGTHS)), tmp_path, None, Sampling)
    with pytest.raises(TypeError, match=r"must be a stoker\.BucketSampler"):
        trainer_run(BucketCase(options={"batch_sampler": [[0]]}), tmp_path, None)
    for dataset, settings, advice in [
        (Stream(4), {"max_steps": 1}, "needs a map-style dataset"),
        (LENGTHS, {"auto_find_batch_size": True}, "a smaller budget"),
        (LENGTHS, {"train_sampling_strategy": "batch_rebalance"}, "makes the batches itself"),
    ]:
        options = {"train_dataset": dataset, "stoker_options": {"batch_sampler": sampler}}
        with pytest.raises(ValueError, match=advice):
            StokerTrainer(Net(), arguments(tmp_path, **settings), **options).get_train_dataloader()


@pytest.mark.parametrize("steps", [[2], pytest.param(None, marks=full)])
@pytest.mark.parametrize("framework", TRAINS)
def test_a_mixture_goes_on_with_other_weights(framework, steps, tmp_path):
    check_other_weights(framework, tmp_path, steps)


@full
@pytest.mark.parametrize(
    ("weights", "every"), [([(3, 1)] * 3, 1), ([(3, 1), (1, 3), (1, 1)], 1), ([(3, 1), (1, 3), (1, 1)], 2)]
)
def test_a_mixture_that_lightning_reloads_resumes_from_everywhere(weights, every, tmp_path):
    bucket_runs.lightning_reloads_a_mixture(tmp_path, weights, every, stride=1)
