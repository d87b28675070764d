"""Comparing Stoker's loader with torch's: batches, errors and the trainer's generators."""

import collections.abc
import dataclasses
import random
from typing import NamedTuple

import numpy as np
import torch

import stoker

LOADERS = (stoker.DataLoader, torch.utils.data.DataLoader)


class Raised(NamedTuple):
    kind: type
    message: str


def seed_all(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draws():
    """One number from each global generator, which tells their states apart."""
    return random.random(), np.random.rand(), torch.rand(()).item()


def drain(batches):
    """Every batch or error of a pass."""
    iterator, found = iter(batches), []
    while True:
        try:
            found.append(next(iterator))
        except StopIteration:
            return found
        except Exception as error:
            found.append(Raised(type(error), str(error)))


def same_as_torch(run):
    """Call `run` with each loader class under equal generators, compare, and return Stoker's result."""
    results = []
    for loader_class in LOADERS:
        seed_all()
        results.append((run(loader_class), draws()))
    assert_same(*results)
    return results[0][0]


def assert_same(ours, theirs, path="result"):
    """Equal in type, dtype, shape, strides, key order and bits."""
    assert type(ours) is type(theirs), f"{path}: {ours!r:.400} is not like {theirs!r:.400}"
    if isinstance(ours, Raised):
        _assert_same_error(ours, theirs, path)
    elif isinstance(ours, torch.Tensor):
        _assert_same_tensor(ours, theirs, path)
    elif isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), path
        # From Python 3.14, a read-only array stays so on its way from torch's worker.
        assert ours.flags.writeable >= theirs.flags.writeable, path
        np.testing.assert_array_equal(ours, theirs, err_msg=path)
    elif isinstance(ours, collections.abc.Mapping):
        assert list(ours) == list(theirs), path
        for key in ours:
            assert_same(ours[key], theirs[key], f"{path}[{key!r}]")
    elif isinstance(ours, list | tuple | collections.deque):
        assert len(ours) == len(theirs), f"{path}: {len(ours)} items, not {len(theirs)}"
        for position, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{path}[{position}]")
    elif dataclasses.is_dataclass(ours):
        assert_same(vars(ours), vars(theirs), path)
    else:
        assert ours == theirs, f"{path}: {ours!r} != {theirs!r}"


def _assert_same_error(ours, theirs, path):
    cause = theirs.message.strip().splitlines()[-1].split("Error: ")[-1]
    shown = f"{path}: {ours.message[-300:]} is not like {theirs.message[-300:]}"
    if cause == "Trying to resize storage that is not resizable":
        # torch's workers blame their own buffer for unlike samples. Stoker says what torch says without them.
        assert issubclass(ours.kind, RuntimeError), shown
    else:
        assert ours.kind is theirs.kind, shown
        assert cause in ours.message, shown


def _assert_same_tensor(ours, theirs, path):
    for name in ("dtype", "layout", "device", "requires_grad", "is_nested"):
        assert getattr(ours, name) == getattr(theirs, name), f"{path}.{name}"
    if ours.is_nested:
        assert_same(list(ours.unbind()), list(theirs.unbind()), path)
        return
    assert ours.shape == theirs.shape, path
    if ours.is_quantized:
        assert_same(ours.dequantize(), theirs.dequantize(), path)
    elif ours.layout is not torch.strided:
        assert_same(ours.detach().to_dense(), theirs.detach().to_dense(), path)
    elif ours.numel() and not ours.is_meta:
        # A view of a much larger storage travels without the gaps between its elements.
        if theirs.untyped_storage().nbytes() <= 2 * theirs.nbytes and not theirs.is_neg():
            assert _strides(ours) == _strides(theirs), f"{path}.stride()"
        assert torch.equal(_bits(ours), _bits(theirs)), f"{path}: {ours!r:.60} != {theirs!r:.60}"


def _strides(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def _bits(tensor):
    plain = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    return torch.empty(plain.shape, dtype=plain.dtype).copy_(plain).reshape(-1).view(torch.uint8)
