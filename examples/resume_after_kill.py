"""Train, get killed in the middle of an epoch, resume, and end with the weights of an unbroken run.

The data is shuffled and augmented, and the resumed run even has another number of workers.

    python examples/resume_after_kill.py
"""

import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset

import stoker

EPOCHS = 3
SAVE_EVERY = 5
KILL_AT = 27


class NoisyPoints(Dataset):
    def __init__(self) -> None:
        self.points = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        point = self.points[index]
        return point + 0.1 * torch.randn(8), int(point.sum() > 0)


def train(path: Path, workers: int, kill_at: int | None = None) -> None:
    """Goes on from the checkpoint at `path`, if there is one, and leaves the final one there."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = stoker.DataLoader(NoisyPoints(), batch_size=16, shuffle=True, num_workers=workers, seed=0)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    def save(epoch: int, step: int) -> None:
        checkpoint = {name: part.state_dict() for name, part in parts.items()}
        checkpoint |= {"epoch": epoch, "step": step, "dropout": torch.get_rng_state()}
        torch.save(checkpoint, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)  # a kill never leaves half a checkpoint

    first_epoch = step = 0
    if path.exists():
        checkpoint = torch.load(path, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        torch.set_rng_state(checkpoint["dropout"])
        first_epoch, step = checkpoint["epoch"], checkpoint["step"]
        print(f"resuming at step {step}, inside epoch {first_epoch}", flush=True)

    for epoch in range(first_epoch, EPOCHS):
        for points, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(points), labels).backward()
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0:
                save(epoch, step)
            if step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
    save(EPOCHS, step)


def in_new_process(path: Path, workers: int, kill_at: int | None = None) -> int | None:
    process = multiprocessing.Process(target=train, args=(path, workers, kill_at))
    process.start()
    process.join()
    return process.exitcode


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        unbroken, broken = Path(folder, "unbroken.pt"), Path(folder, "broken.pt")
        assert in_new_process(unbroken, workers=2) == 0
        assert in_new_process(broken, workers=2, kill_at=KILL_AT) == -signal.SIGKILL
        print(f"killed at step {KILL_AT}", flush=True)
        assert in_new_process(broken, workers=1) == 0
        expected, resumed = (torch.load(path, weights_only=True)["model"] for path in (unbroken, broken))
    if not all(torch.equal(expected[name], resumed[name]) for name in expected):
        raise SystemExit("the weights differ")
    print("the weights are equal, bit for bit")


if __name__ == "__main__":
    main()
