import pytest
from accelerate_runs import accelerate_loop
from framework_data import Case, check_resumes

from support.matrix import sampled

pytestmark = pytest.mark.foreign_resources

DATA = ["sized", "stream", "stateful"]
RANDOMNESS = ["seed", "generator", "global"]


@sampled(data=DATA, randomness=RANDOMNESS, accumulation=[1, 2])
def test_resumes_from_every_checkpoint(tmp_path, data, randomness, accumulation):
    check_resumes(accelerate_loop, Case(data, randomness, 0, accumulation, size=10), tmp_path)


@sampled(data=DATA, randomness=RANDOMNESS, persistent=[False, True])
def test_resumes_with_workers(tmp_path, data, randomness, persistent):
    case = Case(data, randomness, 2, size=8, options={"persistent_workers": persistent})
    check_resumes(accelerate_loop, case, tmp_path)


@sampled(workers=[0, 1], data_seed=[None, 3])
def test_resumes_with_the_seedable_sampler(tmp_path, workers, data_seed):
    settings = {"use_seedable_sampler": True, "data_seed": data_seed}
    check_resumes(accelerate_loop, Case("sized", "global", workers, size=6, settings=settings), tmp_path)


def test_resumes_behind_a_device(tmp_path):
    check_resumes(accelerate_loop, Case(workers=1, size=6, options={"device": "cpu"}), tmp_path)
