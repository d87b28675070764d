"""A device transform with its state and its private generators. Use it with the side stream current."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from stoker.call_context import context, derive, this_thread
from stoker.device.containers import mapped
from stoker.errors import mismatch
from stoker.state import private_rng
from stoker.state.contents import Contents
from stoker.state.inner import InnerState
from stoker.state.module_state import ModuleState
from stoker.state.serialize import Serialized, deserialize, is_stateful, serialize
from stoker.state.walk import Place

# Stands in for a device tensor, so that a checkpoint names no device and loads on any rank.
_ON_DEVICE = "stoker.on_device"
# With private generators to save, the state is a dict of these two. The second may be absent.
_GENERATORS, _OWN = "stoker.generators", "stoker.state"


class _Generators(Contents):
    """Only the generators that a transform holds, those on a device too."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform
        super().__init__({"device_transform": transform})

    def again(self) -> Contents:
        return _Generators(self._transform)

    def _notice(self, value: Any, place: Place) -> bool:
        is_on_device = type(value) is torch.Generator and value.device.type != "cpu"
        if is_on_device:
            defaults = getattr(torch.get_device_module(value.device), "default_generators", ())
            is_on_device = not any(value is default for default in defaults)
        if is_found := is_on_device or private_rng.is_generator(value):
            self.generators[place.path] = value
        return is_found


class KeptTransform:
    """Calls a transform, and saves and restores all that its next result depends on.

    Args:
        transform: The user's.
        upload: Copies a tensor to the device.
        seeds: Its private generators are seeded for each batch, and so need not be saved.
    """

    def __init__(
        self, transform: Callable[[Any], Any], upload: Callable[[torch.Tensor], Any], seeds: bool
    ) -> None:
        self._transform, self._upload, self._seeds = transform, upload, seeds
        is_module = isinstance(transform, torch.nn.Module)
        own: Any = ModuleState(transform, "the device transform") if is_module else transform
        self._own = own if is_stateful(own) else None
        self._inner = InnerState(_Generators(transform), seeds=seeds)
        self._is_new = True

    def __call__(self, batch: Any, undo_draws: Callable[[], object] | None) -> Any:
        """A first call that makes a generator, too late for it to be seeded or restored, is done again."""
        inner, may_redo = self._inner, self._inner.is_waiting or (self._seeds and self._is_new)
        self._is_new = False
        inner.follow_changes()
        if not may_redo:
            result = self._call(batch)
            inner.follow_changes()
            return result
        spare, state, unused = _cloned(batch), self.save(), copy.copy(this_thread.context)
        result = self._call(batch)
        if not inner.follow_changes():
            return result
        if undo_draws:
            undo_draws()
        self.load(state)
        this_thread.context = unused
        return self._call(spare)

    def save(self) -> Serialized | None:
        own = {} if self._own is None else {_OWN: mapped(self._own.state_dict(), _to_host)}
        if generators := self._inner.capture():
            return serialize(
                {_GENERATORS: {name: deserialize(each) for name, each in generators.items()}, **own}
            )
        return serialize(own[_OWN]) if own else None

    def load(self, saved: Serialized | None) -> None:
        if saved is None:
            return
        state = deserialize(saved)
        parts = state if type(state) is dict and _GENERATORS in state else {_GENERATORS: {}, _OWN: state}
        if _OWN in parts:
            if self._own is None:
                raise mismatch("whether the device transform has a state", True, False)
            self._own.load_state_dict(mapped(parts[_OWN], self._from_host))
        self._inner.restore({name: serialize(each) for name, each in parts[_GENERATORS].items()})

    def _call(self, batch: Any) -> Any:
        if not (self._seeds and self._inner.contents.generators):
            return self._transform(batch)
        self._inner.seed(derive(context().digest, "device"))
        try:
            return self._transform(batch)
        finally:
            self._inner.unseed()

    def _from_host(self, value: Any) -> Any:
        is_marked = type(value) is dict and value.keys() == {_ON_DEVICE}
        return self._upload(value[_ON_DEVICE]) if is_marked else NotImplemented


def _cloned(batch: Any) -> Any:
    return mapped(batch, lambda value: value.clone() if isinstance(value, torch.Tensor) else NotImplemented)


def _to_host(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return NotImplemented
    return value if value.device == torch.device("cpu") else {_ON_DEVICE: value.detach().to("cpu")}
