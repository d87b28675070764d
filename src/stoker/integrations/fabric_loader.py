"""The wrapper around a loader under Lightning Fabric, and its part in `fabric.save` and `fabric.load`."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from stoker._compat import fabric as compat
from stoker.checks import group_rank
from stoker.device import rng
from stoker.integrations import checkpoints, gradients, loaders, require_lightning
from stoker.integrations.ranks import Exchange
from stoker.loader import internals
from stoker.loader.data_loader import DataLoader, epoch_of, state_of
from stoker.state.serialize import VERSION_KEY

_KEY = "fabric"
_WAY_OUT = "load it with strict=False"
_NO_OPTIMIZER = (
    "it holds accumulated gradients, which only fabric.load(path, state) restores, with the optimizer and "
    "the loader in that state."
)

_saves = itertools.count()  # of those on several ranks, which all make them

# By the loader that the user made, which on several ranks is not the one that runs.
_wrappers: weakref.WeakKeyDictionary[Any, weakref.ref[FabricLoader]] = weakref.WeakKeyDictionary()


def set_up(
    package: str,
    fabric: Any,
    own: Callable[..., Any],
    loader: DataLoader[Any],
    *,
    use_distributed_sampler: bool = True,
    **options: Any,
) -> FabricLoader:
    """`own` is Fabric's `setup_dataloaders`."""
    require_lightning(package)
    compat.check_names(package)
    ranks = getattr(fabric.strategy, "distributed_sampler_kwargs", None)
    loaders.shard_like(loaders.self_sharding(loader), ranks)
    shards = use_distributed_sampler and not (
        loaders.is_sharded(loader.sampler) or loaders.has_own_share(loader)
    )
    wrapper = own(loader, use_distributed_sampler=shards, **options)
    rebuilt = compat.loader_inside(wrapper)
    if not isinstance(rebuilt, DataLoader):
        raise ValueError(
            f"{type(fabric.strategy).__name__} reads ahead on its own, which Stoker cannot follow"
        )
    compat.wrap_method(fabric, "save", partial(_save, fabric))
    compat.wrap_method(fabric, "load", _load)
    gradients.follow_optimizers()
    prepared = FabricLoader(fabric, loaders.repaired(rebuilt, loader), moves=wrapper.device is not None)
    loaders.share_drawn_seed(prepared.loader, fabric.world_size)
    internals.join_ranks(prepared.loader, fabric.world_size)
    state_of(loader).padding = state_of(prepared.loader).padding
    _wrappers[loader] = weakref.ref(prepared)
    return prepared


