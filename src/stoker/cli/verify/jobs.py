"""What `stoker verify` runs in its hosts. Each job calls the factory afresh."""

from __future__ import annotations

import ctypes
import io
import itertools
from collections.abc import Iterator
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch

from stoker import global_rng
from stoker.checks import is_read_in_chunks
from stoker.cli.fields import fields_of, leaf
from stoker.cli.host import BadTarget
from stoker.cli.subject import Emit, Subject, seed_globals, user_objects
from stoker.cli.verify.causes import Checksums, Evidence
from stoker.cli.verify.checks import Run, Step
from stoker.fetch.generator_watch import checksum_of
from stoker.loader.data_loader import DataLoader
from stoker.pipeline.api import Pipeline
from stoker.state import private_rng
from stoker.state.contents import Contents
from stoker.state.serialize import is_stateful
from stoker.state.walk import Place, Walk

_EPOCHS = 2
_WORKERS = 2
_GLIMPSE = 8  # batches for each worker
_HASHED_BYTES = 256 << 20
_HASHED_ITEMS = 10_000
_PROBED_BATCHES = 2
_ABOUT_THE_DATA = ("shared-generator", "unsharded-stream")


def unbroken(subject: Subject, emit: Emit, batch_size: int, batches: int, saves: bool) -> None:
    loader, notes = _loader(subject, batch_size, 1 + saves)
    run, held = Run(notes), None
    for step, batch in _steps(loader, 0, 0, batches):
        if held is not None and not run.changed_later:
            run.changed_later = run.steps[-1].difference(fields_of(held))
        run.steps.append(step)
        held = batch
        if saves:
            torch.save((loader.state_dict(), global_rng.capture()), file := io.BytesIO())
            step.checkpoint = file.getvalue()
    if not run.steps:
        raise BadTarget("it gives no batches")
    in_first = sum(step.epoch == 0 for step in run.steps)
    if in_first == batches:
        run.notes.append(f"Only the first {batches} batches of epoch 0 were checked; --batches allows more.")
    elif in_first == len(run.steps):
        run.notes.append("The second epoch gave no batches: the data can be read only once.")
    places = {1, (in_first + 1) // 2, in_first, (in_first + len(run.steps) + 1) // 2}
    for received, step in enumerate(run.steps, 1):
        if received not in places or received == len(run.steps):
            step.checkpoint = b""
    if saves and isinstance(loader, DataLoader):
        run.is_stream, run.workers = subject.is_stream, loader.num_workers
        if in_first == batches:  # enough of the next epoch for its random numbers to be compared
            loader.set_epoch(1)
            for _ in itertools.islice(loader, _GLIMPSE * loader.num_workers):
                pass
        run.findings = [each for each in loader.stats().findings if each.kind in _ABOUT_THE_DATA]
    emit(run)


def resumed(subject: Subject, emit: Emit, batch_size: int, batches: int, last: Step) -> None:
    loader, notes = _loader(subject, batch_size, 3)
    state, trainers = torch.load(io.BytesIO(last.checkpoint), weights_only=False)
    if not _is_seeded(loader):
        global_rng.restore(trainers)
    loader.load_state_dict(state)
    emit(Run(notes, [step for step, _ in _steps(loader, last.epoch, last.number + 1, batches)]))


def evidence(subject: Subject, emit: Emit, batch_size: int) -> None:
    """Load a little in this process, and see what that changes."""
    loader, _ = _loader(subject, batch_size, 1)
    if isinstance(loader, Pipeline):
        return
    roots = user_objects(loader)
    is_threaded = loader.concurrency > 1 or (loader.executor == "thread" and loader.num_workers > 0)
    if loader.seed is not None and not subject.is_stream:
        # As the loader does, so that their own seeds do not matter.
        for generator in Contents(roots).generators.values():
            private_rng.seed(generator, bytes(32))
    found = Evidence(_checksums(roots), is_threaded)
    emit(found)
    options: dict[str, Any] = {"batch_size": loader.batch_size}
    if not subject.is_stream:
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        seed_globals(1)
        indices = list(itertools.islice(getattr(loader, name), _PROBED_BATCHES))
        found.order = leaf(repr(indices))[0]
        options = {name: indices, "batch_size": None if name == "sampler" else 1}
    plain = DataLoader(**roots, **options)
    seed_globals(1)
    batches = iter(plain)
    watch = global_rng.Watch()
    found.batches = [fields_of(batch) for batch in itertools.islice(batches, _PROBED_BATCHES)]
    found.draws_globally = bool(watch.changes())
    found.after = _checksums(roots)
    emit(found)


def _loader(subject: Subject, batch_size: int, run: int) -> tuple[Any, list[str]]:
    loader, notes = subject.build(), []
    if not isinstance(loader, (DataLoader, Pipeline)):
        arguments = subject.arguments(batch_size)
        if subject.is_loader:
            notes.append("The loader is not Stoker's, so a stoker.DataLoader with its arguments was checked.")
        else:
            arguments |= {"num_workers": _WORKERS, "seed": 0}
            listed = ", ".join(f"{name}={value}" for name, value in arguments.items())
            notes.append(f"The dataset was loaded with {listed}.")
        loader = DataLoader(subject.dataset, **arguments)
    if isinstance(loader, DataLoader) and not loader.in_order:
        loader.in_order = True
        notes.append("With in_order=False the order depends on timing, so in_order=True was checked.")
    if _is_seeded(loader):
        seed_globals(run)  # they must not matter
    elif isinstance(loader, DataLoader):
        notes.append(
            "Without seed=, this holds only if the trainer seeds, saves and restores the global generators."
        )
    return loader, notes


def _is_seeded(loader: Any) -> bool:
    return getattr(loader, "seed", None) is not None or is_read_in_chunks(getattr(loader, "dataset", None))


def _steps(loader: Any, first_epoch: int, received: int, count: int) -> Iterator[tuple[Step, Any]]:
    for epoch in range(first_epoch, _EPOCHS):
        loader.set_epoch(epoch)
        for number, batch in enumerate(loader, received if epoch == first_epoch else 0):
            yield Step(epoch, number, fields_of(batch)), batch
            count -= 1
            if count <= 0:
                return


def _checksums(roots: dict[str, Any]) -> Checksums:
    """The kind and a checksum of what the user's objects hold."""
    found: Checksums = {}

    def notice(value: Any, place: Place) -> bool:
        if private_rng.is_generator(value):
            found[place.path] = ("generator", str(checksum_of({"": value})))
        elif not any(map(is_stateful, place.outer[1:])):  # checkpoints hold what is inside those
            found.update(_described(place.path, value))
            if not place.is_variable:  # the walk passes over floats
                floats = {
                    name: item for name, item in getattr(value, "__dict__", {}).items() if type(item) is float
                }
                found.update(
                    {f"{place.path}.{name}": ("number", repr(item)) for name, item in floats.items()}
                )
        return False

    Walk(roots, notice)
    return found


def _described(path: str, value: Any) -> Checksums:
    if isinstance(value, (int, itertools.count)):
        return {path: ("number", repr(value))}
    if isinstance(value, (Synchronized, ctypes._SimpleCData)):  # noqa: SLF001 (documented)
        return {path: ("number", repr(value.value))}
    if isinstance(value, (torch.Tensor, np.ndarray)) and value.nbytes <= _HASHED_BYTES:
        return {path: ("data", leaf(value)[0])}
    if type(value) in (list, dict):
        items = itertools.islice(value.values() if isinstance(value, dict) else value, _HASHED_ITEMS)
        sums = [
            leaf(item)[0] for item in items if isinstance(item, (str, int, float, torch.Tensor, np.ndarray))
        ]
        return {path: ("data", leaf([len(value), sums])[0])}
    return {}
