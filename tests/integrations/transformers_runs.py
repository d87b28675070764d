"""A small training under the Trainer of transformers."""

import torch
from framework_data import BATCH, Net, Run, Samples, mark, seed_everything
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from stoker.integrations.transformers import StokerTrainerMixin


class StokerTrainer(StokerTrainerMixin, Trainer):
    pass


class Marks:
    """Takes batches from any loader."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(model, mark(inputs), *args, **kwargs)


class StockTrainer(Marks, Trainer):
    pass


class NoteSaves(TrainerCallback):
    def __init__(self, net, folder):
        self.net, self.folder, self.saved = net, folder, {}

    def on_save(self, args, state, control, **kwargs):
        self.saved[self.folder / f"checkpoint-{state.global_step}"] = len(self.net.seen)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()


def arguments(folder, **settings):
    defaults = {
        "per_device_train_batch_size": BATCH,
        "num_train_epochs": 3,
        "learning_rate": 0.05,
        "save_steps": 1,
        "logging_strategy": "no",
        "dataloader_pin_memory": False,
    }
    fixed = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    return TrainingArguments(str(folder), **{**defaults, **settings}, **fixed)


def trainer_run(case, folder, checkpoint, kind=StokerTrainer, callbacks=(), saves=False):
    seed_everything(100 if checkpoint else 0)
    workers, own = (0, {"num_workers": "auto"}) if case.workers == "auto" else (case.workers, {})
    settings = {"dataloader_num_workers": workers, "gradient_accumulation_steps": case.accumulation}
    settings |= case.settings | ({"save_strategy": "no"} if checkpoint and not saves else {})
    net = Net()
    notes = NoteSaves(net, folder)
    options = {"stoker_options": case.stoker_options() | own} if issubclass(kind, StokerTrainerMixin) else {}
    trainer = kind(
        net,
        arguments(folder, **settings),
        train_dataset=case.dataset(),
        eval_dataset=Samples(2),
        callbacks=[notes, *callbacks],
        **options,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(checkpoint and str(checkpoint))
    if len(notes.saved) > 3:
        notes.saved.popitem()  # the finished run's
    return Run(net, notes.saved, getattr(trainer, "stoker_loader", None))
