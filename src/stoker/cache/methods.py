"""The memos of a cached method: one for each instance, which the instance keeps and takes to workers."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

from stoker.cache.kinds import MEMOS
from stoker.cache.memo import Memo
from stoker.cache.storage import Storage
from stoker.state.code_variables import attributes_of

_MOST_INSTANCES = 64  # more are records rather than datasets, and do not get a table each


class _Memos:
    """One instance's memos, by method. A shallow copy of it has this too, but is not the `owner`."""

    def __init__(self, by_method: dict[str, Memo], owner: int | None = None) -> None:
        self.by_method, self.owner = by_method, owner

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memos, (self.by_method,)


class MethodMemos:
    """Gives the instances of `owner` their memos for the method `name`."""

    def __init__(self, storage: Storage, owner: type, name: str) -> None:
        self._storage, self.owner, self._name = storage, owner, name
        self._left = _MOST_INSTANCES

    def of(self, instance: Any) -> Memo | None:
        """None if it can have none. Then it is to be part of the key, like any other argument."""
        memos = attributes_of(instance).get(MEMOS)
        if memos is None or memos.owner not in (None, id(instance)):
            if not (self._left and type(instance).__dictoffset__):
                return None
            memos = attributes_of(instance)[MEMOS] = _Memos({})
        memos.owner = id(instance)
        if self._name not in memos.by_method:
            memos.by_method.setdefault(self._name, Memo(self._storage))
            self._left = max(0, self._left - 1)
        memo: Memo = memos.by_method[self._name]
        return memo

    def of_all(self) -> Iterator[tuple[Any, Memo]]:
        """Each living instance with its memo. Workers would otherwise each make their own."""
        kinds, waiting = [], [self.owner]
        while waiting:
            kinds.append(waiting.pop())
            waiting += type.__subclasses__(kinds[-1])
        instances = [each for each in gc.get_referrers(*kinds) if issubclass(type(each), self.owner)]
        self._left = _MOST_INSTANCES if len(instances) <= _MOST_INSTANCES else 0
        return ((each, memo) for each in instances if (memo := self.of(each)))
