"""What `prepare` does besides the plain resume."""

import pickle

import accelerate
import pytest
import torch
from accelerate_runs import accelerate_loop, make_accelerator
from framework_data import Case, Net, Samples, Stream, check_options_are_kept, check_resumes, seed_everything

import stoker
from stoker.integrations.accelerate import prepare
from support.matrix import sampled

pytestmark = pytest.mark.foreign_resources


def indices(loader):
    return [index for batch in loader for index in batch["index"].tolist()]


def test_every_option_is_kept(tmp_path):
    check_options_are_kept(accelerate_loop, tmp_path)


@sampled(data=[Samples, Stream], workers=[0, 2], seedable=[False, True])
def test_without_seed_the_batches_and_the_last_one_are_torchs(data, workers, seedable):
    accelerator = make_accelerator(use_seedable_sampler=seedable)

    def two_epochs(kind, set_up):
        seed_everything(0)
        loader = set_up(kind(data(7), 2, shuffle=data is Samples, num_workers=workers))
        is_last = accelerator.gradient_state
        return [(batch["x"].tolist(), is_last.end_of_dataloader) for _ in range(2) for batch in loader]

    ours = two_epochs(stoker.DataLoader, lambda loader: prepare(accelerator, loader))
    assert ours == two_epochs(torch.utils.data.DataLoader, accelerator.prepare)


@sampled(data=["sized", "stateful"])
def test_resumes_where_accelerate_is_set_to_use_torchdata(tmp_path, data):
    check_resumes(accelerate_loop, Case(data, size=4, settings={"use_stateful_dataloader": True}), tmp_path)


def test_accelerate_may_not_swap_the_loader_for_torchs():
    accelerator = make_accelerator()
    prepared = prepare(accelerator, Case().loader())
    for swap in (
        lambda: accelerator.prepare(Case().loader()),
        lambda: accelerate.data_loader.prepare_data_loader(Case().loader()),
        lambda: accelerate.skip_first_batches(Case().loader(), 1),
        lambda: accelerate.skip_first_batches(prepared, 1),
    ):
        with pytest.raises(stoker.StokerError, match="Use stoker.integrations.accelerate.prepare"):
            swap()
    assert prepared.multiprocessing_context is None


def test_data_seed_decides_the_order_too():
    orders = [indices(prepare(make_accelerator(data_seed=seed), Case().loader())) for seed in (1, 1, 2, None)]
    assert orders[0] == orders[1] != orders[2] != orders[3] == indices(Case().loader())


@pytest.mark.filterwarnings("error")
def test_preparing_it_again_changes_nothing():
    accelerator = make_accelerator()
    loader = prepare(accelerator, Case().loader())
    assert accelerator.prepare(Net(), loader)[1] is loader
    assert len(accelerator._dataloaders) == 1


def test_each_of_several_loaders_gets_its_own_state(tmp_path):
    def build():
        accelerator = make_accelerator()
        return accelerator, [prepare(accelerator, Case(data).loader()) for data in ("sized", "stream")]

    accelerator, loaders = build()
    first, second = map(iter, loaders)
    next(first), next(second), next(second)
    accelerator.save_state(tmp_path)
    owed = [indices(second), indices(first)]
    accelerator, loaders = build()
    accelerator.load_state(tmp_path)
    assert [indices(loader) for loader in reversed(loaders)] == owed


@sampled(data=["sized", "stream"])
def test_the_state_is_a_snapshot_and_equals_what_was_just_loaded(data):
    accelerator = make_accelerator()
    first, second = (prepare(accelerator, Case(data).loader()) for _ in range(2))
    next(batches := iter(first))
    state = first.state_dict()
    owed = indices(batches)
    second.load_state_dict(state)
    assert second.state_dict() == state
    assert indices(second) == owed


def test_a_pass_that_was_left_early_is_not_repeated():
    loader, plain = prepare(make_accelerator(), Case().loader()), Case().loader()
    next(iter(loader))
    plain.set_epoch(1)
    assert indices(loader) == indices(plain)


def test_it_can_be_pickled():
    loader = prepare(make_accelerator(), Case().loader())
    assert indices(pickle.loads(pickle.dumps(loader))) == indices(loader)


def test_skip_first_batches_does_not_swap_the_loader_or_skip_twice(tmp_path):
    checkpoint = list(accelerate_loop(Case(), tmp_path, None).checkpoints)[1]
    accelerator = make_accelerator()
    loader = prepare(accelerator, Case().loader())
    with pytest.raises(stoker.StokerError, match="Leave the call out"):
        accelerator.skip_first_batches(loader, 2)
    accelerator.load_state(checkpoint)
    assert accelerator.skip_first_batches(loader, 2) is loader
    assert len(indices(loader)) == 8
    other = accelerator.prepare(torch.utils.data.DataLoader(Samples(3)))
    assert indices(accelerator.skip_first_batches(other, 2)) == [2]


@pytest.mark.parametrize("is_pending", [False, True])
def test_gradients_are_saved_unless_a_step_has_used_them(tmp_path, is_pending):
    def build():
        accelerator, net = make_accelerator(), Net()
        model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters()))
        return accelerator, model, optimizer, prepare(accelerator, Case().loader())

    accelerator, model, optimizer, loader = build()
    batches = iter(loader)
    accelerator.backward(model(**next(batches))["loss"])
    optimizer.step()
    if is_pending:  # accumulated by hand
        accelerator.backward(model(**next(batches))["loss"])
    accelerator.save_state(tmp_path)
    accelerator, resumed, _, _ = build()
    accelerator.load_state(tmp_path)
    pairs = zip(model.parameters(), resumed.parameters(), strict=True)
    assert all(torch.equal(old.grad, new.grad) if is_pending else new.grad is None for old, new in pairs)


def test_a_checkpoint_that_lacks_its_gradients_is_refused(tmp_path):
    case = Case(accumulation=2, size=4)
    checkpoint = next(iter(accelerate_loop(case, tmp_path, None).checkpoints))
    (checkpoint / "stoker_gradients_rank0.bin").unlink()
    with pytest.raises(stoker.StateMismatch, match="between two optimizer steps.*strict=False"):
        accelerate_loop(case, tmp_path, checkpoint)


def test_a_checkpoint_from_before_stoker_is_refused_unless_the_loop_knows_the_position(tmp_path):
    accelerator = make_accelerator()
    accelerator.prepare(torch.utils.data.DataLoader(Samples(6)))
    accelerator.save_state(tmp_path)
    prepare(accelerator := make_accelerator(), stoker.DataLoader(Samples(6)))
    with pytest.raises(stoker.StateMismatch, match="how far this loader had come.*strict=False"):
        accelerator.load_state(tmp_path)
    loader = prepare(accelerator := make_accelerator(), stoker.DataLoader(Samples(6)), strict=False)
    with pytest.warns(UserWarning, match="not exact"):
        accelerator.load_state(tmp_path)
    loader.set_epoch(3)
    assert indices(accelerator.skip_first_batches(loader, 4)) == [4, 5]
    assert (loader.epoch, len(indices(loader))) == (4, 6)


def test_only_a_stoker_loader_that_is_not_prepared_yet_is_taken():
    accelerator = make_accelerator()
    for loader in (torch.utils.data.DataLoader(Samples(2)), prepare(accelerator, Case().loader()), None):
        with pytest.raises(TypeError, match="needs a stoker.DataLoader"):
            prepare(accelerator, loader)
