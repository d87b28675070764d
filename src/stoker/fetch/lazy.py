"""A dataset that each worker builds for itself."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

from torch.utils.data import Dataset, IterableDataset

from stoker import global_rng
from stoker.call_context import this_thread
from stoker.state.serialize import is_stateful

T_co = TypeVar("T_co", covariant=True)


class LazyDataset(Dataset[T_co]):
    """The map-style dataset `factory(*args, **kwargs)`, built inside each worker.

    For datasets that hold what cannot be forked or pickled: open files, connections, decoders.

    Args:
        factory: A class or function that returns a map-style dataset.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        length: The dataset's length. Without it, the trainer builds one to ask, and drops it again.

    Example:
        >>> dataset = stoker.LazyDataset(Records, args=("records.lmdb",), length=1_000_000)
        >>> loader = stoker.DataLoader(dataset, batch_size=32, num_workers=4)
    """

    def __init__(
        self,
        factory: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        length: int | None = None,
    ) -> None:
        if not callable(factory):
            raise TypeError(f"factory must be a class or function that makes the dataset, got {factory!r}")
        if isinstance(args, (str, bytes)):
            raise TypeError(f"args must be a tuple of arguments, such as ({args!r},)")
        if length is not None and operator.index(length) < 0:
            raise ValueError(f"length must not be negative, got {length}")
        self.factory, self.args, self.kwargs = factory, tuple(args), dict(kwargs or {})
        self.length = length
        self.keeps_state = is_stateful(factory)  # as far as the trainer can tell
        # By process. A forked worker keeps the trainer's too: dropping it could close a shared connection.
        self._built: dict[int, Any] = {}

    def build(self) -> Any:
        """A new copy of the dataset."""
        dataset = self.factory(*self.args, **self.kwargs)
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"The factory must return a map-style dataset, but it returned a {type(dataset).__name__}. "
                "An iterable dataset can open what it needs in its own __iter__."
            )
        return dataset

    def instance(self) -> Any:
        """This process's copy, built on first use."""
        pid = os.getpid()
        if pid not in self._built:
            self._built[pid] = self.build()
        return self._built[pid]

    def __getitem__(self, index: Any) -> T_co:
        sample: T_co = self.instance()[index]
        return sample

    def __len__(self) -> int:
        if self.length is None:
            with nullcontext() if this_thread.background else global_rng.preserved():
                dataset = self.instance() if self._built else self.build()
            self.length, self.keeps_state = len(dataset), is_stateful(dataset)
        return self.length

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_built": {}}
