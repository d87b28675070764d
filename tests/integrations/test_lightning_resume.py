import pytest
from framework_data import Case, check_resumes
from lightning_runs import fit

from support.matrix import sampled

pytestmark = pytest.mark.foreign_resources

DATA = ["sized", "stream", "stateful"]
RANDOMNESS = ["seed", "generator", "global"]
LOOPS = {
    "plain": {},
    "limited": {"limit_train_batches": 2},
    "max_steps": {"max_steps": 8, "max_epochs": -1},
    "counted steps": {"counts_steps": True},
    "validation": {"validation_workers": 0},
    "early validation": {"validation_workers": 0, "val_check_interval": 2},
}


@sampled(data=DATA, randomness=RANDOMNESS, loop=list(LOOPS))
def test_trainer_resumes_from_every_checkpoint(tmp_path, data, randomness, loop):
    check_resumes(fit, Case(data, randomness, size=6, settings=LOOPS[loop]), tmp_path)


@sampled(data=DATA, randomness=RANDOMNESS, accumulation=[1, 2], loop=["plain", "limited", "early validation"])
def test_trainer_resumes_from_inside_steps_and_validations(tmp_path, data, randomness, accumulation, loop):
    settings = {**LOOPS[loop], "inside_steps": True}
    if "val_check_interval" in settings:
        settings["val_check_interval"] = 1  # also between two optimizer steps
    check_resumes(fit, Case(data, randomness, 0, accumulation, size=6, settings=settings), tmp_path)


def test_trainer_resumes_a_stream_that_ends_before_the_limit(tmp_path):
    check_resumes(fit, Case("stream", size=4, settings={"limit_train_batches": 5}), tmp_path)


@sampled(data=DATA, randomness=RANDOMNESS, persistent=[False, True])
def test_trainer_resumes_with_workers_and_accumulation(tmp_path, data, randomness, persistent):
    case = Case(data, randomness, 2, 2, 10, {"persistent_workers": persistent}, {"inside_steps": True})
    check_resumes(fit, case, tmp_path)


@sampled(data=DATA, randomness=RANDOMNESS)
def test_trainer_resumes_persistent_workers_that_never_finish_an_epoch(tmp_path, data, randomness):
    case = Case(data, randomness, workers=1, options={"persistent_workers": True}, settings=LOOPS["limited"])
    check_resumes(fit, case, tmp_path)


def test_trainer_resumes_beside_persistent_validation_workers(tmp_path):
    check_resumes(fit, Case(size=4, settings={"validation_workers": 1}), tmp_path)


def test_trainer_resumes_behind_a_device(tmp_path):
    check_resumes(fit, Case("stream", workers=1, size=6, options={"device": "cpu"}), tmp_path)
