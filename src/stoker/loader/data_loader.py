"""`stoker.DataLoader`."""

from __future__ import annotations

import operator
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch.utils.data import Dataset, RandomSampler, Sampler

from stoker.engine.background import Deadline
from stoker.engine.scheduler import DROP_SECONDS
from stoker.loader import options
from stoker.loader.config import Config
from stoker.loader.iterator import LoaderIterator
from stoker.loader.session import Session
from stoker.observe.monitor import Monitor
from stoker.order.ledger import SampleError
from stoker.order.samplers import SeededShuffle, checked_int

if TYPE_CHECKING:
    from typing_extensions import Self

    from stoker.engine.remote.cluster import RayCluster
    from stoker.observe.stats import Stats

T_co = TypeVar("T_co", covariant=True)


class _WarnsOfAccelerate:
    """Accelerate asks for this attribute just before it replaces a loader."""

    def __get__(self, loader: object, kind: type | None = None) -> bool:
        if loader is not None and sys._getframe(1).f_globals.get("__package__") == "accelerate":
            warnings.warn(
                "accelerator.prepare(loader) replaces a stoker.DataLoader with torch's, and drops its "
                "options. Use stoker.integrations.accelerate.prepare(accelerator, loader).",
                stacklevel=2,
            )
        return False


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's DataLoader, with the same arguments and the same batches, on a faster engine.

    Args beyond torch's:
        seed: Makes the order and the noise depend only on this and the position, with any number of workers.
        executor: "process", "thread", "ray" or a `RayCluster`.
        concurrency: Samples fetched at once inside each worker, for map-style data that waits on I/O.
        max_buffer_bytes: The most that is loaded ahead. One batch a worker is always allowed.
        on_error: "raise", "skip" or "replace", for a map-style sample that cannot be fetched.
        max_errors: Bad samples tolerated in an epoch; None for no cap.
        max_retries: Times that one piece of work is redone after its worker died.
        sample_timeout: Seconds on one sample before its worker counts as dead.
        batch_transform: Applied to each batch in the worker, after collation.
        device: Batches arrive on this device.
        device_transform: Applied to each batch on that device, ahead of the trainer.
        device_prefetch: Batches held ready on that device.
        monitor: A folder, or a `Monitor`, for logs of each worker's resources.
        snapshot_every_n_steps: How often a stream's own state is saved; None: never, so a resume replays it.
    """

    _iterator: Any
    _is_accelerate_prepared = _WarnsOfAccelerate()

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        executor: Literal["process", "thread", "ray"] | RayCluster = "process",
        concurrency: int = 1,
        max_buffer_bytes: int | None = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        max_errors: int | None = 100,
        max_retries: int = 3,
        sample_timeout: float | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        device: torch.device | str | int | None = None,
        device_transform: Callable[[Any], Any] | None = None,
        device_prefetch: int = 2,
        monitor: Monitor | str | os.PathLike[str] | None = None,
        snapshot_every_n_steps: int | Literal["auto"] | None = "auto",
    ) -> None:
        # Plain attributes of the same names, which is how Lightning finds them when it rebuilds a loader.
        self.seed = seed
        self.executor = executor
        self.concurrency = concurrency
        self.max_buffer_bytes = max_buffer_bytes
        self.on_error = on_error
        self.max_errors = max_errors
        self.max_retries = max_retries
        self.sample_timeout = sample_timeout
        self.batch_transform = batch_transform
        self.device = device
        self.device_transform = device_transform
        self.device_prefetch = device_prefetch
        self.monitor = monitor
        self.snapshot_every_n_steps = snapshot_every_n_steps
        self._session = Session()
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if prefetch_factor is None and self.prefetch_factor is not None:
            vars(self)["prefetch_factor"] = options.DefaultPrefetch(self.prefetch_factor)
        options.check(self)
        if seed is not None and sampler is None and isinstance(self.sampler, RandomSampler):
            shuffled = vars(self)["sampler"] = SeededShuffle(self.sampler.data_source, seed)
            if self.batch_sampler is not None:
                self.batch_sampler.sampler = shuffled  # type: ignore[attr-defined]

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        if self.num_workers == 0 and self.timeout != 0:
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
        if self.num_workers > 0 and self.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter")
        started = time.monotonic()
        iterator: LoaderIterator | None = self._iterator
        if iterator is None:
            options.check(self)
            self.check_worker_number_rationality()
            if self.persistent_workers:
                self._session.history.forget_workers()
            index_source = self.sampler if self.batch_sampler is None else self.batch_sampler
            iterator = LoaderIterator(self._session, Config(self), index_source)
            vars(self)["_iterator"] = iterator if iterator.config.persistent else None
        else:
            iterator.config.refresh(self)
        iterator.restart()
        self._session.consumer.opened(time.monotonic() - started)
        return iterator

    def check_worker_number_rationality(self) -> None:
        """torch's warning about more workers than cores, which says nothing about threads or other hosts."""
        if self.executor == "process":
            super().check_worker_number_rationality()

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the order, of the noise and of the dataset, inside persistent workers too."""
        config = Config(self)
        self._session.history.epochs.set(checked_int("epoch", epoch), config.source, config.dataset)

    def state_dict(self, lag: int = 0) -> dict[str, Any]:
        """What the trainer has received, or had `lag` batches ago. It waits for no worker."""
        if operator.index(lag) < 0:
            raise ValueError(f"lag must not be negative, got {lag}")
        return self._session.history.state(lambda: Config(self), lag)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Have the next pass go on from a state. One that does not fit raises `StateMismatch`.

        With `strict=False` that is a warning, and the loader goes on as well as it can.
        """
        if isinstance(state, Mapping) and not state:
            return
        history, config = self._session.history, Config(self)
        if saved := history.read(state, config, strict=strict):
            reason = "A state was loaded after this iterator was opened. Call iter(loader) again."
            self._session.stop_iterators(Deadline(DROP_SECONDS), reason)
            history.load(saved, config, strict=strict)

    def stats(self) -> Stats:
        """Throughput, waiting and where the time goes, over all passes so far."""
        return self._session.stats()

    @property
    def errors(self) -> list[SampleError]:
        """The samples that `on_error` skipped or replaced in the latest epoch."""
        return list(self._session.history.mark.errors)

    def close(self, timeout: float | None = 5.0) -> bool:
        """Stop all workers and threads; True if they have. The loader can be iterated again."""
        return self._session.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_session": self._session.copy()}
