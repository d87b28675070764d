"""The state of a torch module that transforms batches."""

from __future__ import annotations

from typing import Any

from stoker.errors import mismatch


class ModuleState:
    """What is not a weight in a module: its extra state, and the buffers that have ever changed.

    Buffers are compared by value with a copy made at the start, because torch's version counters miss
    batch norm's running statistics and everything that is written through `.data`.
    """

    def __init__(self, module: Any, name: str) -> None:
        """`name` is what messages call it."""
        self._module, self._name = module, name
        self._parameters = {name for name, _ in module.named_parameters(remove_duplicate=False)}
        quantized = [
            f"{name}.".lstrip(".")
            for name, layer in module.named_modules()
            if type(layer).__module__.startswith("torch.ao.nn.")
        ]
        self._parameters |= {name for name in module.state_dict() if name.startswith(tuple(quantized))}
        self._norms = {
            f"{prefix}.{name}".removeprefix("."): layer
            for prefix, layer in module.named_modules(remove_duplicate=False)
            if type(layer).__module__.startswith("torch.nn.") and hasattr(layer, "track_running_stats")
            for name, _ in layer.named_buffers(recurse=False)
        }
        self._initial = {
            name: value.clone()
            for name, value in module.state_dict().items()
            if name not in self._parameters and _is_comparable(value)
        }
        self._changed: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        """It is called for each batch, and most of a frozen network is weights."""
        from stoker._compat.torch import state_entries

        return {
            name: value.detach() if _is_comparable(value) else value
            for name, value in state_entries(self._module).items()
            if name not in self._parameters and self._is_state(name, value)
        }

    def _is_state(self, name: str, value: Any) -> bool:
        if type(value).__name__ == "UninitializedBuffer":
            return False
        if name not in self._changed:
            # In eval mode torch's norm layers only read, so a frozen network costs no wait for the device.
            if name in self._norms and not self._norms[name].training:
                return False
            if name in self._initial and _is_same(value, self._initial[name]):
                return False
            self._changed.add(name)
        return True

    def load_state_dict(self, state: Any) -> None:
        whole = self._module.state_dict()
        if not isinstance(state, dict):
            raise mismatch(f"the type of {self._name}'s state", type(state).__name__, "dict")
        whole.update({name: self._initial[name].clone() for name in self._changed & self._initial.keys()})
        whole.update(state)
        try:
            self._module.load_state_dict(whole)
        except RuntimeError as error:
            present = [name for name in self._module.state_dict() if name not in self._parameters]
            raise mismatch(f"{self._name}'s state", list(state), present[:8], str(error)) from error
        self._changed = set(state)


def _is_comparable(value: Any) -> bool:
    import torch

    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return value.layout is torch.strided and not value.is_nested


def _is_same(value: Any, initial: Any) -> bool:
    if not _is_comparable(value) or (value.dtype, value.device) != (initial.dtype, initial.device):
        return False
    return bool(initial.is_meta or initial.equal(value))
