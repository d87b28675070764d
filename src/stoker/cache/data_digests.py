"""Digests of what has no parts worth naming: arrays, tensors, buffers and open files."""

from __future__ import annotations

import io
import json
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128

from stoker.state.code_variables import package_of

_MAPPED_BYTES = 16 << 20  # a larger array that is mapped from a file is not read
_STEP_BYTES = 16 << 20
_LONGEST_PATH = 4096


def file_stamp(path: Any) -> tuple[int, ...]:
    """The size and the times of the regular file that a string or a path names, if it names one."""
    try:
        status = os.stat(path) if len(os.fspath(path)) < _LONGEST_PATH else None
    except (OSError, TypeError, ValueError):
        return ()
    is_file = status and stat.S_ISREG(status.st_mode)
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns) if status and is_file else ()


def array_digest(array: np.ndarray[Any, Any], *, may_be_mapped: bool) -> bytes:
    """Of a plain array without objects. The same values in another memory order give the same digest."""
    digest = xxh3_128(ascii((array.dtype.descr, array.shape)).encode())
    if may_be_mapped and array.nbytes > _MAPPED_BYTES and (place := _mapped_from(array)):
        digest.update(ascii((place, array.strides)).encode())
    elif array.dtype.names:  # the padding between fields may hold anything
        for name in array.dtype.names:
            digest.update(array_digest(array[name], may_be_mapped=False))
    elif array.nbytes:
        array = np.atleast_1d(array)
        rows = max(1, _STEP_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            digest.update(np.ascontiguousarray(array[start : start + rows]).reshape(-1).view(np.uint8).data)
    return digest.digest()


def tensor_digest(tensor: Any, *, may_be_mapped: bool) -> bytes:
    from stoker.transport.tensors import sparse_parts

    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001 (documented)
        digest = xxh3_128(ascii((tensor.dtype, tensor.layout, tensor.device.type)).encode())
        tensor = tensor.detach()
        if tensor.is_nested or tensor.is_quantized or tensor.layout is not torch.strided:
            parts = tensor.unbind() if tensor.is_nested else sparse_parts(tensor) or [tensor.dequantize()]
            digest.update(b"" if tensor.is_nested else ascii(tensor.shape).encode())
            for part in parts:
                digest.update(tensor_digest(part, may_be_mapped=may_be_mapped))
            return digest.digest()
        tensor = tensor.cpu().resolve_conj().resolve_neg()
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        integers = getattr(torch, f"int{8 * tensor.dtype.itemsize}")
        # Unlike `.numpy()`, this leaves the tensor resizable.
        array = np.from_dlpack(tensor.view(integers)) if tensor.numel() else np.empty(tensor.shape)
        digest.update(array_digest(array, may_be_mapped=may_be_mapped))
    return digest.digest()


def json_fields(state: Any) -> dict[str, bytes] | None:
    """A digest of each field, if an object's state is JSON, as a tokenizer's is.

    A call changes a tokenizer's padding. As one part, its vocabulary would then no longer be watched.
    """
    if type(state) is bytes and state.startswith(b"{"):
        with suppress(ValueError):
            fields = json.loads(state).items()
            return {name: xxh3_128(json.dumps(field).encode()).digest() for name, field in fields}
    return None


def opened_file(value: Any) -> tuple[Any, ...] | None:
    """What an open file, or a handle of h5py or lmdb, reads. None for any other value."""
    with suppress(AttributeError, OSError, TypeError, ValueError):
        if isinstance(value, io.IOBase):
            name = value.name  # type: ignore[attr-defined]
            return (os.path.abspath(name), file_stamp(name)) if value.readable() else ()
        if package_of(type(value)) == "h5py":
            return os.path.abspath(value.file.filename), file_stamp(value.file.filename), value.name
        if type(value).__name__ == "Environment" and hasattr(value, "begin"):
            return os.path.abspath(value.path()), value.info()["last_txnid"]
    return None


def _mapped_from(array: np.ndarray[Any, Any]) -> tuple[Any, ...] | None:
    """The file and the offset, by the kernel's list, since a view does not know that it is mapped."""
    address = array.__array_interface__["data"][0]
    with suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
            span, _, offset, _, _, *path = line.split(maxsplit=5)
            start, end = (int(each, 16) for each in span.split("-"))
            if start <= address < end and path and (stamp := file_stamp(path[0])):
                return path[0], stamp, int(offset, 16) + address - start
    return None
