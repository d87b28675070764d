"""Keeping `torch.set_default_device` away from the indices and batches that a loader makes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.overrides import has_torch_function

CPU = torch.device("cpu")
_AS_IT_IS = nullcontext()


# False unless a default device, or another mode of torch's, is active. It takes 30 ns.
may_be_set: Callable[[], bool] = partial(has_torch_function, (None,))


def on_cpu() -> AbstractContextManager[object]:
    """For a call into torch that makes tensors without naming their device."""
    return CPU if may_be_set() else _AS_IT_IS


def iter_on_cpu(sampler: Iterable[Any]) -> Iterator[Any]:
    """The indices of one of torch's random samplers, which make such calls as they are read."""
    indices = iter(sampler)

    def step() -> Any:
        with CPU:
            return next(indices, None)

    return iter(step, None) if may_be_set() else indices


def draw_seed(generator: torch.Generator | None = None) -> torch.Tensor:
    """One int64, as torch's loader and samplers draw their seeds: by default from the CPU's generator."""
    device = CPU if generator is None else generator.device
    return torch.empty((), dtype=torch.int64, device=device).random_(generator=generator)
