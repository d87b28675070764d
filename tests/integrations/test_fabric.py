import pytest
import torch
from framework_data import Case, Net, Samples, check_options_are_kept, check_resumes
from lightning_runs import fabric_loop, make_fabric

from stoker.integrations.fabric import prepare
from support.matrix import sampled

pytestmark = pytest.mark.foreign_resources


def indices(loader):
    return [index for batch in loader for index in batch["index"].tolist()]


@sampled(data=["sized", "stream", "stateful"], randomness=["seed", "generator", "global"], workers=[0, 2])
def test_resumes_from_every_checkpoint(tmp_path, data, randomness, workers):
    check_resumes(fabric_loop, Case(data, randomness, workers, size=6), tmp_path)


def test_every_option_is_kept(tmp_path):
    check_options_are_kept(fabric_loop, tmp_path)


def test_a_pass_that_was_left_early_is_not_repeated():
    loader, plain = prepare(make_fabric(), Case().loader()), Case().loader()
    next(iter(loader))
    plain.set_epoch(1)
    assert indices(loader) == indices(plain)


def test_fabrics_own_wrapper_runs_the_engine_and_resumes_the_first_epoch(tmp_path):
    fabric = make_fabric()
    first, second = (fabric.setup_dataloaders(Case().loader()) for _ in range(2))
    batches = iter(first)
    assert next(batches)["x"].min() >= 100
    fabric.save(tmp_path / "saved", {"loader": first})
    fabric.load(tmp_path / "saved", {"loader": second})
    assert indices(second) == indices(batches)


@pytest.mark.parametrize("strict", [True, False])
def test_a_checkpoint_without_the_loader_loads_with_a_warning(tmp_path, strict):
    fabric, saved = make_fabric(), Net()
    fabric.save(tmp_path / "saved", {"model": saved, "step": 4, "extra": 1})
    state = {"model": Net(), "step": 0, "loader": prepare(fabric, Case().loader())}
    with pytest.warns(UserWarning, match="position was not restored"):
        assert fabric.load(tmp_path / "saved", state, strict=strict) == {"extra": 1}
    assert state["step"] == 4
    assert all(map(torch.equal, state["model"].parameters(), saved.parameters()))
    assert len(indices(state["loader"])) == 12


def test_other_missing_keys_are_still_an_error(tmp_path):
    fabric = make_fabric()
    state = {"loader": prepare(fabric, Case().loader())}
    fabric.save(tmp_path / "saved", state)
    with pytest.raises(KeyError, match="step"):
        fabric.load(tmp_path / "saved", {**state, "step": 0})


def test_only_a_stoker_loader_is_taken():
    with pytest.raises(TypeError, match="needs a stoker.DataLoader.*torch.utils"):
        prepare(make_fabric(), torch.utils.data.DataLoader(Samples(2)))
