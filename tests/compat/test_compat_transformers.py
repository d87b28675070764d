"""Each private name of the Trainer's that Stoker relies on still does what is expected of it."""

from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainingArguments

from stoker._compat import transformers as compat

pytestmark = [pytest.mark.foreign_resources, pytest.mark.usefixtures("fresh_accelerate")]

ROWS = [{"index": index} for index in range(6)]


class Net(torch.nn.Module):
    """Lists its batches, and a random number for each."""

    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, index):
        self.steps.append((index.tolist(), torch.rand(()).item()))
        return {"loss": self.weight.square()}


class Hooked(compat.TrainerHooks, Trainer):
    start, loads_early = None, False

    def __init__(self, folder, **settings):
        fixed = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
        settings |= {"per_device_train_batch_size": 2, "num_train_epochs": 2, "save_steps": 4}
        arguments = TrainingArguments(str(folder), **fixed, **settings)
        super().__init__(Net(), arguments, train_dataset=ROWS, eval_dataset={"other": ROWS})
        self.events = []

    def _stoker_start(self):
        self.events.append(f"start after {self.state.global_step}")
        return self.start

    def get_resumed_dataloader(self, *args):
        if self.loads_early:
            compat.load_rng_state_now(self, self.args.output_dir + "/checkpoint-4")
        return super().get_resumed_dataloader(*args)

    @contextmanager
    def _stoker_saving(self, folder):
        before = set(Path(folder).iterdir())
        yield
        self.events.append((Path(folder).name, [path.name for path in set(Path(folder).iterdir()) - before]))


def test_the_hooks_are_called_in_order(tmp_path):
    (trainer := Hooked(tmp_path)).train()
    saves = [(f"checkpoint-{step}", ["rng_state.pth"]) for step in (4, 6)]
    assert trainer.events == ["start after 0", *saves]


def test_training_starts_where_the_hook_says(tmp_path):
    Hooked(tmp_path).train()
    trainer, checkpoint = Hooked(tmp_path), str(tmp_path / "checkpoint-4")
    trainer.start = (1, 2)
    trainer.train(checkpoint)
    assert trainer.events[0] == "start after 4"
    assert len(trainer.model.steps) == 1


@pytest.mark.parametrize("is_early", [False, True])
def test_the_rng_state_is_loaded_once_before_or_after_the_first_fetch(tmp_path, is_early):
    class Draws(Hooked):
        def get_batch_samples(self, *args):
            self.draws.append(torch.rand(()).item())
            return super().get_batch_samples(*args)

    (unbroken := Hooked(tmp_path)).train()
    first_draw = unbroken.model.steps[4][1]
    trainer = Draws(tmp_path)
    trainer.loads_early, trainer.draws = is_early, []
    trainer.train(str(tmp_path / "checkpoint-4"))
    assert (trainer.draws[0] == first_draw, trainer.model.steps[0][1] == first_draw) == (
        is_early,
        not is_early,
    )


def test_train_batch_size(tmp_path):
    assert compat.train_batch_size(Hooked(tmp_path)) == 2


@pytest.mark.parametrize("name", ["eval", "other"])
def test_evaluation_workers_can_be_started_by_their_kept_name(tmp_path, name):
    trainer = Hooked(tmp_path, dataloader_num_workers=1, dataloader_persistent_workers=True)
    if name == "eval":
        trainer.eval_dataset = ROWS
    assert compat.kept_evaluations(trainer) == []
    compat.start_evaluation_workers(trainer, name)
    assert compat.kept_evaluations(trainer) == [name]
    loader = trainer.get_eval_dataloader(None if name == "eval" else name).base_dataloader
    assert loader._iterator is not None
    loader._iterator = None  # stops the worker
