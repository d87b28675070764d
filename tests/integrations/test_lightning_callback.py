"""What `StokerCallback` does besides the plain resume."""

import pickle

import lightning
import pytest
import torch
from framework_data import (
    Case,
    Forwarding,
    Net,
    Run,
    Samples,
    check_options_are_kept,
    check_resumes,
    have_equal_weights,
    mark,
    no_stoker_warnings,
    seed_everything,
)
from lightning.pytorch.callbacks import BasePredictionWriter, LambdaCallback, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from lightning_runs import Module, SaveEverywhere, fit, make_trainer
from torchdata.stateful_dataloader import StatefulDataLoader

import stoker
from stoker.integrations.lightning import StokerCallback
from support.matrix import sampled

pytestmark = pytest.mark.foreign_resources


class Marking(Module):
    """Takes batches from any loader, or from several."""

    def training_step(self, batch, batch_idx):
        return sum(self.net(**mark(each))["loss"] for each in (batch if isinstance(batch, list) else [batch]))

    def predict_step(self, batch, batch_idx):
        return batch


def save_once(path, hook, batch):
    def save(trainer, *args):
        if trainer.fit_loop.epoch_loop.batch_progress.total.ready == batch and not path.exists():
            trainer.save_checkpoint(path)

    return LambdaCallback(**{hook: save})


def test_every_option_is_kept(tmp_path):
    check_options_are_kept(fit, tmp_path)


@pytest.mark.parametrize("workers", [0, 1])
def test_without_seed_the_run_is_the_one_that_torchs_loader_gives(workers):
    def train(kind, *callbacks):
        seed_everything(0)
        make_trainer(*callbacks, max_epochs=2).fit(
            module := Marking(), kind(Samples(6), 2, True, None, None, workers)
        )
        return module.net

    ours, theirs = train(stoker.DataLoader, StokerCallback()), train(torch.utils.data.DataLoader)
    assert ours.seen == theirs.seen and have_equal_weights(ours, theirs)


@pytest.mark.parametrize("in_hook", [False, True])
def test_predict_keeps_the_options_of_a_subclass_and_knows_the_indices(in_hook):
    def build():
        return Forwarding(Samples(5), batch_size=2, num_workers=1, batch_transform=mark)

    class Data(lightning.LightningDataModule):
        def predict_dataloader(self):
            return build()

    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            self.indices = batch_indices

    trainer = make_trainer(StokerCallback(), writer := Writer("epoch"))
    batches = trainer.predict(Marking(), Data() if in_hook else build())
    assert all(batch["x"].min() >= 100 for batch in batches)
    assert writer.indices == [[[0, 1], [2, 3], [4]]]


@sampled(data=["sized", "stream"], every=[0, 1, 2])
def test_resumes_a_data_module_that_is_reloaded(tmp_path, data, every):
    def train(case, folder, checkpoint):
        class Data(lightning.LightningDataModule):
            def train_dataloader(self):
                return case.loader()

        seed_everything(100 if checkpoint else 0)
        saver, module = SaveEverywhere(folder, 0 if checkpoint else 2), Module()
        trainer = make_trainer(StokerCallback(), saver, reload_dataloaders_every_n_epochs=every)
        trainer.fit(module, Data(), ckpt_path=checkpoint)
        return Run(module.net, saver.saved)

    check_resumes(train, Case(data, size=4), tmp_path)


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle"])
def test_resumes_several_loaders(tmp_path, mode):
    def train(case, folder, checkpoint):
        seed_everything(100 if checkpoint else 0)
        loaders = [stoker.DataLoader(Samples(size), 2, shuffle=size > 4, seed=size) for size in (4, 10)]
        saver, module = SaveEverywhere(folder, 0 if checkpoint else 2), Marking()
        make_trainer(StokerCallback(), saver).fit(module, CombinedLoader(loaders, mode), ckpt_path=checkpoint)
        return Run(module.net, saver.saved)

    check_resumes(train, Case(), tmp_path)


