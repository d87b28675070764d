"""What `StokerCallback` does besides the plain resume."""

import os
import pickle
import signal
from contextlib import nullcontext
from dataclasses import replace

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
from lightning.pytorch.callbacks import BasePredictionWriter, EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import CombinedLoader
from lightning_runs import Marking, Module, SaveEverywhere, fit, make_trainer, save_once
from torchdata.stateful_dataloader import StatefulDataLoader

import stoker
from stoker.integrations.lightning import StokerCallback
from support.matrix import sampled

pytestmark = pytest.mark.foreign_resources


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
                return replace(case, size=case.size + 2 * every * self.trainer.current_epoch).loader()

        seed_everything(100 if checkpoint else 0)
        saver, module = SaveEverywhere(folder, 0 if checkpoint else 2), Module()
        trainer = make_trainer(StokerCallback(), saver, reload_dataloaders_every_n_epochs=every)
        trainer.fit(module, Data(), ckpt_path=checkpoint)
        return Run(module.net, saver.saved)

    check_resumes(train, Case(data, size=4), tmp_path)


@sampled(
    mode=["min_size", "max_size", "max_size_cycle"],
    data=["sized", "stream", "mixed"],
    randomness=["seed", "generator", "global"],
    pairs=True,
)
def test_resumes_several_loaders(tmp_path, mode, data, randomness):
    def train(case, folder, checkpoint):
        seed_everything(100 if checkpoint else 0)
        kinds = ("stream", "sized") if data == "mixed" else (data, data)
        cases = [Case(kind, randomness, size=size) for kind, size in zip(kinds, (2, 6), strict=True)]
        loaders = [stoker.DataLoader(each.dataset(), 2, **each.stoker_options()) for each in cases]
        saver, module = SaveEverywhere(folder, 0 if checkpoint else 2, inside_steps=True), Marking()
        make_trainer(saver).fit(module, CombinedLoader(loaders, mode), ckpt_path=checkpoint)
        return Run(module.net, saver.saved)

    check_resumes(train, Case(), tmp_path)


@sampled(randomness=["seed", "generator", "global"], workers=[0, 1], every=[1, 2])
def test_validation_loaders_go_on_too(tmp_path, randomness, workers, every):
    def train(checkpoint):
        seed_everything(100 if checkpoint else 0)
        saver, module = SaveEverywhere(tmp_path, 0 if checkpoint else 3, inside_steps=True), Module()
        case = Case("sized", randomness, workers, size=2, options={"persistent_workers": workers > 0})
        trainer = make_trainer(saver, check_val_every_n_epoch=every, max_epochs=4, num_sanity_val_steps=1)
        trainer.fit(module, Case(size=2).loader(), case.loader(), ckpt_path=checkpoint)
        return module, saver.saved

    unbroken, saved = train(None)
    for path in [path for path in saved if path.name[0] == "2" or not workers]:
        resumed = train(path)[0]
        assert resumed.validated[-1] == unbroken.validated[-1], path.name
        assert have_equal_weights(resumed, unbroken)


def test_gradients_that_the_module_accumulates_by_hand_are_made_again(tmp_path):
    class Manual(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.net(**batch)["loss"])
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    def train(*callbacks, **resume):
        seed_everything(0)
        make_trainer(*callbacks, max_epochs=2).fit(module := Manual(), Case(size=6).loader(), **resume)
        return module

    for batch in (1, 3, 4):  # the gradients of the third are carried into the next epoch
        unbroken = train(save_once(tmp_path / f"{batch}", "on_train_batch_end", batch))
        assert have_equal_weights(train(ckpt_path=tmp_path / f"{batch}"), unbroken)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1)])
def test_another_batch_size_finishes_the_epoch_and_validates(tmp_path, before, after):
    def train(size, *callbacks, **resume):
        loader = stoker.DataLoader(Samples(13), size, True, seed=0)
        trainer = make_trainer(*callbacks, max_epochs=1, num_sanity_val_steps=0)
        trainer.fit(module := Marking(), loader, stoker.DataLoader(Samples(1)), **resume)
        return Run(module.net, {}).indices, len(module.validated)

    whole, _ = train(before, save_once(tmp_path / "saved", "on_train_batch_end", 2))
    assert train(after, ckpt_path=tmp_path / "saved") == (whole[2 * before :], 1)


@pytest.mark.parametrize("frequency", [1, 2])
def test_a_scheduler_that_follows_a_metric_misses_no_step(tmp_path, frequency):
    class Plateau(Module):
        def validation_step(self, batch, batch_idx):
            self.log("flat", 1.0)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.05)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [{"scheduler": scheduler, "monitor": "flat", "frequency": frequency}]

    def train(case, folder, checkpoint):
        seed_everything(100 if checkpoint else 0)
        saver, module = SaveEverywhere(folder, 0 if checkpoint else 2), Plateau()
        trainer = make_trainer(saver, EarlyStopping("flat", patience=9), max_epochs=5)
        trainer.fit(module, case.loader(), stoker.DataLoader(Samples(1)), ckpt_path=checkpoint)
        return Run(module.net, saver.saved)

    check_resumes(train, Case(size=4), tmp_path)


