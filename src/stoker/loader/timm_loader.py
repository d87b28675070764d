"""What `DataLoader.from_torch` makes of timm's `PrefetchLoader`.

    workers: bytes --> device stage: copy, normalise --> trainer's thread: random erasing --> [held] --> loop

timm's random erasing draws from the global generators, so it runs on the trainer's thread. With `seed` they
are seeded for the batch, and put back. Without, it has to draw at timm's moments, and timm loads and erases
each batch before it hands over the one before. So this loader holds a batch back too. A checkpoint leaves
that batch out, and has the RNG state that it found, under which a resume loads and erases it again.
"""

from __future__ import annotations

import copy
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from stoker.call_context import context, derive
from stoker.checks import checked_int, warn_user
from stoker.device import rng
from stoker.device.streams import check_device
from stoker.errors import StateMismatch, StokerError
from stoker.global_rng import RngStates
from stoker.loader.config import Config
from stoker.loader.data_loader import DataLoader, state_of
from stoker.loader.iterator import LoaderIterator
from stoker.loader.runs import EpochRun
from stoker.loader.uneven.iterator import EvenPass
from stoker.state import serialize as stored
from stoker.state.progress import MOST_LAG

_INTERRUPTED = (
    "This pass was interrupted while it erased a batch. "
    "Use loader.load_state_dict(loader.state_dict()) and a new iterator to go on."
)


def is_timm_prefetcher(loader: object) -> bool:
    return isinstance(loader, getattr(sys.modules.get("timm.data.loader"), "PrefetchLoader", ()))


