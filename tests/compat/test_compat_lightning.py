"""Each private name of Lightning's and Fabric's that Stoker relies on still does what is expected of it."""

import copyreg
import pickle
from functools import partial
from typing import get_args
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from stoker._compat import fabric as fabric_compat
from stoker._compat import lightning as compat

pytestmark = [pytest.mark.foreign_resources, pytest.mark.filterwarnings("ignore")]


class Module(lightning.LightningModule):
    """Lists its steps."""

    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.steps.append(batch if isinstance(batch, list) else int(batch))
        return self.weight.square()

    def validation_step(self, batch):
        self.steps.append("validation")

    def predict_step(self, batch):
        return int(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))


class Stateful(DataLoader):
    loaded = None

    def state_dict(self):
        return {"mine": 1}

    def load_state_dict(self, state):
        self.loaded = state


def make_trainer(*callbacks, **settings):
    extras = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    settings = {"max_epochs": 1, "num_sanity_val_steps": 0, **dict.fromkeys(extras, False), **settings}
    return lightning.Trainer(accelerator="cpu", devices=1, callbacks=list(callbacks), **settings)


def fit(*loaders, settings=None, checkpoint=None, **hooks):
    """Each hook gets the trainer. Returns the steps, and by hook the list of what it returned."""
    answers = {name: [] for name in hooks}

    def recorded(name):
        return lambda trainer, *_, **__: answers[name].append(hooks[name](trainer))

    trainer = make_trainer(LambdaCallback(**{name: recorded(name) for name in hooks}), **settings or {})
    trainer.fit(module := Module(), *loaders, ckpt_path=checkpoint)
    return module.steps, answers


def at(hook, read, *loaders, **settings):
    return fit(*loaders or [DataLoader(range(3))], settings=settings, **{hook: read})[1][hook]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_all_names_are_there(package):
    compat.check_names(package)


def test_loader_inside_fabrics_wrapper():
    loader = DataLoader(range(2))
    assert (
        fabric_compat.loader_inside(lightning.Fabric(accelerator="cpu", devices=1).setup_dataloaders(loader))
        is loader
    )


def test_training_loaders_and_their_mode():
    def read(trainer):
        return compat.training_loaders(trainer), compat.combining_mode(trainer)

    loaders = [DataLoader(range(2)), DataLoader(range(3))]
    assert compat.training_loaders(make_trainer()) == []
    assert at("on_train_start", read, CombinedLoader(loaders, "min_size")) == [(loaders, "min_size")]


def test_validation_loaders_can_be_set_up_early():
    def read(trainer):
        before = compat.validation_loaders(trainer)
        compat.set_up_validation_loaders(trainer)
        return before, compat.validation_loaders(trainer), trainer.training

    validation = DataLoader(range(1))
    answers = at("on_train_start", read, DataLoader(range(2)), validation, check_val_every_n_epoch=2)
    assert answers == [([], [validation], True)]


def test_reloading_counts_from_the_reload_epoch():
    def read(trainer):
        if trainer.current_epoch == 0:
            compat.set_reload_epochs(trainer, 1, None)
        return compat.reload_epochs(trainer)[0]

    assert at("on_train_epoch_start", read, max_epochs=4, reload_dataloaders_every_n_epochs=2) == [1, 1, 1, 3]


@pytest.mark.parametrize(("data", "ahead"), [(range(3), [0, 0, 0]), (Stream(), [1, 1, 0])])
def test_only_a_loader_without_a_length_is_read_ahead(data, ahead):
    def read(trainer):
        return compat.reads_ahead(trainer), compat.holds_batch_ahead(trainer)

    assert at("on_train_batch_end", read, DataLoader(data)) == [(any(ahead), count) for count in ahead]


def test_reopening_starts_the_loader_again():
    def reopen(trainer):
        if trainer.global_step == 1:
            compat.reopen_training_loaders(trainer, [])

    assert fit(DataLoader(Stream()), on_train_batch_end=reopen)[0] == [0, 0, 1, 2]


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size", "sequential"])
def test_leave_out_of_pickles(mode):
    class Local:
        def __next__(self):
            return 1

    class Loader:
        def __iter__(self):
            return Local()

        def __reduce__(self):
            return list, ()

    combined = iter(CombinedLoader([Loader()], mode))
    with pytest.raises((AttributeError, pickle.PicklingError), match="local object"):
        pickle.dumps(combined)
    with mock.patch.dict(copyreg.dispatch_table):
        compat.leave_out_of_pickles("lightning.pytorch", Local)
        assert pickle.loads(pickle.dumps(combined)).flattened == [[]]


def test_batches_done():
    assert at("on_before_backward", compat.batches_done) == [0, 1, 2]
    assert at("on_train_batch_end", compat.batches_done) == [1, 2, 3]


@pytest.mark.parametrize(
    ("data", "limit", "expected"),
    [
        (range(3), 2, [False, True]),
        (Stream(), None, [False, False, True]),
        (Stream(), 5, [False, False, False]),  # with a limit it is not read ahead
    ],
)
def test_pass_is_over_after_each_batch(data, limit, expected):
    assert (
        at("on_train_batch_end", compat.pass_is_over, DataLoader(data), limit_train_batches=limit) == expected
    )