def test_another_stateful_loader_beside_stokers_is_restored(tmp_path):
    def train(*callbacks, **resume):
        loaders = [StatefulDataLoader(Samples(8), 2), Case(size=8).loader()]
        make_trainer(StokerCallback(), *callbacks, max_epochs=1).fit(module := Marking(), loaders, **resume)
        return Run(module.net, {}).indices

    unbroken = train(save_once(tmp_path / "saved", "on_train_batch_end", 1))
    assert train(ckpt_path=tmp_path / "saved") == unbroken[4:]


@sampled(data=["sized", "stream"], when=[{"every_n_train_steps": 2}, {"every_n_epochs": 1}])
def test_resumes_from_model_checkpoint(tmp_path, data, when):
    def train(case, folder, checkpoint):
        seed_everything(100 if checkpoint else 0)
        saver, module = ModelCheckpoint(folder, "{step}", save_top_k=-1, **when), Module()
        make_trainer(StokerCallback(), saver).fit(module, case.loader(), ckpt_path=checkpoint)
        saved = [] if checkpoint else folder.glob("*")
        return Run(module.net, {path: int(path.stem.removeprefix("step=")) for path in saved})

    check_resumes(train, Case(data, size=6), tmp_path)


@sampled(data=["sized", "stream"], steps=[2, 3])
def test_a_run_that_max_steps_stopped_goes_on(tmp_path, data, steps):
    def train(max_steps, **resume):
        seed_everything(0)
        trainer = make_trainer(StokerCallback(), max_steps=max_steps, max_epochs=-1)
        trainer.fit(module := Module(), Case(data, size=6).loader(), **resume)
        trainer.save_checkpoint(tmp_path / f"{max_steps}")
        return module.net

    with no_stoker_warnings():
        unbroken, _, resumed = train(8), train(steps), train(8, ckpt_path=tmp_path / f"{steps}")
    assert resumed.seen == unbroken.seen[steps:] and have_equal_weights(resumed, unbroken)


def test_a_finished_fit_goes_on_after_a_stream_that_ended_before_the_limit(tmp_path):
    def train(epochs, **resume):
        trainer = make_trainer(StokerCallback(), max_epochs=epochs, limit_train_batches=5)
        trainer.fit(module := Module(), Case("stream", size=4).loader(), **resume)
        trainer.save_checkpoint(tmp_path / f"{epochs}")
        return module.net.seen

    assert train(1) + train(2, ckpt_path=tmp_path / "1") == train(2)


@sampled(data=["sized", "stream"])
def test_a_checkpoint_of_a_resumed_run_resumes_too(tmp_path, data):
    def train(name, hook, batch, **resume):
        seed_everything(0)
        trainer = make_trainer(StokerCallback(), save_once(tmp_path / name, hook, batch))
        trainer.fit(module := Module(), Case(data, "global").loader(), **resume)
        return module.net

    unbroken = train("first", "on_train_batch_end", 2)
    train("second", "on_train_batch_end", 3, ckpt_path=tmp_path / "first")
    resumed = train("third", "on_train_batch_end", 4, ckpt_path=tmp_path / "second")
    assert resumed.seen == unbroken.seen[3:] and have_equal_weights(resumed, unbroken)


def stream_and(other):
    return [Case("stream").loader(), other]


INEXACT = {
    "Save from on_train_batch_end": ("on_before_backward", {}, Case().loader),
    "multiple of accumulate_grad_batches": (
        "on_train_batch_end",
        {"accumulate_grad_batches": 3},
        Case().loader,
    ),
    'Use "min_size"': ("on_train_batch_end", {}, lambda: stream_and(Case().loader())),
    "Make each a stoker.DataLoader": (
        "on_train_batch_end",
        {},
        lambda: [Case().loader(), torch.utils.data.DataLoader(Samples(6))],
    ),
}


