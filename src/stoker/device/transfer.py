"""Moving the tensors of one batch to the device."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from stoker.device.containers import dense_tensors, mapped
from stoker.device.pinned import Slot
from stoker.device.streams import Streams

_TORCH_DTYPES = {"b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"}


class Transfer:
    """Moves a batch with plain, blocking copies."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def move(self, batch: Any) -> Any:
        return mapped(batch, self._convert)

    def move_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def _convert(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.move_tensor(value)
        if isinstance(value, (np.ndarray, np.generic)):
            is_numeric = type(value) in (np.ndarray, np.memmap) and value.dtype.str[1:] in _TORCH_DTYPES
            return self.move_tensor(_as_tensor(value)) if is_numeric else value
        if not callable(getattr(type(value), "to", None)):
            return NotImplemented
        # The object knows best what must stay behind, such as a PackedSequence's batch sizes.
        # Some `to` methods work in place, and the original may be the source's own.
        clone = copy.copy(value)
        with _Rerouted(self):
            moved = clone.to(self.device)
        return clone if moved is None else moved


class StreamTransfer(Transfer):
    """Moves a batch through a slot of pinned memory, on the current stream, without waiting."""

    def __init__(self, streams: Streams, slot: Slot) -> None:
        super().__init__(streams.device)
        self.reads_source = False  # whether a copy reads memory that is not the pool's
        self._streams = streams
        self._slot = slot

    def move_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device == self.device:
            self._streams.wait_for_origin()
            for part in dense_tensors(tensor):
                if part.device == self.device:
                    self._streams.keep(part)
            return tensor
        if not _is_plain(tensor):
            return super().move_tensor(tensor)
        if self._streams.is_pinned(tensor):
            self.reads_source = True
            return self._streams.upload(tensor)
        return self._streams.upload(self._slot.pin(tensor))


class _Rerouted(TorchFunctionMode):
    """Sends the `tensor.to(device)` calls inside an object's own `to` through a transfer."""

    def __init__(self, transfer: Transfer) -> None:
        super().__init__()
        self._transfer = transfer

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.to:
            given = {name: value for name, value in kwargs.items() if value is not None}
            targets = [*args[1:], *(given[name] for name in given.keys() - {"non_blocking"})]
            if list(map(type, targets)) == [torch.device] and targets[0] == self._transfer.device:
                return self._transfer.move_tensor(args[0])
        return func(*args, **kwargs)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is nothing but a run of bytes in host memory."""
    if type(tensor) is not torch.Tensor or tensor.is_nested or tensor.is_quantized:
        return False
    return tensor.is_cpu and tensor.layout is torch.strided and tensor.numel() > 0


def _as_tensor(array: Any) -> torch.Tensor:
    whole_steps = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (whole_steps and array.dtype.isnative and array.flags.writeable and array.flags.aligned):
        array = np.array(array, dtype=array.dtype.newbyteorder("="))
    # By its code, since numpy has two 64-bit unsigned types and torch knows one.
    return torch.from_numpy(array.view(np.dtype(array.dtype.str)))
