"""A training loop that records its batches, for any library's loader."""

import contextlib
import hashlib
import io
from collections.abc import Mapping

import monai
import numpy as np
import torch
import torch_geometric

import stoker
from support.resuming import seed_trainer, set_trainer_generators, trainer_generators
from support.torch_oracle import draws

EPOCHS = 3
WORKERS = {
    "none": {"num_workers": 0, "persistent_workers": False},
    "new": {"num_workers": 2, "persistent_workers": False},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def fingerprint(value):
    """Short, and equal only for values with the same types, shapes and bits."""
    kind = type(value).__name__
    if isinstance(value, torch_geometric.data.data.BaseData):
        return kind, fingerprint(value.to_dict())
    if isinstance(value, monai.data.MetaTensor):
        return kind, fingerprint(value.as_tensor()), fingerprint(value.affine), len(value.applied_operations)
    if isinstance(value, torch.Tensor | np.ndarray):
        array = np.asarray(value.float() if value.dtype is torch.bfloat16 else value)
        return f"{kind} {value.dtype} {array.shape} {hashlib.sha1(array.tobytes()).hexdigest()[:10]}"
    if isinstance(value, Mapping):
        return kind, *((key, fingerprint(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return kind, *map(fingerprint, value)
    return value


@contextlib.contextmanager
def library_loader(build, files, workers, own_seed=None, trainer_seed=0, **options):
    """The library's own loader, at the start of a program."""
    seed_trainer(trainer_seed)
    loader = build(files, own_seed, **WORKERS[workers] | options)
    try:
        yield loader
    finally:
        # torch takes ten seconds to stop persistent workers from inside a garbage collection.
        if (iterator := getattr(loader, "loader", loader)._iterator) is not None:
            iterator._shutdown_workers()
        if build.__name__.startswith("lmdb"):
            loader.dataset.close()


@contextlib.contextmanager
def stoker_loader(build, files, workers, own_seed=None, trainer_seed=0, **options):
    with (
        library_loader(build, files, workers, own_seed, trainer_seed) as theirs,
        stoker.DataLoader.from_torch(theirs, **options) as loader,
    ):
        yield loader


def train(loader, epochs=EPOCHS, after_step=None):
    """(epoch, batch, the loop's own random numbers) for each step. The loop draws, as dropout does."""
    steps = []
    for epoch in range(getattr(loader, "epoch", 0), epochs):
        if hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(epoch)
        for batch in loader:
            steps.append((epoch, fingerprint(batch), draws()))
            if after_step:
                after_step(len(steps))
    return steps


def batches_by_epoch(steps):
    return [[batch for epoch, batch, _ in steps if epoch == wanted] for wanted in range(steps[-1][0] + 1)]


def checkpoint(loader):
    torch.save(loader.state_dict(), file := io.BytesIO())
    return file.getvalue(), trainer_generators()


def resume(loader, saved):
    loader.load_state_dict(torch.load(io.BytesIO(saved[0])))
    set_trainer_generators(saved[1])
