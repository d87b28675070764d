"""The keys that the integrations add to a checkpoint are a stored format."""

import pytest
import torch
from accelerate_runs import accelerate_loop
from framework_data import Case
from lightning_runs import fabric_loop, fit
from transformers_runs import trainer_run

pytestmark = pytest.mark.foreign_resources


def first_checkpoint(train, folder):
    return next(iter(train(Case(size=4), folder, None).checkpoints))


def test_lightning(tmp_path):
    assert set(torch.load(first_checkpoint(fit, tmp_path))["stoker"]) == {
        *("loaders", "moment", "is_over", "generators", "generators_ahead"),
        *("reload_epoch", "has_validation_workers", "problems"),
    }


def test_fabric(tmp_path):
    assert set(torch.load(first_checkpoint(fabric_loop, tmp_path))["loader"]["fabric"]) == {
        "epoch",
        "generators",
    }


def test_accelerate(tmp_path):
    state = torch.load(first_checkpoint(accelerate_loop, tmp_path) / "stoker_loader0_rank0.bin")
    expected = {"epoch": 0, "sampler_seeds": [], "steps": 1, "is_at_end": False, "generators": None}
    assert (state["accelerate"], state["is_accumulating"]) == (expected, False)


def test_transformers(tmp_path):
    state = torch.load(first_checkpoint(trainer_run, tmp_path) / "stoker_loader0_rank0.bin")
    assert state["transformers"] == {
        "epoch": 0,
        "steps": 1,
        "is_over": False,
        "epoch_has_ended": False,
        "samples_a_step": 2,
        "evaluations": [],
    }
