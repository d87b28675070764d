"""Every use of a torch name that is not public. tests/compat covers each."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import pin_memory as _pin_memory
from torch.utils.data._utils import worker as _worker
from torch.utils.data.datapipes.datapipe import _DataPipeSerializationWrapper

# Documented by torch for extending the default collate, but not exported.
collate: Any = _collate.collate
default_collate_fn_map: dict[Any, Any] = _collate.default_collate_fn_map
STOCK_COLLATE: dict[str, Any] = {
    "tensor": _collate.collate_tensor_fn,
    "array": _collate.collate_numpy_array_fn,
    "int": _collate.collate_int_fn,
    "float": _collate.collate_float_fn,
}


def replace_collate_tensor_fn(function: Any) -> None:
    """For the handlers of tensor subclasses that import it by name as they run, as MONAI's does."""
    vars(_collate)["collate_tensor_fn"] = function


is_profiling: Any = torch.autograd._profiler_enabled  # type: ignore[attr-defined,unused-ignore]


class WorkerInfo(_worker.WorkerInfo):  # type: ignore[misc,unused-ignore]
    """torch's, which notes the names of the attributes that are read."""

    __slots__ = ()
    reads: ClassVar[set[str]] = set()

    def __getattribute__(self, name: str) -> Any:
        WorkerInfo.reads.add(name)
        return super().__getattribute__(name)


def set_worker_info(
    worker_id: int, num_workers: int, seed: int, dataset: Any, reads: set[str] | None = None
) -> None:
    """Make `torch.utils.data.get_worker_info()` answer in this process. `reads` gets the names asked for."""
    kind, WorkerInfo.reads = (_worker.WorkerInfo, set()) if reads is None else (WorkerInfo, reads)
    _worker._worker_info = kind(id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset)


def clear_worker_info() -> None:
    _worker._worker_info = None


def pin_memory(batch: Any) -> Any:
    return _pin_memory.pin_memory(batch)  # type: ignore[no-untyped-call]


def set_openmp_threads(count: int) -> None:
    """Set the number of intra-op threads of the calling thread alone. Without OpenMP it does nothing."""
    if setter := _openmp_setter():
        setter(count)


@cache
def _openmp_setter() -> Any:
    """In the order in which torch's own calls are resolved: the program's symbols, then its libraries'."""
    setters = (getattr(ctypes.PyDLL(path), "omp_set_num_threads", None) for path in (None, torch._C.__file__))
    return next(filter(None, setters), None)


# Before, compiled code takes another thread's tracing for its own, and refuses to run.
COMPILES_BESIDE_THREADS = torch.__version__ >= "2.13"


def is_compiled(function: Any) -> bool:
    """Whether `torch.compile` made this function. A compiled module holds one."""
    attributes = vars(function) if type(function) is FunctionType else {}
    return "_torchdynamo_orig_callable" in attributes and "_torchdynamo_disable" not in attributes


def state_entries(module: Any) -> dict[str, Any]:
    """`module.state_dict()`, several times as fast, though its tensors may not be detached."""
    entries: dict[str, Any] = {}
    return entries if _add_entries(module, "", entries) else module.state_dict()


def _add_entries(layer: Any, prefix: str, entries: dict[str, Any]) -> bool:
    """False if a layer has its own way to save itself."""
    kind, base = type(layer), torch.nn.Module
    if (
        kind.state_dict is not base.state_dict
        or kind._save_to_state_dict is not base._save_to_state_dict
        or "state_dict" in layer.__dict__
        or layer._state_dict_hooks
        or layer._state_dict_pre_hooks
    ):
        return False
    for name, value in layer._parameters.items():
        if value is not None:
            entries[prefix + name] = value
    for name, value in layer._buffers.items():
        if value is not None and name not in layer._non_persistent_buffers_set:
            entries[prefix + name] = value
    if kind.get_extra_state is not base.get_extra_state:
        entries[prefix + "_extra_state"] = layer.get_extra_state()
    for name, child in layer._modules.items():
        if child is not None and not _add_entries(child, f"{prefix}{name}.", entries):
            return False
    return True


def version_of(tensor: torch.Tensor) -> int:
    """A count of the tensor's in-place changes. It is 0 where torch keeps none."""
    try:
        return tensor._version
    except RuntimeError:  # made under inference_mode
        return 0


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The indices and values of a COO tensor. The public methods refuse one that is not coalesced."""
    return [tensor._indices(), tensor._values()]


# What a subclass of torch's loader overrides to change its batches.
ITERATION_HOOKS = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")


def given_dataset(loader: Any) -> Any:
    """The loader's `dataset` argument. torch puts a wrapper around a DataPipe."""
    is_wrapped = isinstance(loader.dataset, _DataPipeSerializationWrapper)
    return loader.dataset._datapipe if is_wrapped else loader.dataset


def reported_length(loader: Any) -> int | None:
    """The length of an iterable dataset, if `len(loader)` has been called."""
    length: int | None = loader._IterableDataset_len_called
    return length


def persistent_iterator(loader: Any) -> Any:
    """Where torch keeps the iterator of persistent workers. Lightning clears it to stop them."""
    return loader._iterator


def keep_iterator(loader: Any, iterator: Any) -> None:
    vars(loader)["_iterator"] = iterator


def without_iterator(attributes: dict[str, Any]) -> dict[str, Any]:
    return {**attributes, "_iterator": None}


def manual_seed(seed: int) -> None:
    """`torch.manual_seed`, without the 3 ms in which it formats a stack for each kind of accelerator."""
    limit, sys.tracebacklimit = getattr(sys, "tracebacklimit", None), 0
    try:
        torch.manual_seed(seed)
    finally:
        sys.tracebacklimit = limit  # type: ignore[assignment,unused-ignore]


def store_of(group: Any) -> Any:
    """The key-value store of a process group, in which its keys have a prefix of their own."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def timeout_of(group: Any) -> float:
    """The seconds for which a process group's collectives wait. A backend may not tell, as MPI's does not."""
    for device in group._device_types:
        if options := getattr(group._get_backend(device), "options", None):
            return float(options._timeout.total_seconds())
    return float(store_of(group).timeout.total_seconds())


def default_store() -> Any:
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()
