"""Every call that the device stage makes to an accelerator. Tests put a simulated device in its place."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# These have no pinned memory and no second stream, so a plain `.to()` is all there is to do.
WITHOUT_STREAMS = ("cpu", "meta", "mps")


class Streams:
    """One device and its side stream. "Current" always means current on the calling thread.

    Its calls make no context on any other GPU, whichever is current. So it uses the device's own module,
    such as `torch.cuda`. `torch.Event` and `torch.accelerator` go back to the thread's GPU by selecting it,
    which makes a context there, and an event even does so when it is freed.
    """

    def __init__(self, device: torch.device) -> None:
        self._module: Any = getattr(torch, device.type)
        self._index = self._module.current_device() if device.index is None else device.index
        self.device = torch.device(device.type, self._index)
        self._current()  # initialises the backend, which making a stream does not do in every version
        self._side = self._module.Stream(self.device)
        self._this_thread = threading.local()

    @contextmanager
    def side(self) -> Iterator[None]:
        """Make the device and the side stream current."""
        with self._module.device(self._index):
            previous = self._current()
            if previous != self._side:
                self._this_thread.origin = previous
            self._module.set_stream(self._side)
            try:
                yield
            finally:
                self._module.set_stream(previous)

    def record(self) -> Any:
        """An event behind all that the current stream has been given so far."""
        event = self._module.Event(enable_timing=True)
        event.record(self._current())
        return event

    def wait(self, event: Any) -> None:
        """Make the current stream, not the host, wait for the event."""
        event.wait(self._current())

    def has_passed(self, event: Any) -> bool:
        with self._module.device(self._index):  # torch selects none for this call, nor for the next
            return bool(event.query())

    def wait_on_host(self, event: Any) -> None:
        with self._module.device(self._index):
            event.synchronize()

    def seconds_between(self, first: Any, second: Any) -> float:
        """By the device's clock, which has passed both events. It is 0 if the second came first."""
        try:
            return 0.0 if first is second else max(0.0, float(first.elapsed_time(second)) / 1000)
        except NotImplementedError:  # by some backends
            return 0.0

    def wait_for_origin(self) -> None:
        """Inside `side`, make the side stream wait for the stream that was current outside."""
        # torch hands out streams from a small pool, so the caller's own may be the side stream.
        self._side.wait_stream(getattr(self._this_thread, "origin", self._side))

    def keep(self, tensor: torch.Tensor) -> None:
        """Keep the tensor's memory, once freed, from reuse until the current stream has done with it."""
        tensor.record_stream(self._current())

    def allocate_pinned(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def upload(self, pinned: torch.Tensor) -> torch.Tensor:
        """Start a copy to the device on the current stream."""
        return pinned.to(self.device, non_blocking=True)

    def _current(self) -> Any:
        return self._module.current_stream(self._index)


def open_streams(device: torch.device) -> Streams | None:
    """The streams of a device, or None if it has none."""
    return None if device.type in WITHOUT_STREAMS else Streams(device)


def check_device(device: object) -> torch.device:
    """The device, or a ValueError that says why it cannot be used. The accelerator is not initialised."""
    advice = "Use a torch.device or a string such as 'cpu', 'cuda' or 'cuda:1'."
    if isinstance(device, bool) or not isinstance(device, (str, int, torch.device)):
        raise ValueError(f"device={device!r:.80} is not a device. {advice}")
    try:
        parsed = torch.device(device)
    except (RuntimeError, ValueError, OverflowError) as error:
        raise ValueError(f"device={device!r:.80} is not a device: {error}. {advice}") from None
    # torch keeps the index in one byte, and would read "cuda:256" as "cuda:0".
    if not isinstance(device, torch.device) and str(device) not in (str(parsed), str(parsed.index)):
        raise ValueError(f"device={device!r} is not available: its index is too large.")
    if parsed.type in ("cpu", "meta"):
        return parsed
    # Unlike is_available(), CUDA's device_count() asks NVML, which leaves the process safe to fork.
    count = getattr(getattr(torch, parsed.type, None), "device_count", int)()
    if (parsed.index or 0) >= count:
        raise ValueError(
            f"device={device!r} is not available: torch {torch.__version__} sees {count} {parsed.type} "
            f"device{'' if count == 1 else 's'} in this process. Use one that is there, or 'cpu'."
        )
    return parsed
