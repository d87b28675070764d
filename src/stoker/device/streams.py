"""Every call that the device stage makes to an accelerator. Tests put a simulated device in its place."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# These have no pinned memory and no second stream, so a plain `.to()` is all there is to do.
WITHOUT_STREAMS = ("cpu", "meta", "mps")


class Streams:
    """One device and its side stream. "Current" always means current on the calling thread.

    It uses only what torch 2.6 has.
    """

    def __init__(self, device: torch.device) -> None:
        self._index = torch.accelerator.current_device_index() if device.index is None else device.index
        self.device = torch.device(device.type, self._index)
        self._current()  # initialises the backend, which torch.Stream does not do in every version
        self._side = torch.Stream(self.device)
        self._trainer_threads = (threading.current_thread(), threading.main_thread())
        self._this_thread = threading.local()

    @contextmanager
    def side(self) -> Iterator[None]:
        """Make the device and the side stream current."""
        # A new thread starts on device 0. Going back there, as torch's own context managers do, would
        # make a context on another rank's device, so only the trainer's threads get their device back.
        is_trainer = threading.current_thread() in self._trainer_threads
        previous_index = torch.accelerator.current_device_index() if is_trainer else self._index
        torch.accelerator.set_device_index(self._index)
        previous_stream = self._current()
        if previous_stream != self._side:
            self._this_thread.origin = previous_stream
        torch.accelerator.set_stream(self._side)
        try:
            yield
        finally:
            torch.accelerator.set_stream(previous_stream)
            if previous_index != self._index:
                torch.accelerator.set_device_index(previous_index)

    def record(self) -> torch.Event:
        """An event behind all that the current stream has been given so far."""
        event = torch.Event(self.device, enable_timing=False)
        event.record(self._current())
        return event

    def wait(self, event: torch.Event) -> None:
        """Make the current stream, not the host, wait for the event."""
        event.wait(self._current())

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

    def _current(self) -> torch.Stream:
        return torch.accelerator.current_stream(self._index)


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
