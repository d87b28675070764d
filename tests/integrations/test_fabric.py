import pickle

import lightning
import lightning_fabric
import pytest
import torch
from framework_data import Case, Net, Samples, check_options_are_kept, check_resumes
from lightning_runs import fabric_loop, make_fabric

import stoker
from stoker.integrations.fabric import prepare
from support.matrix import sampled

pytestmark = pytest.mark.foreign_resources


def indices(loader):
    return [index for batch in loader for index in batch["index"].tolist()]


@sampled(
    data=["sized", "stream", "stateful"],
    randomness=["seed", "generator", "global"],
    workers=[0, 2],
    accumulation=[1, 3],
)
def test_resumes_from_every_checkpoint(tmp_path, data, randomness, workers, accumulation):
    check_resumes(fabric_loop, Case(data, randomness, workers, accumulation, size=6), tmp_path)


def test_every_option_is_kept(tmp_path):
    check_options_are_kept(fabric_loop, tmp_path)


def test_a_pass_that_was_left_early_is_not_repeated():
    loader, plain = prepare(make_fabric(), Case().loader()), Case().loader()
    next(iter(loader))
    plain.set_epoch(1)
    assert indices(loader) == indices(plain)


@pytest.mark.parametrize("package", [lightning, lightning_fabric])
def test_setup_dataloaders_resumes_a_later_epoch_from_the_users_own_loader(tmp_path, package):
    fabric, (old, new) = package.Fabric(accelerator="cpu", devices=1), (Case().loader(), Case().loader())
    first, other, second = fabric.setup_dataloaders(old, torch.utils.data.DataLoader(Samples(2)), new)
    indices(first), next(batches := iter(first))
    fabric.save(tmp_path / "saved", {"loader": old})
    fabric.load(tmp_path / "saved", {"loader": new})
    assert [indices(second), indices(second)] == [indices(batches), indices(first)]
    assert type(other).__name__ == "_FabricDataLoader"


def test_gradients_are_not_dropped_by_loading_the_loader_alone(tmp_path):
    checkpoint = next(iter(fabric_loop(Case(accumulation=2, size=4), tmp_path, None).checkpoints))
    with pytest.raises(stoker.StateMismatch, match="accumulated gradients"):
        prepare(make_fabric(), Case(size=4).loader()).load_state_dict(torch.load(checkpoint)["loader"])


def test_it_can_be_pickled():
    loader = prepare(make_fabric(), Case().loader())
    assert indices(pickle.loads(pickle.dumps(loader))) == indices(loader)


def test_a_loaders_own_state_loads(tmp_path):
    next(batches := iter(plain := Case().loader()))
    (loader := prepare(make_fabric(), Case().loader())).load_state_dict(plain.state_dict())
    assert indices(loader) == indices(batches)


def test_a_checkpoint_without_the_loader_loads_only_if_it_is_not_strict(tmp_path):
    fabric, saved = make_fabric(), Net()
    fabric.save(tmp_path / "saved", {"model": saved, "step": 4, "extra": 1})
    state = {"model": Net(), "step": 0, "loader": prepare(fabric, Case().loader())}
    with pytest.raises(stoker.StateMismatch, match="how far this loader had come.*strict=False"):
        fabric.load(tmp_path / "saved", state)
    with pytest.warns(UserWarning, match="not exact"):
        assert fabric.load(tmp_path / "saved", state, strict=False) == {"extra": 1}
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
