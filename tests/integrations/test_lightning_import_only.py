"""Lightning's Trainer where only the import was changed, or where nothing was."""

import pickle
import subprocess
import sys

import lightning
import pytest
import pytorch_lightning
import torch
from framework_data import Case, Net, Run, Samples, have_equal_weights, no_stoker_warnings, seed_everything
from lightning.pytorch.tuner import Tuner
from lightning_runs import Marking, Module, make_trainer, save_once
from torchdata.stateful_dataloader import StatefulDataLoader

import stoker
from stoker.integrations.lightning import StokerCallback
from stoker.integrations.lightning_callback import CallbackBase
from support.matrix import sampled

pytestmark = pytest.mark.foreign_resources

SCRIPT = """
import sys, lightning, torch

class Module(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.weight, self.kind = torch.nn.Parameter(torch.zeros(())), kind
    def train_dataloader(self):
        return __import__(self.kind, fromlist=["DataLoader"]).DataLoader(range(4))
    def training_step(self, batch):
        return self.weight.square()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

lightning.Fabric(accelerator="cpu").setup_dataloaders(torch.utils.data.DataLoader(range(4)))
for kind, resumes in [("torch.utils.data", False), ("torch.utils.data", True), ("stoker", False)]:
    trainer = lightning.Trainer(accelerator="cpu", max_steps=2 + resumes, barebones=True)
    trainer.fit(Module(kind), ckpt_path=sys.argv[1] if resumes else None)
    trainer.save_checkpoint(sys.argv[1])
    imported = {name.split(".")[1] for name in sys.modules if name.startswith("stoker.")}
    is_little = imported <= {"_compat", "call_context", "errors", "integrations"}
    print("stoker" in torch.load(sys.argv[1]), is_little)
"""


def without_callback(trainer):
    trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, CallbackBase)]
    return trainer


def test_the_callback_is_idle_until_it_meets_a_loader_even_if_stoker_is_imported_late(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path / "saved"], text=True)
    assert output.splitlines() == ["False True", "False True", "True False"]


def test_a_trainer_can_be_sent_to_another_process():
    (callback,) = pickle.loads(pickle.dumps(make_trainer())).callbacks
    assert isinstance(callback, CallbackBase) and isinstance(callback, lightning.Callback)


def test_the_pytorch_lightning_package_resumes_too(tmp_path):
    class Standalone(pytorch_lightning.LightningModule):
        training_step, configure_optimizers, counts_steps = (
            Module.training_step,
            Module.configure_optimizers,
            False,
        )

    def train(*callbacks, **resume):
        seed_everything(len(resume))
        (module := Standalone()).net = Net()
        trainer = pytorch_lightning.Trainer(
            accelerator="cpu", max_epochs=2, logger=False, callbacks=[*callbacks], default_root_dir=tmp_path
        )
        trainer.fit(module, Case("stream", "global", size=6).loader(), **resume)
        return module.net

    unbroken = train(pytorch_lightning.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4))
    resumed = train(
        stoker.integrations.pytorch_lightning.StokerCallback(), ckpt_path=tmp_path / "step=4.ckpt"
    )
    assert resumed.seen == unbroken.seen[4:] and have_equal_weights(resumed, unbroken)


def test_a_trainer_that_lost_the_callback_may_not_resume_the_loader(tmp_path):
    make_trainer(save_once(tmp_path / "saved", "on_train_batch_end", 2), max_steps=2).fit(
        Module(), Case().loader()
    )
    with pytest.raises(stoker.StokerError, match="Add stoker.integrations.lightning.StokerCallback"):
        without_callback(make_trainer()).fit(Module(), Case().loader(), ckpt_path=tmp_path / "saved")


def test_trainers_that_share_a_list_of_callbacks_each_save_their_own_run(tmp_path):
    shared, quiet = [], {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    first, second = (
        lightning.Trainer(
            callbacks=shared, max_steps=steps, enable_progress_bar=False, enable_model_summary=False, **quiet
        )
        for steps in (2, 4)
    )
    first.fit(Module(), Case().loader())
    second.fit(module := Module(), Case().loader())
    first.save_checkpoint(tmp_path / "saved")
    assert train(Case().loader(), ckpt_path=tmp_path / "saved")[:4] == Run(module.net, {}).indices[4:]


def test_the_tuner_leaves_whole_epochs(tmp_path):
    module, loader = Module(), Case(size=8).loader()
    module.lr, trainer = 0.1, make_trainer(max_epochs=2, default_root_dir=tmp_path)
    Tuner(trainer).lr_find(module, loader, num_training=3, update_attr=False)
    module.net.seen.clear()
    trainer.fit(module, loader)
    assert sorted(Run(module.net, {}).indices) == sorted([*range(8)] * 2)


def ordered(kind):
    data = Samples(8)
    return kind(data, 2, sampler=torch.utils.data.DistributedSampler(data, 1, 0, seed=3))


def train(loader, *callbacks, has_callback=True, accumulation=1, **resume):
    trainer = make_trainer(*callbacks, max_epochs=3, accumulate_grad_batches=accumulation)
    (trainer if has_callback else without_callback(trainer)).fit(module := Marking(), loader, **resume)
    return Run(module.net, {}).indices


@sampled(
    kind=[torch.utils.data.DataLoader, StatefulDataLoader, stoker.DataLoader],
    saved=["on_train_batch_end 5", "on_train_batch_end 8", "on_before_backward 6", "on_train_epoch_end 4"],
    accumulation=[1, 2],
)
def test_a_checkpoint_from_without_the_callback_goes_on_where_the_order_is_known(
    tmp_path, kind, saved, accumulation
):
    hook, batch = saved.split()
    saver = save_once(tmp_path / "saved", hook, int(batch))
    whole = train(ordered(kind), saver, has_callback=False, accumulation=accumulation)
    done = (int(batch) - (hook == "on_before_backward")) // accumulation * accumulation
    with no_stoker_warnings():
        rest = train(ordered(stoker.DataLoader), accumulation=accumulation, ckpt_path=tmp_path / "saved")
    assert rest == whole[2 * done :]


@sampled(data=["sized", "stream"], randomness=["seed", "global"])
def test_one_from_an_unknown_order_is_refused_inside_an_epoch(tmp_path, data, randomness):
    case = Case(data, randomness, size=8)
    savers = [
        save_once(tmp_path / hook, hook, 6 if "batch" in hook else 4)
        for hook in ("on_train_batch_end", "on_train_epoch_end")
    ]
    train(torch.utils.data.DataLoader(case.dataset(), 2, shuffle=data == "sized"), *savers)
    with pytest.raises(stoker.StateMismatch, match="order of its unfinished epoch.*strict=False"):
        train(case.loader(), ckpt_path=tmp_path / "on_train_batch_end")
    with pytest.warns(UserWarning, match="not exact"):
        assert train(case.loader(), StokerCallback(strict=False), ckpt_path=tmp_path / "on_train_batch_end")
    with no_stoker_warnings():
        assert sorted(train(case.loader(), ckpt_path=tmp_path / "on_train_epoch_end")) == sorted(
            [*range(8)] * 2
        )


def test_torchs_loader_can_take_over_again(tmp_path):
    train(Case(size=4).loader(), save_once(tmp_path / "saved", "on_train_batch_end", 2))
    assert train(torch.utils.data.DataLoader(Samples(4), 2), ckpt_path=tmp_path / "saved") == [0, 1, 2, 3] * 2
