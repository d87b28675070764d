"""What `cache.function` returns, and what the trainer does for its caches before it starts a worker."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

from stoker import job
from stoker._compat.callers import torch_iterator_starting
from stoker._compat.multiprocessing import pass_to_children
from stoker.cache.kinds import function_of
from stoker.cache.memo import Memo
from stoker.cache.methods import MethodMemos
from stoker.cache.storage import Storage, open_all
from stoker.transport import names
from stoker.transport.names import Peer

P = ParamSpec("P")
R = TypeVar("R")

_alive: weakref.WeakSet[CachedFunction[..., Any]] = weakref.WeakSet()
_torch_iterators: weakref.WeakSet[Any] = weakref.WeakSet()


class CachedFunction(Generic[P, R]):
    """A function whose results are cached. In a class it is a method, with a `Memo` for each instance."""

    __wrapped__: Callable[P, R]
    __qualname__: str

    def __init__(self, storage: Storage, function: Callable[P, R], memo: Memo | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._storage, self._memo = storage, memo or Memo(storage)
        self._methods: MethodMemos | None = None  # once it is known to be in a class
        _alive.add(self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R
        methods = self._methods
        if methods and args and isinstance(args[0], methods.owner) and (memo := methods.of(args[0])):
            result = memo.call(MethodType(self.__wrapped__, args[0]), args[1:], kwargs)
        else:
            result = self._memo.call(self.__wrapped__, args, kwargs)
        return result

    def __set_name__(self, owner: type, name: str) -> None:
        if type(self.__wrapped__) is not MethodType and function_of(self.__wrapped__):
            self._methods = MethodMemos(self._storage, owner, self.__qualname__)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if self._methods is None and owner:  # it was put in the class later, as cloudpickle does
            self.__set_name__(next((base for base in owner.__mro__ if _holds(base, self)), owner), "")
        return MethodType(self, instance) if instance is not None and self._methods else self

    def __repr__(self) -> str:
        return f"<cached {self.__wrapped__!r}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.reduce_for(Peer.FORKED)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        CachedFunction.__init__(self, *state)

    def reduce_for(self, peer: Peer) -> str | tuple[Any, ...]:
        """A decorated function goes by its name, under which pickle would not find the plain one."""
        if hasattr(self, "__qualname__") and names.can_import(self, peer):
            return self.__qualname__
        # As a state, since the function may refer back to this through its owner.
        return object.__new__, (CachedFunction,), (self._storage, self.__wrapped__, self._memo)

    def cache_identity(self) -> object:
        return self.__wrapped__, self._storage.version

    def look_before_pass(self) -> None:
        if not (self._storage.is_closed or job.is_worker()):
            self._memo.look_before_pass(self.__wrapped__)
            for instance, memo in self._methods.of_all() if self._methods else ():
                memo.look_before_pass(MethodType(self.__wrapped__, instance))


def _holds(kind: type, member: object) -> bool:
    return any(each is member for each in vars(kind).values())


def _look_at_all() -> None:
    for function in list(_alive):
        function.look_before_pass()


def _before_any_process() -> None:
    """The trainer holds the memory, which has to outlive its workers."""
    if not job.is_worker():
        open_all()
        if (iterator := torch_iterator_starting()) is not None and iterator not in _torch_iterators:
            _torch_iterators.add(iterator)
            _look_at_all()


class _JobName:
    """Gives a spawned process the job's name. Its pickling is the one sign that such a process starts."""

    def __reduce__(self) -> tuple[Any, ...]:
        _before_any_process()
        return _JobName, (), {"adopted": job.adopted()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        job.adopt(state["adopted"])


def watch_for_workers() -> None:
    pass_to_children("stoker", _JobName())


job.before_workers.append(_look_at_all)
os.register_at_fork(before=_before_any_process)
