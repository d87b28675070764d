"""What `cache.dataset` returns."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Dataset, IterableDataset, Subset

from stoker.cache.function import CachedFunction
from stoker.cache.keys import are_same
from stoker.cache.storage import Storage
from stoker.errors import NotCacheable
from stoker.state.serialize import is_stateful
from stoker.state.user_states import takes_epoch
from stoker.state.walk import Place, Walk

_OWN = ("__wrapped__", "_storage", "_sample", "_has_compared")


class CachedDataset(Dataset[Any]):
    """A map-style dataset whose samples are cached. Its attributes are those of `__wrapped__`."""

    __wrapped__: Any

    def __init__(self, storage: Storage, dataset: Any, transform: Callable[[Any], Any] | None) -> None:
        _check(dataset)
        self.__wrapped__, self._sample = dataset, CachedFunction(storage, dataset.__getitem__)
        self._storage, self._has_compared = storage, not _has_own_batches(dataset)
        if transform is not None:
            vars(self)["transform"] = transform

    def __getitem__(self, index: Any) -> Any:
        sample, transform = self._sample(index), vars(self).get("transform")
        if not self._has_compared:
            self._compare_with_batch(index)
        return sample if transform is None else transform(sample)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in _OWN:  # `__getitems__` would go around the cache
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN or name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.__wrapped__, name, value)

    def __copy__(self) -> CachedDataset:
        """With a copy of the dataset, so that assigning to one's attribute leaves the other's alone."""
        return CachedDataset(self._storage, copy.copy(self.__wrapped__), vars(self).get("transform"))

    def __repr__(self) -> str:
        return f"<cached {self.__wrapped__!r}>"

    def cache_identity(self) -> object:
        return self._sample, vars(self).get("transform")

    def _compare_with_batch(self, index: Any) -> None:
        """A loader would have asked the dataset for whole batches, which may be more than their samples."""
        dataset = self.__wrapped__
        indices = [index]
        if isinstance(index, int):  # some others, as padding shows only among samples of several lengths
            indices += [(index + len(dataset) * part // 4) % len(dataset) for part in (1, 2, 3)]
        try:
            is_same = are_same(dataset.__getitems__(indices), [dataset[each] for each in indices])
        except Exception:  # a bad sample, which is reported in its own turn
            return
        if not is_same:
            raise NotCacheable(
                "The dataset's __getitems__ gives another batch than its samples one by one, so caching them "
                "would change the batches. Move the work on a whole batch to collate_fn."
            )
        self._has_compared = True


def _has_own_batches(dataset: Any) -> bool:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


def _check(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"cache.dataset needs a map-style dataset, got {type(dataset).__name__}. "
            "In an iterable one, cache the function that decodes a sample with cache.function."
        )

    changing: dict[str, str] = {}

    def notice(value: Any, place: Place) -> bool:
        if (value is dataset or isinstance(value, Dataset)) and not place.is_variable:
            if takes_epoch(value):
                changing[place.path] = "set_epoch"
            elif is_stateful(value):
                changing[place.path] = "state_dict"
        return False

    Walk({"dataset": dataset}, notice)
    for path, method in changing.items():
        raise NotCacheable(
            f"The samples of {path} may differ between epochs, since it has a {method}. "
            "Cache only the part that does not change, with cache.function."
        )
