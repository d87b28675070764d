"""`num_workers="auto"` and `prefetch_next_epoch` under each framework, on one rank."""

import pickle
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
from accelerate_runs import accelerate_loop
from framework_data import (
    BATCH,
    Case,
    Forwarding,
    Logged,
    Run,
    Samples,
    check_resumes,
    early_work,
    seed_everything,
)
from lightning.pytorch.callbacks import LambdaCallback
from lightning_runs import EPOCHS, Marking, Module, SaveEverywhere, fabric_loop, fit, make_trainer
from transformers_runs import trainer_run

import stoker
from stoker.loader.options import AutoWorkers
from support.matrix import sampled

pytestmark = pytest.mark.foreign_resources

FRAMEWORKS = {
    "lightning": fit,
    "fabric": fabric_loop,
    "accelerate": accelerate_loop,
    "transformers": trainer_run,
}
EARLY = {"prefetch_next_epoch": True}
CASES = {
    "auto": Case(randomness="global", workers="auto", size=4),
    "early": Case(workers=1, size=4, options=EARLY),
    "both": Case(randomness="global", workers="auto", size=4, options=EARLY),
    "generator": Case(randomness="generator", workers="auto", size=4, options=EARLY),
}
VALIDATIONS = {
    "after a sanity check": {},
    "built late": {"num_sanity_val_steps": 0, "check_val_every_n_epoch": 2},
    "reloaded": {"reload_dataloaders_every_n_epochs": 1},
    "reloaded at times": {"reload_dataloaders_every_n_epochs": 2, "num_sanity_val_steps": 0},
}


@dataclass(frozen=True)
class LoggedCase(Case):
    log: Path | None = None

    def dataset(self, **stream_options):
        return Logged(self.size, self.log)


@pytest.fixture
def verdicts():
    with early_work() as found:
        yield found


@sampled(framework=list(FRAMEWORKS), case=list(CASES))
def test_resumes_from_every_checkpoint(tmp_path, framework, case):
    check_resumes(FRAMEWORKS[framework], CASES[case], tmp_path, stride=1)


@sampled(framework=["accelerate", "transformers"])
def test_a_drawn_seed_resumes_with_a_data_seed(tmp_path, framework):
    case = replace(CASES["both"], settings={"data_seed": 3})
    check_resumes(FRAMEWORKS[framework], case, tmp_path)


@sampled(validation=list(VALIDATIONS), case=["auto", "both"])
def test_lightning_resumes_loaders_that_its_hooks_make(tmp_path, validation, case):
    """Each draws its seed from the generator that dropout draws from."""
    validated = []

    def train(case, folder, checkpoint):
        class Data(lightning.LightningDataModule):
            def train_dataloader(self):
                return case.loader()

            def val_dataloader(self):
                return replace(case, options={**case.options, "shuffle": False}).loader()

        seed_everything(100 if checkpoint else 0)
        saver, module = SaveEverywhere(folder, 0 if checkpoint else 2, inside_steps=True), Module()
        forget = LambdaCallback(
            on_sanity_check_end=lambda *_: module.validated.clear()
        )  # a resume repeats it
        make_trainer(saver, forget, **VALIDATIONS[validation]).fit(module, Data(), ckpt_path=checkpoint)
        validated.append(module.validated)
        return Run(module.net, saver.saved)

    check_resumes(train, replace(CASES[case], size=2), tmp_path, stride=1)
    assert all(each == validated[0][len(validated[0]) - len(each) :] for each in validated)


@sampled(framework=list(FRAMEWORKS), workers=[1, "auto"])
def test_early_work_is_kept_and_changes_nothing(tmp_path, verdicts, framework, workers):
    case = LoggedCase(workers=workers, size=6, options=EARLY, log=tmp_path / "loads")
    early = FRAMEWORKS[framework](case, tmp_path / "early", None)
    assert verdicts == [True] * (EPOCHS - 1)
    loads = case.dataset().loads()
    assert loads.pop(EPOCHS, 0) <= case.size and loads == dict.fromkeys(range(EPOCHS), case.size)
    assert early.net.seen == FRAMEWORKS[framework](Case(size=6), tmp_path / "plain", None).net.seen


@sampled(framework=["lightning", "fabric", "accelerate"])
def test_early_work_adds_no_call_of_set_epoch(tmp_path, verdicts, framework):
    def calls(**options):
        found = []

        class Noting(stoker.DistributedSampler):
            def set_epoch(self, epoch):
                found.append(epoch)
                super().set_epoch(epoch)

        options |= {"shuffle": None, "sampler": Noting(range(4))}
        FRAMEWORKS[framework](Case(workers=1, size=4, options=options), tmp_path, None)
        return found

    assert calls(**EARLY) == calls(persistent_workers=True)
    assert verdicts == [True] * (EPOCHS - 1)


@sampled(sampler=[None, stoker.DistributedSampler, torch.utils.data.DistributedSampler])
def test_lightning_keeps_a_validation_loaders_early_work(verdicts, sampler):
    def validated(**options):
        seed_everything(0)
        data, module = Samples(6), Module()
        loader = stoker.DataLoader(data, BATCH, sampler=sampler and sampler(data, 1, 0), seed=0, **options)
        make_trainer(num_sanity_val_steps=0).fit(module, Case(size=2).loader(), loader)
        return module.validated

    assert validated(num_workers=1, **EARLY) == validated()
    assert verdicts == [True] * (EPOCHS - 1)


@sampled(kind=[stoker.DataLoader, Forwarding], in_hook=[False, True], case=["both", "generator"])
def test_lightning_rebuilds_the_loader_with_its_seed_and_does_not_warn(kind, in_hook, case):
    class Data(lightning.LightningDataModule):
        loader = None if in_hook else CASES[case].loader(kind)

        def predict_dataloader(self):
            self.loader = self.loader or CASES[case].loader(kind)
            return self.loader

    trainer, data = make_trainer(), Data()
    with warnings.catch_warnings(), mock.patch("os.sched_getaffinity", lambda _: range(8), create=True):
        warnings.filterwarnings("error", ".*does not have many workers")
        batches = trainer.predict(Marking(), data)
    rebuilt = trainer.predict_dataloaders
    assert rebuilt is not data.loader and type(rebuilt.num_workers) is AutoWorkers
    assert rebuilt.prefetch_next_epoch and rebuilt.persistent_workers
    with data.loader as own:
        assert [each["x"].tolist() for each in batches] == [each["x"].tolist() for each in own]


def test_a_pickled_loader_is_still_auto_and_adopts_a_saved_seed():
    """As under ddp_spawn."""
    saved, copied = CASES["both"].loader(), pickle.loads(pickle.dumps(CASES["both"].loader()))
    copied.load_state_dict(saved.state_dict())
    assert type(copied.num_workers) is AutoWorkers and copied.seed == saved.seed