def test_the_validation_that_a_stop_adds_leaves_no_trace(tmp_path):
    def stop(trainer, *_):
        trainer.should_stop = trainer.global_step == 2

    def train(*callbacks, **resume):
        seed_everything(0)
        trainer = make_trainer(*callbacks, max_epochs=1)
        trainer.fit(module := Module(), Case().loader(), Case(size=2).loader(), **resume)
        trainer.save_checkpoint(tmp_path / "saved")
        return module

    unbroken, _ = train(), train(LambdaCallback(on_train_batch_end=stop))
    resumed = train(ckpt_path=tmp_path / "saved")
    assert resumed.validated[-1] == unbroken.validated[-1] and have_equal_weights(resumed, unbroken)


def test_after_a_whole_epoch_the_data_may_be_other(tmp_path):
    (trainer := make_trainer(max_epochs=1)).fit(Module(), Case(size=4).loader())
    trainer.save_checkpoint(tmp_path / "saved")
    with pytest.warns(UserWarning, match="dataset length"):
        make_trainer(max_epochs=2).fit(
            module := Module(), Case(size=6).loader(), ckpt_path=tmp_path / "saved"
        )
    assert sorted(Run(module.net, {}).indices) == list(range(6))


@pytest.mark.parametrize(("data", "limit"), [("sized", None), ("stream", None), ("stream", 2)])
def test_resumes_a_pipeline(tmp_path, data, limit):
    def train(case, folder, checkpoint):
        seed_everything(100 if checkpoint else 0)
        saver, module = SaveEverywhere(folder, 0 if checkpoint else 2, inside_steps=True), Module()
        with stoker.prefetch(case.loader()) as pipeline:
            make_trainer(saver, limit_train_batches=limit).fit(module, pipeline, ckpt_path=checkpoint)
        return Run(module.net, saver.saved)

    with pytest.raises(stoker.StateMismatch, match="pipeline unfinished") if limit else nullcontext():
        check_resumes(train, Case(data, size=6), tmp_path)


def test_the_requeue_signal_waits_for_the_optimizer_step(tmp_path, monkeypatch):
    class Signalled(torch.optim.SGD):
        def step(self, closure):
            loss = super().step(closure)
            if len(self.seen) == 2 and self.is_signalled:
                signal.raise_signal(signal.SIGUSR1)
            return loss

    def train(is_signalled):
        seed_everything(0)
        optimizer = Signalled((module := Module()).parameters(), lr=0.1)
        optimizer.seen, optimizer.is_signalled = module.net.seen, is_signalled
        module.configure_optimizers = lambda: optimizer
        trainer = make_trainer(max_epochs=1, plugins=[SLURMEnvironment()], default_root_dir=tmp_path)
        trainer.fit(module, Case().loader(), ckpt_path=None if is_signalled else "hpc")
        return module.net

    (scontrol := tmp_path / "scontrol").write_text("#!/bin/sh\n")
    scontrol.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in {"JOB_ID": 7, "NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    unbroken, resumed = train(True), train(False)
    assert resumed.seen == unbroken.seen[2:] and have_equal_weights(resumed, unbroken)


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
        trainer.validate(module, Case(size=2).loader(), verbose=False)  # which drops the training loaders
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


class StepsTwice(Marking):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for _ in range(2):
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()
            if self.global_step == 3 and not self.trainer.ckpt_path:
                self.trainer.save_checkpoint(self.path)


class ChangesLargeBuffer(Marking):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.empty(17 << 20), persistent=False)

    def on_before_backward(self, loss):
        self.queue[0] = 1


INEXACT = {
    "already changed the weights": (StepsTwice, None, Case().loader),
    "buffer queue": (ChangesLargeBuffer, "on_after_backward", Case().loader),
    "Make each a stoker.DataLoader": (
        Marking,
        "on_train_batch_end",
        lambda: [Case().loader(), torch.utils.data.DataLoader(Samples(6))],
    ),
}


@pytest.mark.parametrize("reason", INEXACT)
def test_an_inexact_checkpoint_warns_when_saved_and_is_refused(tmp_path, reason):
    kind, hook, build = INEXACT[reason]
    path = (module := kind()).path = tmp_path / "saved"
    with pytest.warns(UserWarning, match=f"cannot be resumed exactly.*{reason}"):
        make_trainer(*[save_once(path, hook, 2)] if hook else [], max_epochs=1).fit(module, build())
    with pytest.raises(stoker.StateMismatch, match=f"{reason}.*strict=False"):
        make_trainer(max_epochs=1).fit(kind(), build(), ckpt_path=path)
    with pytest.warns(UserWarning, match=f"is not exact.*{reason}"):
        make_trainer(StokerCallback(strict=False), max_epochs=1).fit(
            module := kind(), build(), ckpt_path=path
        )
    assert module.net.seen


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


@pytest.mark.parametrize("callbacks", [[], [StokerCallback]], ids=["automatic", "given"])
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
