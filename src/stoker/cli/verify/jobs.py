"""What `stoker verify` runs in its hosts. Each job calls the factory afresh."""

from __future__ import annotations

import ctypes
import io
import itertools
from collections.abc import Callable, Iterator
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch

from stoker.cli.host import BadTarget
from stoker.cli.subject import Subject, seed_globals
from stoker.cli.verify.causes import Evidence
from stoker.cli.verify.checks import Checkpoint, Run, Step
from stoker.cli.verify.fields import fields_of, leaf
from stoker.fetch.lazy import LazyDataset
from stoker.fetch.stored_generators import checksum, is_private_generator, state_of
from stoker.loader.data_loader import DataLoader
from stoker.observe.contents import walk
from stoker.order import generators
from stoker.order.stored import is_stateful
from stoker.pipeline.api import Pipeline

Emit = Callable[[Any], None]

_EPOCHS = 2
_WORKERS = 2
_OBJECTS = 500
_HASHED_BYTES = 256 << 20
_HASHED_ITEMS = 10_000
_PROBED_BATCHES = 2


def unbroken(subject: Subject, emit: Emit, batch_size: int, batches: int, saves: bool) -> None:
    loader, notes = _loader(subject, batch_size, 1 + saves)
    run, held = Run(notes), None
    checkpoints = []
    for step, batch in _steps(loader, 0, 0, batches):
        if held is not None and not run.changed_later:
            run.changed_later = run.steps[-1].difference(fields_of(held))
        run.steps.append(step)
        held = batch
        if saves:
            checkpoints.append(_checkpoint(loader, len(run.steps), step))
    if not run.steps:
        raise BadTarget("it gives no batches")
    in_first = sum(step.epoch == 0 for step in run.steps)
    if in_first == batches:
        run.notes.append(f"Only the first {batches} batches of epoch 0 were checked; --batches allows more.")
    elif in_first == len(run.steps):
        run.notes.append("The second epoch gave no batches: the data can be read only once.")
    places = {1, (in_first + 1) // 2, in_first, (in_first + len(run.steps) + 1) // 2}
    run.checkpoints = [each for each in checkpoints if each.received in places - {len(run.steps)}]
    run.findings = [
        each for each in loader.stats().findings if each.kind in ("shared-generator", "unsharded-stream")
    ]
    emit(run)


def resumed(subject: Subject, emit: Emit, batch_size: int, batches: int, saved: Checkpoint) -> None:
    loader, notes = _loader(subject, batch_size, 3)
    state, trainers = torch.load(io.BytesIO(saved.state), weights_only=False)
    if getattr(loader, "seed", None) is None:
        generators.restore(trainers)
    loader.load_state_dict(state)
    emit(
        Run(
            notes, [step for step, _ in _steps(loader, saved.epoch, saved.in_epoch, batches - saved.received)]
        )
    )


def evidence(subject: Subject, emit: Emit, batch_size: int) -> None:
    """Load a little in this process, and see what that changes."""
    loader, _ = _loader(subject, batch_size, 1)
    if isinstance(loader, Pipeline):
        return
    dataset = loader.dataset.instance() if isinstance(loader.dataset, LazyDataset) else loader.dataset
    roots = {"dataset": dataset, "collate_fn": loader.collate_fn, "batch_transform": loader.batch_transform}
    is_threaded = loader.concurrency > 1 or (
        loader.executor == "thread" if loader.num_workers else loader.device is not None
    )
    found = Evidence(_contents(roots), is_threaded, is_stateful(dataset))
    emit(found)
    options: dict[str, Any]
    if not subject.is_stream:
        source = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        seed_globals(1)
        indices = [batch for batch, _ in zip(source, range(_PROBED_BATCHES), strict=False)]
        found.order = leaf(repr(indices))[0]
        options = (
            {"batch_size": None, "sampler": indices}
            if loader.batch_sampler is None
            else {"batch_sampler": indices}
        )
    else:
        options = {"batch_size": loader.batch_size}
    plain = DataLoader(
        dataset, collate_fn=loader.collate_fn, batch_transform=loader.batch_transform, **options
    )
    seed_globals(1)
    batches = iter(plain)
    watch = generators.Watch()
    found.batches = [fields_of(batch) for _, batch in zip(range(_PROBED_BATCHES), batches, strict=False)]
    found.draws_globally = bool(watch.changes())
    found.after = _contents(roots)
    emit(found)


def _loader(subject: Subject, batch_size: int, run: int) -> tuple[Any, list[str]]:
    loader, notes = subject.build(), []
    if not isinstance(loader, (DataLoader, Pipeline)):
        arguments = subject.arguments(batch_size)
        if subject.is_loader:
            notes.append("The loader is not Stoker's, so a stoker.DataLoader with its arguments was checked.")
        else:
            arguments |= {"num_workers": _WORKERS, "seed": 0}
            notes.append(
                f"The dataset was loaded with {', '.join(f'{k}={v}' for k, v in arguments.items())}."
            )
        loader = DataLoader(subject.dataset, **arguments)
    if isinstance(loader, DataLoader) and not loader.in_order:
        loader.in_order = True
        notes.append("With in_order=False the order depends on timing, so in_order=True was checked.")
    if getattr(loader, "seed", None) is not None:
        seed_globals(run)  # they must not matter
    elif isinstance(loader, DataLoader):
        notes.append(
            "Without seed=, this holds only if the trainer seeds, saves and restores the global generators."
        )
    return loader, notes


def _steps(loader: Any, first_epoch: int, received: int, count: int) -> Iterator[tuple[Step, Any]]:
    for epoch in range(first_epoch, _EPOCHS):
        loader.set_epoch(epoch)
        for number, batch in enumerate(loader, received if epoch == first_epoch else 0):
            yield Step(epoch, number, fields_of(batch)), batch
            count -= 1
            if count <= 0:
                return


def _checkpoint(loader: Any, received: int, step: Step) -> Checkpoint:
    file = io.BytesIO()
    torch.save((loader.state_dict(), generators.capture()), file)
    return Checkpoint(received, step.epoch, step.number + 1, file.getvalue())


def _contents(roots: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """The kind and a checksum of what the user's objects hold."""
    contents = {}
    for path, value in walk(roots, _OBJECTS):
        if is_private_generator(value):
            contents[path] = ("generator", str(checksum(state_of(value))))
        elif isinstance(value, (int, float, itertools.count)):
            contents[path] = ("number", repr(value))
        elif isinstance(value, (Synchronized, ctypes._SimpleCData)):
            contents[path] = ("number", repr(value.value))
        elif isinstance(value, (torch.Tensor, np.ndarray)) and value.nbytes <= _HASHED_BYTES:
            contents[path] = ("data", leaf(value)[0])
        elif type(value) in (list, dict):
            items = list(value.values() if isinstance(value, dict) else value)
            plain = (str, int, float, torch.Tensor, np.ndarray)
            sums = [leaf(item)[0] for item in items[:_HASHED_ITEMS] if isinstance(item, plain)]
            contents[path] = ("data", leaf([len(items), sums])[0])
    return contents
