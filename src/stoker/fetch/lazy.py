"""A dataset that each process builds for itself."""

from __future__ import annotations

import gc
import operator
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch.utils.data import Dataset, IterableDataset

from stoker import global_rng
from stoker.interrupts import is_interrupt
from stoker.resources import this_process
from stoker.state.serialize import is_stateful

T_co = TypeVar("T_co", covariant=True)
_built: weakref.WeakValueDictionary[int, _Copy] = weakref.WeakValueDictionary()  # of all lazy datasets


class LazyDataset(Dataset[T_co]):
    """The map-style dataset `factory(*args, **kwargs)`, built once in each process that uses it.

    For datasets that hold what cannot be forked or pickled: open files, connections, decoders. The threads
    of a process share its copy, and a forked worker never uses the trainer's.

    Args:
        factory: A class or function that returns a map-style dataset.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        length: The dataset's length. Without it, the trainer builds its own copy to ask.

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
        self._copies: dict[int, _Copy] = {}

    def instance(self) -> Any:
        """This process's copy, built on first use."""
        copy = self._copies.get(this_process.pid)
        return copy.dataset if copy and copy.is_read else self._open(to_read=True)

    @property
    def _built_here(self) -> Any:
        """For `state.walk`: this process's copy, once it is read."""
        copy = self._copies.get(this_process.pid)
        return copy.dataset if copy and copy.is_read else None

    def __getitem__(self, index: Any) -> T_co:
        sample: T_co = self.instance()[index]
        return sample

    def __len__(self) -> int:
        if self.length is None:
            with global_rng.preserved_if_own():
                dataset = self._open(to_read=False)
            self.length, self.keeps_state = len(dataset), is_stateful(dataset)
        return self.length

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_copies": {}}

    def _open(self, *, to_read: bool) -> Any:
        copy = self._copies.setdefault(this_process.pid, _Copy(self.factory))
        with copy.lock:
            if copy.dataset is None:
                copy.dataset = self._build()
                _built[id(copy)] = copy
            copy.is_read |= to_read
            return copy.dataset

    def _build(self) -> Any:
        dataset = self._call_factory()
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"The factory must return a map-style dataset, but it returned a {type(dataset).__name__}. "
                "An iterable dataset can open what it needs in its own __iter__."
            )
        return dataset

    def _call_factory(self) -> Any:
        """A copy that is not read here may hold a handle that opens only once. Then it has to give way."""
        try:
            return self.factory(*self.args, **self.kwargs)
        except Exception as error:
            if is_interrupt(error):
                raise
            dropped = [copy.drop_if_unused(self.factory) for copy in list(_built.values())]
            if not any(dropped):
                raise
        gc.collect()
        return self.factory(*self.args, **self.kwargs)


class _Copy:
    """One process's copy of a `LazyDataset`. Its threads share it."""

    def __init__(self, factory: Callable[..., Any]) -> None:
        self._factory, self._pid = factory, this_process.pid
        self.lock = threading.RLock()
        self.dataset: Any = None
        self.is_read = False  # or else it was built only for its length

    def drop_if_unused(self, failed_factory: Callable[..., Any]) -> bool:
        """True if it was dropped. Of the trainer's copies, a worker drops only those of that factory."""
        if self.dataset is None:
            return False
        if self._pid != this_process.pid:  # its lock may have been held at the fork
            self.dataset = None if self._factory is failed_factory else self.dataset
        else:
            with self.lock:
                self.dataset = self.dataset if self.is_read else None
        return self.dataset is None
