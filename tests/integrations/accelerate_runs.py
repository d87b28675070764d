"""A small training under Accelerate."""

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from framework_data import Net, Run, seed_everything

from stoker.integrations.accelerate import prepare

EPOCHS = 3


def make_accelerator(accumulation=1, **settings):
    configuration = DataLoaderConfiguration(**settings)
    return Accelerator(cpu=True, gradient_accumulation_steps=accumulation, dataloader_config=configuration)


def accelerate_loop(case, folder, checkpoint, make_loader=None):
    accelerator = make_accelerator(case.accumulation, **case.settings)
    seed_everything(accelerator.process_index + (100 if checkpoint else 0))
    net, saved = Net(), {}
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9))
    with prepare(accelerator, make_loader() if make_loader else case.loader()) as loader:

        def save(where):
            if checkpoint is None and loader.epoch < 2:
                accelerator.save_state(path := folder / f"{len(net.seen)}-{where}")
                accelerator.wait_for_everyone()
                saved[path] = len(net.seen)

        if checkpoint:
            accelerator.load_state(checkpoint)
        for _ in range(loader.epoch, EPOCHS):
            for batch in case.batches(loader):
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch)["loss"])
                    optimizer.step()
                    optimizer.zero_grad()
                save("batch")
            save("epoch")
    return Run(net, saved, loader)
