"""What `cluster.dataset` returns: a stand-in for a dataset that exists only inside the workers."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from stoker.engine.remote import built
from stoker.engine.remote import link as links
from stoker.engine.remote.backend import Settings, offered
from stoker.engine.remote.handle import Handle
from stoker.engine.remote.messages import Parcel
from stoker.engine.remote.placement import Placement
from stoker.errors import StokerError, WorkerDied
from stoker.fetch import hugging_face
from stoker.fetch.failure import Failure
from stoker.fetch.lazy import LazyDataset
from stoker.order.stored import is_stateful


class _Blueprint(NamedTuple):
    token: str
    factory: Parcel  # pickled once, so that every worker builds the same

    def prepare(self) -> Any:
        return built.prepare(self.token, self.factory.open)


class _Facts(NamedTuple):
    length: int | None
    is_stream: bool
    keeps_state: bool
    takes_epoch: bool
    has_shuffle_buffer: bool


class RemoteDataset(LazyDataset[Any]):
    needs_ray = True

    def __init__(self, blueprint: _Blueprint, facts: _Facts, builder: tuple[Settings, Handle]) -> None:
        super().__init__(blueprint.prepare, length=facts.length)
        self.keeps_state, self.hides_shuffle_buffer = facts.keeps_state, facts.has_shuffle_buffer
        self.epoch: int | None = None
        self._blueprint, self._takes_epoch = blueprint, facts.takes_epoch
        self._builder: tuple[Settings, Handle] | None = builder

    @property
    def set_epoch(self) -> Callable[[int], None]:
        """There only if the real dataset has it. The workers are told as a pass begins."""
        if not self._takes_epoch:
            raise AttributeError("The dataset that the workers built has no set_epoch")
        return partial(setattr, self, "epoch")

    def build(self) -> Any:
        return self.instance()

    def instance(self) -> Any:
        dataset = built.find(self._blueprint.token)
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
        spares = offered.get()
        if spares is not None and self._builder:
            spares.append(self._builder)
        return {**vars(self), "_builder": None, "_is_for_a_worker": spares is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if vars(self).pop("_is_for_a_worker"):
            self._blueprint.prepare()


class RemoteStream(RemoteDataset, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        stream: IterableDataset[Any] = self.instance()
        return iter(stream)


def remote_dataset(
    settings: Settings, factory: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> RemoteDataset:
    """Build it in one actor, which says what it is, and then waits to become a loader's first worker."""
    checked: LazyDataset[Any] = LazyDataset(factory, args, kwargs)
    body, buffers = Parcel.of(partial(factory, *checked.args, **checked.kwargs))
    blueprint = _Blueprint(uuid.uuid4().hex, Parcel(body, [bytes(buffer) for buffer in buffers]))
    link = links.acquire(settings.address)
    try:
        (spot,) = Placement(link, settings.hosts, settings.actor_options).choose(1, [])
        handle = Handle(link, spot)
    except BaseException:
        link.release().result()
        raise
    handle.ended.add_done_callback(lambda _: link.release())
    try:
        facts = _ask(handle, partial(_describe, blueprint))
    except BaseException:
        handle.dismiss()
        raise
    dataset = (RemoteStream if facts.is_stream else RemoteDataset)(blueprint, facts, (settings, handle))
    handle.offer()
    Finalize(dataset, _dismiss_unclaimed, (handle,))
    return dataset


def _ask(handle: Handle, question: Callable[[], _Facts]) -> _Facts:
    answer = handle.call("ask", Parcel.of(question))
    if not handle.wait(answer, min(max(0.0, handle.due - time.monotonic()), 86400)):
        handle.check_started()
    if not handle.wait(answer, None):
        death = handle.ended.result()
        raise WorkerDied(f"{death.cause} It was to build the dataset.\n{death.stack}".strip())
    facts: _Facts | Failure = answer.result()
    if isinstance(facts, Failure):
        raise facts.rebuild()
    return facts


def _dismiss_unclaimed(handle: Handle) -> None:
    if handle.claim():
        handle.dismiss()


def _describe(blueprint: _Blueprint) -> _Facts:
    dataset = blueprint.prepare()
    try:
        length = len(dataset)
    except (TypeError, NotImplementedError):
        length = None
    return _Facts(
        length,
        isinstance(dataset, IterableDataset),
        is_stateful(dataset),
        callable(getattr(dataset, "set_epoch", None)),
        hugging_face.has_shuffle_buffer(dataset),
    )
