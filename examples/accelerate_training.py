"""Train under Accelerate. Stop it at any time, and the same command goes on exactly.

python examples/accelerate_training.py FOLDER [--steps N]
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import Dataset

import stoker
from stoker.integrations.accelerate import prepare


class NoisySine(Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        x = torch.tensor([index / 40])
        return x, x.sin() + 0.1 * torch.randn(1)


def save(accelerator, folder, step):
    """Under its final name only once it is whole."""
    accelerator.save_state(folder / "partial")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        (folder / "partial").rename(folder / f"step-{step:08}")
    accelerator.wait_for_everyone()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args(argv)

    accelerator = Accelerator()
    set_seed(0)
    model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.01))
    loader = stoker.DataLoader(NoisySine(), batch_size=16, shuffle=True, num_workers=2, seed=0)
    loader = prepare(accelerator, loader)  # accelerator.prepare would refuse it

    step = 0
    if latest := max(arguments.folder.glob("step-*"), default=None):
        accelerator.load_state(latest)
        step = int(latest.name.removeprefix("step-"))

    with loader:
        while step < arguments.steps:
            for x, y in loader:
                accelerator.backward(nn.functional.mse_loss(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                if step % 10 == 0:
                    save(accelerator, arguments.folder, step)
                if step == arguments.steps:
                    break

    accelerator.print(f"Sum of the weights: {sum(weight.sum().item() for weight in model.parameters())}")


if __name__ == "__main__":
    main()
