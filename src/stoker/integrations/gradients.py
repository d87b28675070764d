"""Accumulated gradients, for a checkpoint that the user's loop takes between two optimizer steps."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from stoker._compat.torch import version_of

Gradients = list[torch.Tensor | None]  # by parameter

MISSING = (
    "it was saved between two optimizer steps, and lacks accumulated gradients, as it does for a sharded "
    "model. Save just after an optimizer step."
)

_SHARDING = ("DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy", "XLAFSDPStrategy")

# For each optimizer, the first gradient of its latest step, and that tensor's version.
_used: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[torch.Tensor], int]] = weakref.WeakKeyDictionary()
_steps = 0


@functools.cache
def follow_optimizers() -> None:
    """From now on, tell gradients that still wait for a step from those that one has used."""
    register_optimizer_step_post_hook(_note_step)


def steps() -> int:
    """Of all optimizers, since `follow_optimizers`."""
    return _steps


def is_sharding(strategy: object) -> bool:
    """Of a strategy of Lightning's or Fabric's: each rank has only a part of each gradient."""
    return any(base.__name__ in _SHARDING for base in type(strategy).__mro__)


def parameters_of(optimizers: Iterable[Any]) -> list[torch.Tensor]:
    return [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]


def first_with_gradient(optimizer: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The first of its parameters that has a gradient, and that gradient."""
    for group in getattr(optimizer, "param_groups", ()):
        for parameter in group["params"]:
            if parameter.grad is not None:
                return parameter, parameter.grad
    return None


def are_pending(parameters: Iterable[torch.Tensor]) -> bool:
    """Many loops leave the used gradients until their next backward pass, and those need no saving."""
    gradients = [each.grad for each in parameters if each.grad is not None]
    used = {id(reference()): version for reference, version in _used.values()}
    known = [each for each in gradients if id(each) in used]
    if known and all(version_of(each) == used[id(each)] for each in known):
        return False
    return any(map(_is_nonzero, gradients))  # or zero_grad has left zeros


def capture(parameters: Iterable[torch.Tensor]) -> Gradients:
    return [None if each.grad is None else each.grad.detach().to("cpu", copy=True) for each in parameters]


def of_rank(by_rank: Sequence[Gradients], rank: int, world: int) -> Gradients:
    return by_rank[rank] if len(by_rank) == world else mean(by_rank)


def mean(by_rank: Iterable[Gradients]) -> Gradients:
    """What each rank starts from on another number of ranks, since a step averages over them."""
    total: Gradients = []
    count = 0
    for gradients in by_rank:
        pairs = zip(total or [None] * len(gradients), gradients, strict=True)
        total, count = [a if b is None else b if a is None else a + b for a, b in pairs], count + 1
    return [None if each is None else each / count for each in total]


class Loaded:
    """Saved gradients, which the parameters get at once, and again as the interrupted pass goes on.

    A loop often calls `zero_grad` in between, for the start of an epoch.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], gradients: Gradients) -> None:
        self._pairs, self._steps = list(zip(parameters, gradients, strict=True)), _steps
        self._restore()

    def resume(self) -> None:
        if self._steps == _steps and not are_pending(parameter for parameter, _ in self._pairs):
            self._restore()
        self._pairs = []

    def _restore(self) -> None:
        for parameter, gradient in self._pairs:
            parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)


def _is_nonzero(gradient: Any) -> bool:
    local = gradient.to_local() if hasattr(gradient, "to_local") else gradient  # a DTensor's
    return local.is_sparse or bool(local.any())


def _note_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    global _steps
    if torch.compiler.is_compiling():
        return
    _steps += 1
    if found := first_with_gradient(optimizer):
        _used[optimizer] = (weakref.ref(found[1]), version_of(found[1]))