@pytest.mark.parametrize("advice", INEXACT)
def test_an_inexact_checkpoint_warns_when_saved_and_when_loaded(tmp_path, advice):
    hook, settings, build = INEXACT[advice]
    saver, settings = save_once(tmp_path / "saved", hook, 2), {"max_epochs": 1, **settings}
    with pytest.warns(UserWarning, match=f"will not be exact.*{advice}"):
        make_trainer(StokerCallback(), saver, **settings).fit(Marking(), build())
    with pytest.warns(UserWarning, match=f"is not exact.*{advice}"):
        make_trainer(StokerCallback(), **settings).fit(Marking(), build(), ckpt_path=tmp_path / "saved")


@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, StatefulDataLoader, stoker.DataLoader])
def test_a_checkpoint_from_without_the_callback_loads_with_a_warning(tmp_path, kind):
    saver = save_once(tmp_path / "saved", "on_train_batch_end", 2)
    make_trainer(saver, max_epochs=1).fit(Marking(), kind(Samples(12), 2))
    trainer = make_trainer(StokerCallback(), max_epochs=2)
    with pytest.warns(UserWarning, match="position was not restored"):
        trainer.fit(Module(), Case().loader(), ckpt_path=tmp_path / "saved")
    assert trainer.global_step == 12


@pytest.mark.filterwarnings("ignore:StokerCallback found no")
def test_the_callback_leaves_the_resume_of_other_loaders_alone(tmp_path):
    def train(*callbacks, **resume):
        trainer = make_trainer(StokerCallback(), *callbacks, max_epochs=1)
        trainer.fit(module := Marking(), StatefulDataLoader(Samples(6), 2), **resume)
        return Run(module.net, {}).indices

    train(save_once(tmp_path / "saved", "on_train_batch_end", 1))
    assert train(ckpt_path=tmp_path / "saved") == [2, 3, 4, 5]


def test_a_checkpoint_of_other_data_is_refused(tmp_path):
    checkpoint = next(iter(fit(Case(size=4), tmp_path, None).checkpoints))
    with pytest.raises(stoker.StateMismatch, match="dataset length"):
        fit(Case(size=6), tmp_path, checkpoint)


def test_a_training_loader_that_is_not_stokers_is_reported():
    with pytest.warns(UserWarning, match="found no stoker.DataLoader"):
        make_trainer(StokerCallback(), max_steps=1).fit(Marking(), torch.utils.data.DataLoader(Samples(2)))


@pytest.mark.parametrize("callbacks", [[], [StokerCallback]], ids=["alone", "callback"])
def test_workers_stop_when_the_fit_ends(callbacks):
    loader = Case(workers=1, size=4, options={"persistent_workers": True}).loader()
    make_trainer(*(each() for each in callbacks), max_steps=1).fit(Module(), loader)
    assert loader._iterator is None  # the check for leaks does the rest


def test_an_exception_stops_the_workers_and_leaves_the_position(tmp_path):
    def fail(trainer, module, outputs, batch, batch_idx):
        if batch_idx == 1:
            raise ZeroDivisionError

    case = Case("stream", workers=1, options={"persistent_workers": True})
    trainer = make_trainer(StokerCallback(), LambdaCallback(on_train_batch_end=fail))
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Module(), case.loader())
    trainer.save_checkpoint(tmp_path / "saved")
    trainer = make_trainer(StokerCallback(), max_epochs=1)
    trainer.fit(module := Module(), case.loader(), ckpt_path=tmp_path / "saved")
    assert Run(module.net, {}).indices == case.dataset().indices()[4:]


class PicklesTrainer(lightning.Callback):
    def on_train_batch_end(self, trainer, *args):
        self.weights = pickle.loads(pickle.dumps(trainer)).lightning_module.net


def test_a_running_trainer_can_be_pickled():
    make_trainer(StokerCallback(), callback := PicklesTrainer(), max_steps=1).fit(Module(), Case().loader())
    assert isinstance(callback.weights, Net)
