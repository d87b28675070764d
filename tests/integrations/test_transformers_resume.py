import pytest
from framework_data import Case, check_resumes
from transformers_runs import trainer_run

from support.matrix import sampled

pytestmark = pytest.mark.foreign_resources

DATA = ["sized", "stream", "stateful"]
RANDOMNESS = ["seed", "generator", "global"]
LOOPS = {
    "steps": {},
    "evaluation": {"eval_strategy": "epoch"},
    "epochs": {"save_strategy": "epoch", "eval_strategy": "epoch"},
}


@sampled(data=DATA, randomness=RANDOMNESS, loop=list(LOOPS))
def test_resumes_from_every_checkpoint(tmp_path, data, randomness, loop):
    settings = {"max_steps": 7, **LOOPS[loop]}
    check_resumes(trainer_run, Case(data, randomness, accumulation=2, size=6, settings=settings), tmp_path)


@sampled(data=DATA, randomness=RANDOMNESS, persistent=[False, True])
def test_resumes_with_workers(tmp_path, data, randomness, persistent):
    settings = {"max_steps": 6, "dataloader_persistent_workers": persistent}
    check_resumes(trainer_run, Case(data, randomness, workers=2, size=8, settings=settings), tmp_path)


def test_resumes_beside_persistent_evaluation_workers(tmp_path):
    settings = {"dataloader_persistent_workers": True, "eval_strategy": "epoch"}
    check_resumes(trainer_run, Case(workers=1, size=4, settings=settings), tmp_path)


@sampled(workers=[0, 2])
def test_resumes_a_shuffled_hugging_face_stream(tmp_path, workers):
    options, settings = {"snapshot_every_n_steps": None}, {"max_steps": 7}
    check_resumes(trainer_run, Case("hugging face", "global", workers, 2, 12, options, settings), tmp_path)


def test_resumes_behind_a_device(tmp_path):
    check_resumes(trainer_run, Case(workers=1, size=4, options={"device": "cpu"}), tmp_path)
