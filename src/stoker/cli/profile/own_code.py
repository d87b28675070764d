"""Which source files `stoker profile` points at: the user's own, and those of the dataset's classes."""

from __future__ import annotations

import inspect
import site
import sysconfig
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from stoker.state.walk import Place, Walk

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[2]) + "/",
    "<",
)


class OwnCode:
    """All files outside the libraries, and that of a dataset from a library, such as torchvision's."""

    def __init__(self, dataset: Any) -> None:
        datasets = [kind for kind in _types_in(dataset) if issubclass(kind, Dataset) or kind is type(dataset)]
        methods = [getattr(kind, name, None) for kind in datasets for name in ("__getitem__", "__iter__")]
        self._known = {
            method.__code__.co_filename: True
            for method in methods
            if inspect.isfunction(method) and not method.__module__.startswith(("torch.", "stoker."))
        }

    def includes(self, file: str) -> bool:
        if file not in self._known:
            self._known[file] = not file.startswith(_LIBRARIES)
        return self._known[file]


def _types_in(dataset: Any) -> set[type]:
    kinds: set[type] = set()

    def notice(value: Any, place: Place) -> bool:
        kinds.add(type(value))
        return False

    Walk({"dataset": dataset}, notice)
    return kinds
