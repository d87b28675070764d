"""A copy of a model's buffers, such as batch norm's statistics, for a step that a resume does again."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from stoker._compat.torch import version_of

_MOST_BYTES = 64 << 20  # beyond this they are frozen weights or tables, too large to copy at every step


class BufferCopier:
    """Copies the buffers that a model has now, the smallest first, in one operation for each type."""

    def __init__(self, model: nn.Module) -> None:
        found = [
            (f"{path}.{name}".lstrip("."), module, name, buffer)
            for path, module in model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if type(buffer) is torch.Tensor and buffer.layout == torch.strided and not buffer.is_meta
        ]
        self._copied: list[tuple[str, nn.Module, str]] = []
        self._watched: list[tuple[str, nn.Module, str]] = []
        total = 0
        for path, module, name, buffer in sorted(found, key=lambda each: each[3].nbytes):
            total += buffer.nbytes
            (self._copied if total <= _MOST_BYTES else self._watched).append((path, module, name))

    def copy(self) -> BufferCopy | None:
        """None for a model without buffers."""
        return BufferCopy(self._copied, self._watched) if self._copied or self._watched else None


class BufferCopy:
    """The buffers as they were at one moment."""

    def __init__(
        self, copied: list[tuple[str, nn.Module, str]], watched: list[tuple[str, nn.Module, str]]
    ) -> None:
        groups: dict[Any, dict[str, torch.Tensor]] = defaultdict(dict)
        for path, module, name in copied:
            if (buffer := getattr(module, name, None)) is not None:
                groups[buffer.dtype, buffer.device][path] = buffer
        with torch.no_grad():
            self._groups = [
                (
                    {path: each.shape for path, each in group.items()},
                    torch.cat([*map(torch.flatten, group.values())]),
                )
                for group in groups.values()
            ]
        self._watched, self._versions = watched, _versions(watched)

    def problems(self) -> list[str]:
        """Why putting the copy back would not be enough."""
        return [
            f"its last batches are trained on again, but have changed the buffer {path}, which is too large "
            "to copy at every step. Save just after an optimizer step."
            for path, version in _versions(self._watched).items()
            if version != self._versions[path]
        ][:1]

    def state(self) -> dict[str, torch.Tensor]:
        return {
            path: part.reshape(shape)
            for shapes, flat in self._groups
            for (path, shape), part in zip(
                shapes.items(),
                torch.split(flat.cpu(), [shape.numel() for shape in shapes.values()]),
                strict=True,
            )
        }


def restore(model: nn.Module, state: dict[str, torch.Tensor]) -> None:
    for path, saved in state.items():
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        buffer = getattr(module, name)
        if buffer is not None and buffer.shape == saved.shape:
            buffer.detach().copy_(saved)
        else:
            setattr(module, name, saved.to(None if buffer is None else buffer.device, copy=True))


def _versions(places: list[tuple[str, nn.Module, str]]) -> dict[str, tuple[int, int] | None]:
    buffers = {path: getattr(module, name, None) for path, module, name in places}
    return {path: None if each is None else (id(each), version_of(each)) for path, each in buffers.items()}