def test_has_partial_gradients():
    answers = at("on_train_batch_end", compat.has_partial_gradients, accumulate_grad_batches=2)
    assert answers == [True, False, False]


def test_moment():
    expected = {
        "on_train_start": ["epoch"],
        "on_train_batch_end": ["step"],
        "on_validation_end": ["validation"],
        "on_train_epoch_end": ["epoch"],
    }
    hooks = dict.fromkeys(expected, compat.moment)
    assert fit(DataLoader(range(1)), DataLoader(range(1)), **hooks)[1] == expected
    assert at("on_train_end", compat.moment, max_steps=1) == ["batch"]


def save_after_step(number, path):
    return lambda trainer, *_: trainer.global_step == number and trainer.save_checkpoint(path)


def test_loader_states_in_a_checkpoint(tmp_path):
    fit(Stateful(range(2)), on_train_batch_end=save_after_step(1, tmp_path / "saved"))
    checkpoint = torch.load(tmp_path / "saved")
    assert compat.pop_loader_states(counters := compat.counters_in(checkpoint)) == [{"mine": 1}]
    compat.set_loader_states(checkpoint, [{"other": 2}])
    assert compat.pop_loader_states(counters) == [{"other": 2}]
    torch.save(checkpoint, tmp_path / "saved")
    fit(loader := Stateful(range(2)), checkpoint=tmp_path / "saved")
    assert loader.loaded is None


def test_drop_loader_states(tmp_path):
    def drop(trainer):
        compat.call_before(trainer, "first opening", lambda: compat.drop_loader_states(trainer))

    fit(Stateful(range(2)), on_train_batch_end=save_after_step(1, tmp_path / "saved"))
    fit(loader := Stateful(range(2)), checkpoint=tmp_path / "saved", on_load_checkpoint=drop)
    assert loader.loaded is None


@pytest.mark.parametrize(
    ("moment", "rest_of_epoch"), [("step", ["validation"]), ("validation", []), ("batch", []), ("epoch", [])]
)
def test_a_run_continues_from_each_moment_after_the_last_batch(tmp_path, moment, rest_of_epoch):
    loaders = DataLoader(range(2)), DataLoader(range(1))
    fit(*loaders, on_train_batch_end=save_after_step(2, tmp_path / "saved"))
    checkpoint = torch.load(tmp_path / "saved")
    compat.rewrite_counters(compat.counters_in(checkpoint), moment, is_over=True, redone=0)
    torch.save(checkpoint, tmp_path / "saved")
    steps, _ = fit(
        *loaders,
        settings={"max_epochs": 2},
        checkpoint=tmp_path / "saved",
        on_train_start=lambda trainer: compat.continue_from(trainer, moment),
    )
    assert steps == [*rest_of_epoch, 0, 1, "validation"]


def test_wrap_loader_preparation():
    calls = []

    def hook(loader, prepare, stage):
        calls.append((prepare() is loader, stage))
        return DataLoader([7])

    def wrap(trainer, *_, **__):
        compat.wrap_loader_preparation(trainer, hook)

    trainer = make_trainer()
    trainer.callbacks = [LambdaCallback(setup=wrap)]
    trainer.fit(module := Module(), DataLoader(range(2)))
    assert module.steps == trainer.predict(module, DataLoader(range(2))) == [7]
    assert calls == [(True, "train"), (False, "predict")]


def test_the_events_come_in_their_order():
    events = []

    class Noting(list):
        def __iter__(self):
            events.append("opened")
            return super().__iter__()

    def add_hooks(trainer):
        for event in get_args(compat.Event):
            note = partial(events.append, event)
            compat.call_before(trainer, event, note, once=event == "epoch start hooks")

    loaders = DataLoader(range(1), batch_sampler=Noting([[0]])), DataLoader(range(1))
    fit(*loaders, settings={"max_epochs": 2}, on_fit_start=add_hooks)
    first, second = (
        ["fitting", "first opening", "opened", "reading counters", "epoch start hooks", "batch loop"],
        ["batch loop", "opened"],
    )
    assert events == [*first, "step", "validation", *second, "step", "validation"]


def test_will_open_loaders():
    assert at("on_train_epoch_start", compat.will_open_loaders, max_epochs=2) == [False, True]


def test_remove_hooks():
    trainer = make_trainer()
    for event in get_args(compat.Event):
        compat.call_before(trainer, event, lambda: pytest.fail("a hook was left"))
    compat.continue_from(trainer, "batch")
    compat.remove_hooks(trainer)
    trainer.fit(module := Module(), DataLoader(range(2)), DataLoader(range(1)))
    assert module.steps == [0, 1, "validation"]


def test_wrap_a_method_of_fabric(tmp_path):
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    fabric.save(tmp_path / "saved", {"step": 4})
    for _ in range(2):
        fabric_compat.wrap_method(fabric, "load", lambda load, path: ["wrapped", load(path)])
    assert fabric.load(tmp_path / "saved") == ["wrapped", {"step": 4}]