def prefetcher_options(prefetcher: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with which a `TimmLoader` does that prefetcher's work."""
    device = check_device(options.get("device", prefetcher.device))
    erasing = copy.copy(prefetcher.random_erasing)
    if erasing is not None:
        erasing.device = device
    mean, std = prefetcher.mean.to(device), prefetcher.std.to(device)  # or each batch would read timm's GPU
    return {
        "device": prefetcher.device,
        "device_transform": Normalize(mean, std, prefetcher.img_dtype),
        "random_erasing": erasing,
    }


@dataclass(frozen=True, eq=False)
class Normalize:
    """The device transform of a `TimmLoader`. It adds the batch's key, from which erasing is seeded."""

    mean: torch.Tensor
    std: torch.Tensor
    dtype: torch.dtype

    def __call__(self, batch: Any) -> tuple[torch.Tensor, Any, bytes]:
        images, targets = batch
        mean, std = self.mean.to(images.device), self.std.to(images.device)
        return images.to(self.dtype).sub_(mean).div_(std), targets, context().digest


@dataclass
class _Received:
    """How much of a pass the training loop has, which may be less than was fetched."""

    run: EpochRun
    batches: int
    rng_states: dict[int, RngStates] = field(default_factory=dict)  # before the fetch of each late batch


class TimmLoader(DataLoader[Any]):
    """A loader that also normalises and randomly erases images on the device, as timm's prefetcher does."""

    _received: _Received | None = None  # of the latest pass
    _loaded_rng: RngStates | None = None  # of the loaded state

    def __init__(self, *args: Any, random_erasing: Callable[[Any], Any] | None = None, **options: Any):
        if not isinstance(options.get("device_transform"), Normalize):
            raise ValueError(
                "timm's prefetcher is this loader's device_transform. To use your own, "
                "call create_loader with use_prefetcher=False."
            )
        self.random_erasing = random_erasing
        super().__init__(*args, **options)

    @property
    def mixup_enabled(self) -> bool:
        """Whether the collator mixes images, as on timm's prefetcher."""
        return bool(getattr(self.collate_fn, "mixup_enabled", False))

    @mixup_enabled.setter
    def mixup_enabled(self, is_enabled: bool) -> None:
        if hasattr(self.collate_fn, "mixup_enabled"):
            self.collate_fn.mixup_enabled = is_enabled

    @property
    def batches_done(self) -> int:  # type: ignore[override]
        received = self._inside()
        return received.batches if received else super().batches_done

    @property
    def is_padding(self) -> bool:
        received = self._inside()  # which is a batch behind the pass, whose padding comes last
        if received is None or not received.run.progress.padded:
            return False
        return received.batches > received.run.progress.batches - received.run.progress.padded

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return _Iterator(self, super().__iter__, self._follow, self._resumed_rng)

    def state_dict(self, lag: int = 0) -> dict[str, Any]:
        received, rng_states = self._inside(), self._resumed_rng()
        if received and checked_int("lag", lag) >= 0:
            rng_states = received.rng_states.get(received.batches - lag)
            lag += received.run.progress.batches - received.batches
        state = super().state_dict(lag)
        if self.seed is None:
            state[self._key()] = stored.to_leaf([stored.serialize(rng_states)])
        return state

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        key, position, rng_states = self._key(), state_of(self).position, None
        try:
            if isinstance(state, Mapping) and key in state:
                rng_states = stored.deserialize(stored.from_leaf(state[key], key)[0])
        except StateMismatch as problem:
            if strict:
                raise
            warn_user(f"{problem}\nThe resume will not be exact.")
        before = position.loaded
        super().load_state_dict(state, strict)
        if position.loaded is not before:
            self._loaded_rng = rng_states

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_received": None}

    def _key(self) -> str:
        return f"timm rank{Config(self).rank}"

    def _follow(self, received: _Received) -> None:
        self._received = received

    def _inside(self) -> _Received | None:
        position, received = state_of(self).position, self._received
        is_latest = received is not None and received.run is position.run
        return received if is_latest and position.inside(partial(Config, self)) else None

    def _resumed_rng(self) -> RngStates | None:
        position = state_of(self).position
        return self._loaded_rng if position.loaded and position.resumes(Config(self)) else None


class _Fetched(NamedTuple):
    """A batch, or what was raised in its place."""

    value: Any
    error: Exception | None
    batches: int  # that the training loop has received once it has this
    is_end: bool


class _Iterator:
    """What `iter(loader)` returns for a `TimmLoader`."""

    def __init__(
        self,
        loader: TimmLoader,
        open_pass: Callable[[], LoaderIterator | EvenPass],
        follow: Callable[[_Received], None],
        resumed_rng: Callable[[], RngStates | None],
    ) -> None:
        self._loader, self._open_pass, self._follow = loader, open_pass, follow
        self._resumed_rng, self._is_seeded = resumed_rng, loader.seed is not None
        self._device = torch.device(loader.device)  # type: ignore[arg-type]
        # timm's iterator is a generator, so it draws nothing before the first `next()`.
        self._batches = open_pass() if self._is_seeded else None
        self._held: deque[_Fetched] = deque()
        self._received: _Received | None = None
        self._fetched = 0  # the pass's count of batches, failed ones too, after the latest fetch

    def __iter__(self) -> _Iterator:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        held = self._held
        if self._batches is None:
            self._batches = self._open_pass()
        if held and held[-1].error is None and not self._batches.is_running:
            held.clear()  # close() or a load has ended the pass
        while not held or (len(held) == 1 and held[0].error is None and not self._is_seeded):
            self._fetch(self._batches)
        received = self._received
        assert received is not None
        self._follow(received)
        value, error, received.batches, received.run.is_finished = held.popleft()
        if error is None:
            return value
        try:
            raise error
        finally:
            error = None  # or its traceback would hold it, and the workers with it

    def _fetch(self, batches: LoaderIterator | EvenPass) -> None:
        received, was_running = self._received, batches.is_running
        if received and was_running and received.run.received.batches != self._fetched:
            raise StokerError(_INTERRUPTED)
        resumed = None if received else self._resumed_rng()
        before = {} if self._is_seeded else resumed or rng.capture(self._device)
        with rng.preserved(self._device) if resumed else nullcontext():
            rng.restore(resumed or {}, self._device)
            try:
                images, targets, key = next(batches)
            except Exception as error:
                if received is None or not was_running:
                    raise
                self._hold(None, error, before)
                return
            if received is None:
                run = state_of(self._loader).position.run
                assert run is not None
                self._fetched = run.progress.batches - 1
                self._received = _Received(run, self._fetched)
                self._follow(self._received)
            self._hold((self._erased(images, key), targets), None, before)

    def _hold(self, value: Any, error: Exception | None, before: RngStates) -> None:
        assert self._received is not None
        run, rng_states = self._received.run, self._received.rng_states
        rng_states[self._fetched] = before
        rng_states.pop(self._fetched - MOST_LAG, None)
        self._held.append(_Fetched(value, error, run.progress.batches, run.is_finished))
        self._fetched = run.received.batches
        run.is_finished = False  # until the training loop has seen the end too

    def _erased(self, images: torch.Tensor, key: bytes) -> Any:
        erase = self._loader.random_erasing
        if erase is None:
            return images
        if not self._is_seeded:
            return erase(images)
        with rng.seeded(derive(key, "erasing"), self._device):
            return erase(images)
