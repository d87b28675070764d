"""Train a linear probe on the features of a frozen encoder that runs ahead of the trainer.

Workers send images as uint8, a quarter of the bytes of float32. On the device, a side stream normalises
and encodes the next batches while the trainer works on this one. It uses a GPU if there is one.

    python examples/encode_images.py
"""

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

import stoker

CLASSES = 4
FEATURES = 64


class Stripes(Dataset):
    """Noisy stripes, labelled by their direction. A real dataset would decode a file here."""

    def __len__(self) -> int:
        return 512

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        rng, label = stoker.context().rng, index % CLASSES
        rows, columns = np.mgrid[:32, :32]
        angle = np.pi * label / CLASSES
        wave = np.sin(rows * np.cos(angle) + columns * np.sin(angle) + rng.uniform(0, 2 * np.pi))
        pixels = 128 + 80 * wave + rng.normal(0, 20, (3, 32, 32))
        return torch.from_numpy(pixels.clip(0, 255).astype(np.uint8)), label


class Encode(nn.Module):
    """(uint8 images, labels) -> (features, labels). Its random layers stand in for a pretrained model."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(3, FEATURES, 7, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        )

    def forward(self, batch: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = batch
        return self.backbone(images.float() / 127.5 - 1), labels


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dataset = Stripes()
    probe = nn.Linear(FEATURES, CLASSES).to(device)
    optimizer = torch.optim.Adam(probe.parameters(), lr=0.05)
    with stoker.DataLoader(
        dataset,
        batch_size=32,
        shuffle=True,
        seed=0,
        num_workers=2,
        persistent_workers=True,
        device=device,
        device_transform=Encode().eval(),  # Stoker moves it to the device and runs it under no_grad
    ) as loader:
        for epoch in range(3):
            correct = torch.zeros((), dtype=torch.int64, device=device)
            for features, labels in loader:
                logits = probe(features)
                optimizer.zero_grad()
                nn.functional.cross_entropy(logits, labels).backward()
                optimizer.step()
                correct += (logits.argmax(1) == labels).sum()
            print(f"epoch {epoch} on {device}: training accuracy {correct.item() / len(dataset):.0%}")


if __name__ == "__main__":
    main()
