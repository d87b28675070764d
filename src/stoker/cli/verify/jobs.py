"""What `stoker verify` runs in its hosts. Each job calls the factory afresh."""

from __future__ import annotations

import ctypes
import dataclasses
import hashlib
import io
import itertools
import pickle
from collections.abc import Iterator, Mapping
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch

from stoker import global_rng
from stoker.cli.host import BadTarget
from stoker.cli.subject import Emit, Subject, seed_globals
from stoker.cli.verify.causes import Contents, Evidence
from stoker.cli.verify.checks import Fields, Run, Step
from stoker.diagnostics.contents import walk
from stoker.fetch.lazy import LazyDataset
from stoker.fetch.stored_generators import checksum, is_private_generator, state_of
from stoker.loader.data_loader import DataLoader
from stoker.pipeline.api import Pipeline
from stoker.state.serialize import is_stateful

_EPOCHS = 2
_WORKERS = 2
_OBJECTS = 500
_HASHED_BYTES = 256 << 20
_HASHED_ITEMS = 10_000
_PROBED_BATCHES = 2
_ABOUT_THE_DATA = ("shared-generator", "unsharded-stream")
_DEEPEST = 12
_SCALARS = (str, bytes, int, float, complex, type(None))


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
    run.findings = [each for each in loader.stats().findings if each.kind in _ABOUT_THE_DATA]
    emit(run)


def resumed(subject: Subject, emit: Emit, batch_size: int, batches: int, last: Step) -> None:
    loader, notes = _loader(subject, batch_size, 3)
    state, trainers = torch.load(io.BytesIO(last.checkpoint), weights_only=False)
    if getattr(loader, "seed", None) is None:
        global_rng.restore(trainers)
    loader.load_state_dict(state)
    emit(Run(notes, [step for step, _ in _steps(loader, last.epoch, last.number + 1, batches)]))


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
            listed = ", ".join(f"{name}={value}" for name, value in arguments.items())
            notes.append(f"The dataset was loaded with {listed}.")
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


def _contents(roots: dict[str, Any]) -> Contents:
    """The kind and a checksum of what the user's objects hold."""
    contents = {}
    for path, value in walk(roots, _OBJECTS):
        if is_private_generator(value):
            contents[path] = ("generator", str(checksum(state_of(value))))
        elif isinstance(value, (int, float, itertools.count)):
            contents[path] = ("number", repr(value))
        elif isinstance(value, (Synchronized, ctypes._SimpleCData)):  # noqa: SLF001 (documented)
            contents[path] = ("number", repr(value.value))
        elif isinstance(value, (torch.Tensor, np.ndarray)) and value.nbytes <= _HASHED_BYTES:
            contents[path] = ("data", leaf(value)[0])
        elif type(value) in (list, dict):
            items = list(value.values() if isinstance(value, dict) else value)
            plain = (str, int, float, torch.Tensor, np.ndarray)
            sums = [leaf(item)[0] for item in items[:_HASHED_ITEMS] if isinstance(item, plain)]
            contents[path] = ("data", leaf([len(items), sums])[0])
    return contents


def fields_of(value: Any, path: str = "batch", depth: int = _DEEPEST) -> Fields:
    """A batch as a checksum for each of its fields, which can be compared between processes."""
    parts = _parts(value) if depth else None
    if not parts:
        return {path: leaf(value)}
    fields: Fields = {}
    for name, part in parts:
        fields |= fields_of(part, path + name, depth - 1)
    return fields


def leaf(value: Any) -> tuple[str, str]:
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, (np.ndarray, np.generic)):
        array = np.asarray(value)
        content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return _array(f"{array.dtype}{list(array.shape)}", content, array.flat[:3].tolist())
    if isinstance(value, (set, frozenset)):
        value = sorted(map(repr, value))
    if isinstance(value, (*_SCALARS, list, tuple, dict)):
        return _checksum(repr(value).encode(errors="backslashreplace")), f"{value!r:.60}"
    try:
        content = value.tobytes() if hasattr(value, "tobytes") else pickle.dumps(value)
    except Exception:  # nothing can be known of it but its type
        content = type(value).__name__.encode()
    return _checksum(content), f"a {type(value).__name__}"


def _parts(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", item) for name, item in zip(value._fields, value, strict=True)]
    if isinstance(value, (list, tuple)):
        is_flat = len(value) > 16 and all(isinstance(item, _SCALARS) for item in value)
        return None if is_flat else [(f"[{number}]", item) for number, item in enumerate(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if isinstance(value, (torch.Tensor, np.ndarray)) or callable(value) or hasattr(value, "tobytes"):
        return None
    return [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]


def _tensor(tensor: torch.Tensor) -> tuple[str, str]:
    if tensor.is_nested:
        return leaf([_tensor(part)[0] for part in tensor.unbind()])[0], "a nested tensor"
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = plain.cpu().resolve_conj().resolve_neg().as_subclass(torch.Tensor).reshape(-1)
    flat = flat.clone(memory_format=torch.contiguous_format) if flat.stride() != (1,) else flat
    kind = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    return _array(kind, flat.view(torch.uint8).numpy().data, flat[:3].tolist())


def _array(kind: str, content: Any, first: list[Any]) -> tuple[str, str]:
    shown = ", ".join(f"{item:.6g}" if isinstance(item, float) else f"{item!r:.20}" for item in first)
    return kind + _checksum(content), f"{kind} starting {shown}"


def _checksum(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:24]
