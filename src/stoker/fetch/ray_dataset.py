"""What `cluster.dataset` returns: a stand-in for a dataset that exists only inside the workers."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from stoker._compat import datasets as hugging_face
from stoker._compat import torch as torch_private
from stoker.checks import length_of
from stoker.engine.failure import Failure
from stoker.engine.ray import built
from stoker.engine.ray.actor import SerializedJob
from stoker.engine.ray.backend import offered
from stoker.engine.ray.handle import ActorHandle
from stoker.engine.ray.placement import Placer, Settings
from stoker.errors import StokerError, WorkerDied
from stoker.fetch.lazy import LazyDataset
from stoker.resources import Finalizer
from stoker.state.serialize import is_stateful


class _DatasetInfo(NamedTuple):
    """What the trainer must know of a dataset that it cannot see."""

    token: str  # under which each worker keeps it
    length: int | None
    is_stream: bool
    keeps_state: bool
    takes_epoch: bool
    has_shuffle_buffer: bool


class RemoteDataset(LazyDataset[Any]):
    """The stand-in for a map-style dataset. It keeps the actor that built it until a loader claims that."""

    needs_ray = True

    def __init__(
        self, factory: SerializedJob, info: _DatasetInfo, builder: tuple[Settings, ActorHandle]
    ) -> None:
        super().__init__(built.prepare, (info.token, factory.load), length=info.length)
        self.keeps_state, self.hides_shuffle_buffer = info.keeps_state, info.has_shuffle_buffer
        self.epoch: int | None = None
        self._epochs: tuple[int, ...] = ()  # every call of set_epoch, since one may build on the last
        self._info = info
        self._builder: tuple[Settings, ActorHandle] | None = builder
        self._finalizer = Finalizer(partial(_dismiss_unclaimed, builder[1]))
        builder[1].offer()

    @property
    def set_epoch(self) -> Callable[[int], None]:
        """There only if the real dataset has it. The workers are told as a pass begins."""
        if not self._info.takes_epoch:
            raise AttributeError("The dataset that the workers built has no set_epoch")
        return self._note_epoch

    @property
    def given_epoch(self) -> int | None:
        """In a worker: what the real dataset's `set_epoch` was last given, before the job began."""
        return self._epochs[-1] if self._epochs else None

    def _note_epoch(self, epoch: int) -> None:
        self.epoch, self._epochs = epoch, (*self._epochs, epoch)

    def instance(self) -> Any:
        dataset = built.find(self._info.token)
        if dataset is None:
            raise StokerError(
                "A dataset from cluster.dataset() exists only inside Ray workers: read it through a "
                "loader with executor=cluster, or use stoker.LazyDataset."
            )
        return dataset

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("The dataset that the workers built has no len()")
        return self.length

    def __getstate__(self) -> dict[str, Any]:
        builders = offered.get()
        if builders is not None and self._builder:
            builders.append(self._builder)
        return {**vars(self), "_builder": None, "_finalizer": None, "_is_for_a_worker": builders is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if vars(self).pop("_is_for_a_worker"):
            # The last job's would keep its dataset alive, and make a factory shard.
            torch_private.clear_worker_info()
            token, load_factory = self.args
            built.prepare(token, load_factory, self._epochs)


class RemoteStream(RemoteDataset, IterableDataset[Any]):
    """The stand-in for an `IterableDataset`."""

    def __iter__(self) -> Iterator[Any]:
        stream: IterableDataset[Any] = self.instance()
        return iter(stream)


def remote_dataset(
    settings: Settings, factory: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> RemoteDataset:
    """Build it in one actor, which says what it is, and then waits to become a loader's first worker."""
    checked: LazyDataset[Any] = LazyDataset(factory, args, kwargs)
    body, buffers = SerializedJob.of(partial(factory, *checked.args, **checked.kwargs))
    pickled = SerializedJob(body, [bytes(buffer) for buffer in buffers])  # once, so all build the same
    placer = Placer(settings)
    try:
        handle = ActorHandle(placer.connection, placer.choose(1, [])[0])
    except BaseException:
        placer.connection.release().result()
        raise
    placer.connection.release()  # the actor now keeps it
    try:
        info = _ask(handle, partial(_describe, pickled))
        return (RemoteStream if info.is_stream else RemoteDataset)(pickled, info, (settings, handle))
    except BaseException:
        handle.dismiss()
        raise


def _ask(handle: ActorHandle, question: Callable[[], _DatasetInfo]) -> _DatasetInfo:
    answer = handle.call("ask", SerializedJob.of(question))
    if not answer.wait(max(0.0, handle.due - time.monotonic())):
        handle.check_started()
    answer.wait(None)
    if answer.error:
        death = handle.ended.result()
        raise WorkerDied(f"{death.cause} It was to build the dataset.\n{death.stack}".strip())
    info: _DatasetInfo | Failure = answer.result()
    if isinstance(info, Failure):
        raise info.rebuild()
    return info


def _dismiss_unclaimed(handle: ActorHandle) -> None:
    if handle.claim():
        handle.dismiss()


def _describe(factory: SerializedJob) -> _DatasetInfo:
    token = uuid.uuid4().hex
    dataset = built.prepare(token, factory.load)
    return _DatasetInfo(
        token,
        length_of(dataset),
        isinstance(dataset, IterableDataset),
        is_stateful(dataset),
        callable(getattr(dataset, "set_epoch", None)),
        hugging_face.has_shuffle_buffer(dataset),
    )
