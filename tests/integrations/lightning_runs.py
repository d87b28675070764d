"""Small trainings under Lightning's Trainer and Fabric."""

import lightning
import torch
from framework_data import Net, Run, Samples, mark, seed_everything

import stoker

EPOCHS = 3


class Module(lightning.LightningModule):
    def __init__(self, counts_steps=False):
        super().__init__()
        self.net, self.counts_steps, self.validated = Net(), counts_steps, []

    def sets_epoch(self, dataset):
        return hasattr(dataset, "set_epoch") and not isinstance(dataset, stoker.Stream)

    def on_train_start(self):
        torch.rand(1)

    def on_train_epoch_start(self):
        torch.rand(1)
        loader = self.trainer.train_dataloader
        if isinstance(loader, stoker.DataLoader) and self.sets_epoch(loader.dataset):
            loader.set_epoch(self.current_epoch)

    def training_step(self, batch, batch_idx):
        return self.net(**batch)["loss"]

    def validation_step(self, batch, batch_idx):
        self.validated.append((batch["x"].tolist(), torch.rand(1).item()))

    def configure_optimizers(self):
        if self.counts_steps:  # as for OneCycleLR: this opens the loader before the checkpoint is restored
            assert self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Marking(Module):
    """Takes batches from any loader, or from several."""

    def training_step(self, batch, batch_idx):
        parts = batch if isinstance(batch, list) else [batch]
        return sum(self.net(**mark(each))["loss"] for each in parts if each is not None)

    def predict_step(self, batch, batch_idx):
        return batch


def save_once(path, hook, batch):
    waiting = [path]  # not whether it exists: the first rank may write it before another has looked

    def save(trainer, *args):
        if trainer.fit_loop.epoch_loop.batch_progress.total.ready == batch and waiting:
            trainer.save_checkpoint(waiting.pop())

    return lightning.pytorch.callbacks.LambdaCallback(**{hook: save})


class SaveEverywhere(lightning.pytorch.callbacks.Checkpoint):
    """`saved` has, for each checkpoint, the batches before the first that a resume trains on."""

    def __init__(self, folder, epochs=2, *, inside_steps=False):
        self.folder, self.epochs, self.inside_steps, self.saved = folder, epochs, inside_steps, {}
        self.stepped = 0

    def save(self, trainer, where):
        if trainer.current_epoch < self.epochs and not trainer.sanity_checking:
            batches = len(trainer.lightning_module.net.seen)
            trainer.save_checkpoint(path := self.folder / f"{batches}-{where}.ckpt", weights_only=False)
            self.saved[path] = self.stepped

    def on_after_backward(self, trainer, module):
        if self.inside_steps:
            self.save(trainer, "backward")

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            self.stepped = len(module.net.seen)
        self.save(trainer, "batch")

    def on_validation_batch_end(self, trainer, *args):
        if self.inside_steps:
            self.save(trainer, "validating")

    def on_validation_end(self, trainer, module):
        self.save(trainer, "validation")

    def on_train_epoch_end(self, trainer, module):
        self.stepped = len(module.net.seen)
        self.save(trainer, "epoch")


def make_trainer(*callbacks, **settings):
    if torch.distributed.is_initialized():
        settings |= {"strategy": "ddp", "devices": 2}
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    saves = any(isinstance(callback, lightning.pytorch.callbacks.Checkpoint) for callback in callbacks)
    settings = {"max_epochs": EPOCHS, "devices": 1, "enable_checkpointing": saves, **quiet, **settings}
    return lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **settings)


def shard():
    grouped = torch.distributed.is_initialized()
    return (torch.distributed.get_rank(), 2) if grouped else (0, 1)


def fit(case, folder, checkpoint, make_loader=None):
    seed_everything(shard()[0] + (100 if checkpoint else 0))
    settings = dict(case.settings)
    validation_workers = settings.pop("validation_workers", None)
    validation = None
    if validation_workers is not None:
        validation = torch.utils.data.DataLoader(
            Samples(2), num_workers=validation_workers, persistent_workers=validation_workers > 0
        )
    saver, module = (
        SaveEverywhere(folder, 0 if checkpoint else 2, inside_steps=settings.pop("inside_steps", False)),
        Module(settings.pop("counts_steps", False)),
    )
    trainer = make_trainer(saver, accumulate_grad_batches=case.accumulation, **settings)
    loader = make_loader() if make_loader else case.loader(shard=shard())
    trainer.fit(module, loader, validation, ckpt_path=checkpoint)
    return Run(module.net, saver.saved, trainer.train_dataloader)


def make_fabric():
    if torch.distributed.is_initialized():
        fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2)
        fabric.launch()
        return fabric
    return lightning.Fabric(accelerator="cpu", devices=1)


def fabric_loop(case, folder, checkpoint, make_loader=None):
    fabric = make_fabric()
    seed_everything(shard()[0] + (100 if checkpoint else 0))
    net, saved = Net(), {}
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9))
    with fabric.setup_dataloaders(make_loader() if make_loader else case.loader(shard=shard())) as loader:
        state = {"model": model, "optimizer": optimizer, "loader": loader}

        def save(where):
            if checkpoint is None and loader.epoch < 2:
                fabric.save(path := folder / f"{len(net.seen)}-{where}.ckpt", state)
                saved[path] = len(net.seen)

        if checkpoint:
            fabric.load(checkpoint, state)
        for epoch in range(loader.epoch, EPOCHS):
            if case.data != "sized":
                loader.set_epoch(epoch)
            optimizer.zero_grad()
            for batch in case.batches(loader):
                is_accumulating = loader.batches_done % case.accumulation > 0
                with fabric.no_backward_sync(model, enabled=is_accumulating):
                    fabric.backward(model(**batch)["loss"])
                if not is_accumulating:
                    optimizer.step()
                    optimizer.zero_grad()
                save("batch")
            save("epoch")
    return Run(net, saved, loader)
