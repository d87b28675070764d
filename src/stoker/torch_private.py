"""Every use of a torch name that is not public. tests/loader/test_torch_private.py covers each."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import pin_memory as _pin_memory
from torch.utils.data._utils import worker as _worker

# Documented by torch for extending the default collate, but not exported.
collate: Any = _collate.collate
default_collate_fn_map: dict[Any, Any] = _collate.default_collate_fn_map
STOCK_COLLATE: dict[str, Any] = {
    "tensor": _collate.collate_tensor_fn,
    "array": _collate.collate_numpy_array_fn,
    "int": _collate.collate_int_fn,
    "float": _collate.collate_float_fn,
}

_GENERATOR_BYTES = 2624  # a header, the Mersenne twister and two cached Gaussians

is_profiling: Any = torch.autograd._profiler_enabled  # type: ignore[attr-defined,unused-ignore]


def set_worker_info(worker_id: int, num_workers: int, seed: int, dataset: Any) -> None:
    """Make `torch.utils.data.get_worker_info()` answer in this process."""
    _worker._worker_info = _worker.WorkerInfo(
        id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset
    )


@functools.cache
def default_generator_memory() -> tuple[int, int] | None:
    """The address and size of the CPU generator's state, or None if a trial shows that it is not there."""
    trial: Any = torch.Generator().manual_seed(0)
    if not isinstance(getattr(trial, "_cdata", None), int):
        return None
    memory = (ctypes.c_char * _GENERATOR_BYTES).from_address(trial._cdata)
    for dtype in (torch.float32, torch.float32, torch.float64, torch.float64):  # every second is cached
        before = bytes(memory)
        torch.empty(1, dtype=dtype, device="cpu").normal_(generator=trial)
        if bytes(memory) == before:
            return None
    default: Any = torch.default_generator
    return default._cdata, _GENERATOR_BYTES


def pin_memory(batch: Any) -> Any:
    return _pin_memory.pin_memory(batch)  # type: ignore[no-untyped-call]


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The indices and values of a COO tensor. The public methods refuse one that is not coalesced."""
    return [tensor._indices(), tensor._values()]


def reported_length(loader: Any) -> int | None:
    """The length of an iterable dataset, if `len(loader)` has been called."""
    length: int | None = loader._IterableDataset_len_called
    return length
