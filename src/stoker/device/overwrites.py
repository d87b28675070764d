"""Refusing the in-place changes that would make a batch depend on how far ahead the transform runs."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from stoker._compat.torch import version_of


class OverwriteCheck:
    """Follows torch's counts of in-place changes, of a transform's weights and of its latest result."""

    def __init__(self, transform: Any) -> None:
        self._module = transform if isinstance(transform, torch.nn.Module) else None
        self.restart()

    def restart(self) -> None:
        """Between passes anything may change."""
        self._weights: tuple[list[torch.Tensor], list[int]] | None = None
        self._results: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}

    def after_call(self, tensors: Iterable[torch.Tensor], *, is_ahead: bool) -> None:
        """`tensors` are those of the result. Unless `is_ahead`, the trainer is done with the one before."""
        if self._weights is None:
            weights: list[torch.Tensor] = list(self._module.parameters()) if self._module is not None else []
            self._weights = weights, list(map(version_of, weights))
        elif list(map(version_of, self._weights[0])) != self._weights[1]:
            raise ValueError(
                "A parameter of the device transform was changed during the pass. The transform runs ahead "
                "of the trainer, and its parameters are not saved. Call a model that is being trained in the "
                "training loop, and keep what the transform itself changes in a buffer."
            )
        earlier = self._results
        self._results = {
            tensor.data_ptr(): (weakref.ref(tensor), version_of(tensor))
            for tensor in tensors
            if type(tensor) is torch.Tensor and tensor.data_ptr()
        }
        for address in earlier.keys() & self._results.keys() if is_ahead else ():
            tensor, version = earlier[address][0](), earlier[address][1]
            if tensor is not None and version_of(tensor) != version:
                raise ValueError(
                    "The device transform returned the same memory for two batches, so the second overwrote "
                    "the first while the trainer could still need it. Return a clone."
                )
