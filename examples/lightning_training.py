"""Train under Lightning's Trainer. Stop it at any time, and the same command goes on exactly.

python examples/lightning_training.py FOLDER [--steps N]
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import Dataset

import stoker


class NoisySine(Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        x = torch.tensor([index / 40])
        return x, x.sin() + 0.1 * torch.randn(1)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1))

    def training_step(self, batch):
        x, y = batch
        return nn.functional.mse_loss(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args(argv)

    lightning.seed_everything(0)
    model = Regression()
    loader = stoker.DataLoader(NoisySine(), batch_size=16, shuffle=True, num_workers=2, seed=0)
    saver = ModelCheckpoint(arguments.folder, every_n_train_steps=10, save_last=True)
    trainer = lightning.Trainer(max_steps=arguments.steps, callbacks=[saver], logger=False)
    last = arguments.folder / "last.ckpt"
    trainer.fit(model, loader, ckpt_path=last if last.exists() else None)

    print(f"Sum of the weights: {sum(weight.sum().item() for weight in model.parameters())}")


if __name__ == "__main__":
    main()
