"""The time that each line of the user's code takes, with all that it calls in libraries."""

from __future__ import annotations

import inspect
import linecache
import site
import sys
import sysconfig
import time
from collections import defaultdict
from pathlib import Path
from types import FrameType
from typing import Any

from torch.utils.data import Dataset

from stoker.observe.contents import walk

_SHOWN = 8
_LEAST_SHARE = 0.01
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[2]) + "/",
    "<",
)
Line = tuple[str, int]


class LineTimer:
    """Traces one thread. `slowest` may be called on another, also while a line hangs."""

    def __init__(self, dataset: Any) -> None:
        # A dataset from a library, such as torchvision's, is traced too.
        kinds = {type(value) for _, value in walk({"dataset": dataset}, 50)}
        datasets = [kind for kind in kinds if issubclass(kind, Dataset) or kind is type(dataset)]
        methods = [getattr(kind, name, None) for kind in datasets for name in ("__getitem__", "__iter__")]
        self._is_traced = {
            method.__code__.co_filename: True
            for method in methods
            if inspect.isfunction(method) and not method.__module__.startswith(("torch.", "stoker."))
        }
        self._seconds: defaultdict[Line | None, float] = defaultdict(float)
        self._callers: list[Line | None] = []
        self._line: Line | None = None
        self._since = time.perf_counter()

    def start(self) -> None:
        self._since = time.perf_counter()
        sys.settrace(self._on_call)

    def forget(self) -> None:
        self._seconds, self._since = defaultdict(float), time.perf_counter()

    def slowest(self) -> list[dict[str, Any]]:
        seconds = self._seconds.copy()
        seconds[self._line] += time.perf_counter() - self._since
        total = sum(seconds.values())
        ranked = sorted(((took, line) for line, took in seconds.items() if line), reverse=True)
        return [
            {
                "file": file,
                "line": number,
                "code": linecache.getline(file, number).strip(),
                "share": took / total,
            }
            for took, (file, number) in ranked[:_SHOWN]
            if took >= _LEAST_SHARE * total
        ]

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        file = frame.f_code.co_filename
        if file not in self._is_traced:
            self._is_traced[file] = not file.startswith(_LIBRARIES)
        if not self._is_traced[file]:
            return None
        self._callers.append(self._line)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._seconds[self._line] += time.perf_counter() - self._since
        if event == "return":
            self._line = self._callers.pop() if self._callers else None
        else:
            self._line = (frame.f_code.co_filename, frame.f_lineno)
        self._since = time.perf_counter()
        return self._on_line
