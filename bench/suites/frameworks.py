"""The time that a trainer waits for a batch under Lightning, Fabric, Accelerate and transformers."""

from __future__ import annotations

import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from itertools import islice
from statistics import mean, median

import torch

from bench.harness import Options, Table, in_fresh_process, progress, times, with_spread
from bench.measure import consume
from bench.workloads import WORKLOADS

WORKERS, STEP_SECONDS, WARM_UP, STEPS = 2, 0.01, 10, 60
DATA = ("tokens", "iterable")


class Clock(torch.nn.Module):
    """A model whose step is a sleep, as when an accelerator computes. It times the gaps between its steps."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.gaps: list[float] = []
        self.ended = time.perf_counter()

    def forward(self, input_ids, labels, mask) -> dict:
        consume([input_ids, labels, mask])
        self.gaps.append(time.perf_counter() - self.ended)
        time.sleep(STEP_SECONDS)
        self.ended = time.perf_counter()
        return {"loss": self.weight.square()}


def make_loader(library: str, workload: str) -> torch.utils.data.DataLoader:
    import stoker

    spec = WORKLOADS[workload]
    kind = stoker.DataLoader if library == "Stoker" else torch.utils.data.DataLoader
    return kind(spec.build(2_000), spec.batch_size, shuffle=workload != "iterable", num_workers=WORKERS)


def under_lightning(library: str, workload: str, clock: Clock) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return clock(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(clock.parameters())

    extras = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(accelerator="cpu", max_steps=STEPS, **dict.fromkeys(extras, False))
    trainer.fit(Module(), make_loader(library, workload))


def under_fabric(library: str, workload: str, clock: Clock) -> None:
    import lightning

    from stoker.integrations.fabric import prepare

    fabric, loader = lightning.Fabric(accelerator="cpu"), make_loader(library, workload)
    loader = prepare(fabric, loader) if library == "Stoker" else fabric.setup_dataloaders(loader)
    for batch in islice(loader, STEPS):
        fabric.backward(clock(**batch)["loss"])


def under_accelerate(library: str, workload: str, clock: Clock) -> None:
    from accelerate import Accelerator

    from stoker.integrations.accelerate import prepare

    accelerator, loader = Accelerator(cpu=True), make_loader(library, workload)
    loader = prepare(accelerator, loader) if library == "Stoker" else accelerator.prepare(loader)
    for batch in islice(loader, STEPS):
        accelerator.backward(clock(**batch)["loss"])


def under_transformers(library: str, workload: str, clock: Clock) -> None:
    from transformers import PrinterCallback, Trainer, TrainingArguments

    from stoker.integrations.transformers import StokerTrainerMixin

    class StokerTrainer(StokerTrainerMixin, Trainer):
        pass

    spec = WORKLOADS[workload]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=spec.batch_size,
            dataloader_num_workers=WORKERS,
            max_steps=STEPS,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
            disable_tqdm=True,
        )
        kind = StokerTrainer if library == "Stoker" else Trainer
        trainer = kind(clock, arguments, train_dataset=spec.build(2_000))
        trainer.remove_callback(PrinterCallback)
        trainer.train()


FRAMEWORKS = {
    "Lightning": under_lightning,
    "Fabric": under_fabric,
    "Accelerate": under_accelerate,
    "transformers": under_transformers,
}


def measure(workloads: list[str], libraries: list[str], repeats: int) -> dict[str, dict[str, list[float]]]:
    """Mean milliseconds between steps. All in one process, since importing a framework outlasts its runs."""
    import logging

    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results: dict[str, dict[str, list[float]]] = {}
    for name, train in FRAMEWORKS.items():
        for workload in workloads:
            progress(label := f"{name}, {workload}")
            results[label] = {library: [] for library in libraries}
            for library in libraries * repeats:
                train(library, workload, clock := Clock())
                results[label][library].append(mean(clock.gaps[WARM_UP:]) * 1e3)
    return results


def run(options: Options) -> Iterator[Table]:
    workloads = list(filter(options.wants, DATA))
    if not workloads:
        return
    libraries = ["Stoker"] if options.stoker_only else ["Stoker", "torch"]
    rows = []
    for label, waits in in_fresh_process(measure, workloads, libraries, options.repeats, timeout=300).items():
        rows.append({"workload": label, **{library: with_spread(each) for library, each in waits.items()}})
        if "torch" in waits:
            rows[-1]["ratio"] = times(median(waits["Stoker"]) / median(waits["torch"]))
    yield Table(
        "Milliseconds between two training steps under a framework",
        rows,
        f"{WORKERS} workers, the same arguments, and a step that sleeps for {STEP_SECONDS * 1e3:g} ms. "
        "The time includes the framework's own work, which is the same with both loaders.",
    )
