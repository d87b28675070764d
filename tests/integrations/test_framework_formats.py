"""The keys that the integrations add to a checkpoint are a stored format."""

import json
from pathlib import Path

import pytest
import torch
from accelerate_runs import accelerate_loop
from framework_data import Case, no_stoker_warnings
from lightning_runs import fabric_loop, fit
from transformers_runs import trainer_run

pytestmark = pytest.mark.foreign_resources


def first_checkpoint(train, folder):
    return next(iter(train(Case(size=4), folder, None).checkpoints))


def test_lightning(tmp_path):
    assert set(torch.load(first_checkpoint(fit, tmp_path))["stoker"]) == {
        *("loaders", "moment", "is_over", "generators", "generators_ahead"),
        *("reload_epoch", "has_validation_workers", "problems"),
        *("redone", "buffers", "ended", "other_states", "validation", "validation_reload_epoch"),
        *("gradients", "metrics", "owes_plateau_step"),
    }


def test_fabric(tmp_path):
    assert set(torch.load(first_checkpoint(fabric_loop, tmp_path))["loader"]["fabric"]) == {
        "epoch",
        "generators",
    }


def test_accelerate(tmp_path):
    state = torch.load(first_checkpoint(accelerate_loop, tmp_path) / "stoker_loader0_rank0.bin")
    expected = {"epoch": 0, "sampler_seeds": [], "steps": 1, "is_at_end": False, "generators": None}
    assert state["accelerate"] == {**expected, "ignores_data_seed": False}
    assert (state["is_accumulating"], state["step"], state["world"]) == (False, 1, 1)


def test_transformers(tmp_path):
    state = torch.load(first_checkpoint(trainer_run, tmp_path) / "stoker_loader0_rank0.bin")
    assert state["transformers"] == {
        "epoch": 0,
        "steps": 1,
        "is_over": False,
        "epoch_has_ended": False,
        "samples_a_step": 2,
        "updates_an_epoch": 2,
        "extra_steps": 0,
        "evaluations": [],
    }


STORED = Path(__file__).with_name("stored")  # written by 0.1.0, with the batches that followed each


@pytest.mark.parametrize(
    ("name", "train", "case"),
    [
        ("lightning.ckpt", fit, Case("stream", "global", size=6)),
        ("lightning-without-callback.ckpt", fit, Case(size=6)),
        ("fabric.ckpt", fabric_loop, Case(size=6)),
        ("accelerate", accelerate_loop, Case(size=6)),
        ("transformers", trainer_run, Case(size=6, settings={"data_seed": 1})),
    ],
)
def test_a_released_checkpoint_goes_on_with_the_same_batches(tmp_path, name, train, case):
    with no_stoker_warnings():
        seen = train(case, tmp_path, STORED / name).net.seen
    assert [values for _, values in seen] == json.loads((STORED / "batches.json").read_text())[name]
