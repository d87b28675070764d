"""Moving the tensors of one batch to the device, through a bounded pool of pinned memory."""

from __future__ import annotations

import copy
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from stoker.device.containers import dense_tensors, mapped
from stoker.device.copy_threads import one_intra_op_thread
from stoker.device.streams import Streams
from stoker.resources import Finalizer
from stoker.transport.tensors import is_plain

_TORCH_DTYPES = {"b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"}
_ALIGNMENT = 256
_SMALLEST_BUFFER = 1 << 16


class Slot:
    """The host memory of one batch."""

    def __init__(self, streams: Streams) -> None:
        self.copied: Any = None  # the event behind its latest copies
        self.streams = streams
        self._buffers: list[torch.Tensor] = []  # the last is in use; copies may still read the outgrown ones
        self._used = 0

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """A pinned copy of the tensor, with the strides that `tensor.to(device)` would have."""
        start = -(-self._used // _ALIGNMENT) * _ALIGNMENT
        end = start + tensor.nbytes
        if not self._buffers or end > len(self._buffers[-1]):
            # Room for the whole batch so far, so that the next one fits in this buffer alone.
            size = max(_SMALLEST_BUFFER, 1 << (end - 1).bit_length())
            with torch.inference_mode(False):  # or a later pass outside that mode could not write to it
                self._buffers.append(self.streams.allocate_pinned(size))
        self._used = end
        strides = (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()
        return self._buffers[-1][start:end].view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)

    def is_free(self) -> bool:
        return self.copied is None or self.streams.has_passed(self.copied)

    def reclaim(self) -> None:
        """Wait for the copies from this slot, and empty it."""
        if self.copied is not None:
            self.streams.wait_on_host(self.copied)
        self.copied, self._used = None, 0
        del self._buffers[:-1]


class PinnedPool:
    """The pinned memory of one device stage: at most `size` slots. Dropping the pool closes it.

    A slot is reused only after its copies have ended.
    """

    def __init__(self, streams: Streams, size: int) -> None:
        self._streams = streams
        self._size = size
        self._slots: deque[Slot] = deque()  # oldest copy first
        self._lock = threading.Lock()
        self._finalizer = Finalizer(partial(_drain, self._slots))

    @contextmanager
    def lease(self) -> Iterator[Slot]:
        """A slot for the copies that the block starts on the current stream."""
        with self._lock:
            reuse = self._slots and (len(self._slots) >= self._size or self._slots[0].is_free())
            slot = self._slots.popleft() if reuse else Slot(self._streams)
        slot.reclaim()
        try:
            yield slot
        finally:  # after an error too, since some copies may have started
            slot.copied = self._streams.record()
            with self._lock:
                self._slots.append(slot)

    def close(self) -> None:
        with self._lock:
            _drain(self._slots)


def _drain(slots: deque[Slot]) -> None:
    while slots:
        slots.popleft().reclaim()


class Transfer(TorchFunctionMode):
    """The move of one batch: through a slot of pinned memory, on the current stream, without waiting.

    A device without streams has no slot, and gets plain, blocking copies. As a context manager, this takes
    over the `tensor.to(device)` calls inside an object's own `to`.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.slot: Slot | None = None
        self.reads_source = False  # whether a copy reads memory that is not the pool's
        self._device = device

    def move(self, batch: Any) -> Any:
        with one_intra_op_thread():
            return mapped(batch, self._convert)

    def _convert(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._move_tensor(value)
        if isinstance(value, (np.ndarray, np.generic)):
            is_numeric = type(value) in (np.ndarray, np.memmap) and value.dtype.str[1:] in _TORCH_DTYPES
            return self._move_tensor(_as_tensor(value)) if is_numeric else value
        if not callable(getattr(type(value), "to", None)):
            return NotImplemented
        # The object knows best what must stay behind, such as a PackedSequence's batch sizes.
        # Some `to` methods work in place, and the original may be the source's own.
        clone = copy.copy(value)
        with self:
            moved = clone.to(self._device)
        return clone if moved is None else moved

    def _move_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.slot is None:
            return tensor.to(self._device)
        streams = self.slot.streams
        if tensor.device == self._device:
            streams.wait_for_origin()
            for part in dense_tensors(tensor):
                if part.device == self._device:
                    streams.keep(part)
            return tensor
        if not is_plain(tensor) or tensor.numel() == 0:
            return tensor.to(self._device)
        if streams.is_pinned(tensor):
            self.reads_source = True
            return streams.upload(tensor)
        return streams.upload(self.slot.pin(tensor))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.to:
            given = {name: value for name, value in kwargs.items() if value is not None}
            targets = [*args[1:], *(given[name] for name in given.keys() - {"non_blocking"})]
            if list(map(type, targets)) == [torch.device] and targets[0] == self._device:
                return self._move_tensor(args[0])
        return func(*args, **kwargs)


def _as_tensor(array: Any) -> torch.Tensor:
    whole_steps = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (whole_steps and array.dtype.isnative and array.flags.writeable and array.flags.aligned):
        array = np.array(array, dtype=array.dtype.newbyteorder("="))
    # By its code, since numpy has two 64-bit unsigned types and torch knows one.
    return torch.from_numpy(array.view(np.dtype(array.dtype.str)))