class FabricLoader:
    """The wrapper that `prepare` returns. What it lacks, such as `batches_done` and `stats`, is the loader's.

    Fabric's own wrapper would start again from epoch 0, and save only the first rank's state.
    """

    def __init__(self, fabric: Any, loader: DataLoader[Any], *, moves: bool) -> None:
        self.loader = loader
        self._fabric, self._moves = fabric, moves
        self._has_begun = False  # since the latest load or set_epoch
        self._passes = checkpoints.Passes()
        self._gradients: gradients.Loaded | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        was_left_early = self._has_begun and internals.is_inside_epoch(self.loader)
        self._has_begun = True
        loaders.set_sampler_epoch(self.loader, self.epoch + was_left_early)
        loaded, self._gradients = self._gradients, None
        if loaded and internals.is_inside_epoch(self.loader):
            loaded.resume()
        with self._passes.following():
            for batch in self.loader:
                yield self._fabric.to_device(batch) if self._moves else batch

    @property
    def epoch(self) -> int:
        """The epoch under way, or else the next."""
        return epoch_of(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)
        self._has_begun = False

    def state_dict(self) -> dict[str, Any]:
        """The position and the global RNG state of all ranks, each of which has to call this."""
        parts = [self._part([])] * (group_rank() or (0, 1))[1]
        if len(parts) > 1:
            dist.all_gather_object(parts, parts[0])
        return self._joined(parts)

    def state_for_save(self, point: str, parameters: list[torch.Tensor]) -> dict[str, Any]:
        """With the parameters' pending gradients. It is whole on the first rank, even if that saves alone."""
        exchange = Exchange(self._fabric.global_rank, self._fabric.world_size, "fabric")
        is_urgent = sys.exc_info()[1] is not None
        return self._joined(exchange.gather(point, self._part(parameters), is_urgent=is_urgent))

    @property
    def is_inside_pass(self) -> bool:
        """One that a resume has to finish."""
        return not self._left_evaluation and internals.is_inside_epoch(self.loader)

    @property
    def _left_evaluation(self) -> bool:
        return self._has_begun and self._passes.left_evaluation

    def _part(self, parameters: list[torch.Tensor]) -> dict[str, Any]:
        are_pending, is_sharded = (
            gradients.are_pending(parameters),
            gradients.is_sharding(self._fabric.strategy),
        )
        if are_pending and is_sharded:
            checkpoints.warn_at_saving(gradients.MISSING)
        state = (
            internals.bookmark_after_pass(self.loader) if self._left_evaluation else self.loader.state_dict
        )
        return {
            "state": state(),
            "generators": rng.capture(self._fabric.device),
            "gradients": gradients.capture(parameters) if are_pending and not is_sharded else None,
            "is_accumulating": are_pending,
        }

    def _joined(self, parts: list[Any]) -> dict[str, Any]:
        present = [part for part in parts if part]
        own = {"epoch": self.epoch, "generators": [part and part["generators"] for part in parts]}
        if any(part["is_accumulating"] for part in present):
            own["gradients"] = [part and part["gradients"] for part in parts]
        return {**checkpoints.merged(part["state"] for part in present), _KEY: own}

    def load_state_dict(
        self, state: Mapping[str, Any], strict: bool = True, parameters: list[torch.Tensor] | None = None
    ) -> None:
        """`parameters` get the gradients that `state_for_save` found."""
        if not isinstance(state, Mapping) or VERSION_KEY not in state:
            checkpoints.refuse(checkpoints.NO_POSITION, _WAY_OUT, strict=strict)
            return
        own, rank, world = state.get(_KEY, {}), self._fabric.global_rank, self._fabric.world_size
        by_rank = own.get("gradients")
        if by_rank and (None in by_rank or not parameters):
            checkpoints.refuse(gradients.MISSING if parameters else _NO_OPTIMIZER, _WAY_OUT, strict=strict)
        if not checkpoints.is_absent(own.get("generators", []), rank, world):
            checkpoints.load(self.loader, state, strict=strict)
        elif not checkpoints.follow_first_rank(self.loader, state):
            checkpoints.refuse(checkpoints.UNKNOWN_ORDER, _WAY_OUT, strict=strict)
        self._has_begun = False
        if parameters and by_rank and None not in by_rank:
            self._gradients = gradients.Loaded(parameters, gradients.of_rank(by_rank, rank, world))
        rng.restore(checkpoints.of_rank(own.get("generators", []), rank, world) or {}, self._fabric.device)

    def __enter__(self) -> FabricLoader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.loader.close()


def _ours(state: Any) -> dict[str, FabricLoader]:
    """The entries that are a wrapper, or the loader from which one was made."""
    found = {}
    for key, value in state.items() if isinstance(state, dict) else ():
        wrapper = _wrappers[value]() if isinstance(value, DataLoader) and value in _wrappers else value
        if isinstance(wrapper, FabricLoader):
            found[key] = wrapper
    return found


def _parameters(state: dict[str, Any]) -> list[torch.Tensor]:
    values = (state[key] for key in sorted(state, key=str))
    return gradients.parameters_of(each for each in values if isinstance(each, torch.optim.Optimizer))


def _save(fabric: Any, save: Callable[..., None], path: Any, state: Any, *args: Any, **kwargs: Any) -> None:
    ours = _ours(state)
    number = next(_saves) if ours and fabric.world_size > 1 else 0
    # The gradients go with a loader whose pass is under way, and so are stored once.
    holder = max(ours, key=lambda key: ours[key].is_inside_pass, default=None)
    states = {
        key: each.state_for_save(f"{number}/{key}", _parameters(state) if key == holder else [])
        for key, each in ours.items()
    }
    save(path, {**state, **states} if ours else state, *args, **kwargs)


def _load(
    load: Callable[..., dict[str, Any]], path: Any, state: Any = None, strict: bool = True, **kwargs: Any
) -> dict[str, Any]:
    """`Fabric.load`, which on its own passes over a missing loader in silence unless it is strict."""
    ours = _ours(state)
    if not ours:
        return load(path, state, strict, **kwargs)
    others = {key: value for key, value in state.items() if key not in ours}
    remainder = load(path, others, strict, **kwargs)
    state.update(others)  # plain values, such as a step count, are loaded by replacing them
    for key, loader in ours.items():
        loader.load_state_dict(remainder.pop(key, {}), strict, _parameters(state))
    return remainder
