"""Finding the moment at which a call first draws a random number, and what it has computed by then."""

from __future__ import annotations

import dis
import linecache
import re
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from stoker.state.code_variables import is_dataset

_NO_STEPS = sys.stdlib_module_names | {"numpy", "stoker"}  # generators and glue, which hold no data
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_LEAVES = (
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE",
    "RERAISE",
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "JUMP_ABSOLUTE",
)


class FirstDraw:
    """Traces one call line by line until it has drawn. The rest runs untraced, and so at its usual speed.

    Args:
        has_drawn: Asked after each line.
        is_own: Whether a file is the user's or the dataset's, and so the place to point at.
    """

    def __init__(self, has_drawn: Callable[[], bool], is_own: Callable[[str], bool]) -> None:
        self._has_drawn, self._is_own = has_drawn, is_own
        self._stack: list[tuple[FrameType, int]] = []  # each frame, and the line that it last began
        self._started = self._resumed = 0.0
        self.place: dict[str, Any] | None = None
        self.held: list[Any] = []  # the variables that the rest of the call goes on to use
        self.seconds_before = 0.0  # an upper bound, since tracing slows Python's code
        self.seconds_after = 0.0

    def run(self, function: Callable[[Any], Any], argument: Any) -> Any:
        earlier = sys.gettrace()
        self._started = self._resumed = time.perf_counter()
        sys.settrace(self._trace)
        try:
            return function(argument)
        finally:
            self.seconds_after += time.perf_counter() - self._resumed
            sys.settrace(earlier)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        now = time.perf_counter()
        if self._stack and self._has_drawn():
            sys.settrace(None)
            self.seconds_after = now - self._resumed  # the line that drew is not a cache's to save
            self._describe(argument if event == "return" else None)
        else:
            self.seconds_before = now - self._started
            if event == "call":
                self._stack.append((frame, frame.f_lineno))
            elif event == "return":
                del self._stack[-1:]
            elif self._stack:
                self._stack[-1] = frame, frame.f_lineno
        self._resumed = time.perf_counter()
        return None if self.place else self._trace

    def _describe(self, returned: Any) -> None:
        frames, self._stack = self._stack[::-1], []
        own = [(frame, line) for frame, line in frames if self._is_own(frame.f_code.co_filename)]
        frame, line = (own or frames)[0]
        file = frame.f_code.co_filename
        working = [each for each, _ in frames if _package(each) not in _NO_STEPS]
        owners = [type(each.f_locals["self"]) for each in working if "self" in each.f_locals]
        steps = [kind for kind in owners if not is_dataset(kind)]
        code = linecache.getline(file, line).strip()
        self.place = {"file": file, "line": line, "code": code, "step": steps[0].__name__ if steps else None}
        self.held = [returned, *(value for each in working for value in _still_used(each))]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _still_used(frame: FrameType) -> list[Any]:
    """The local variables that the rest of the function may read before it assigns to them."""
    steps = list(dis.get_instructions(frame.f_code))
    start = sum(step.offset < frame.f_lasti for step in steps)
    return [value for name, value in frame.f_locals.items() if _is_read(name, steps, start)]


def _is_read(name: str, steps: list[dis.Instruction], start: int) -> bool:
    places = {step.offset: place for place, step in enumerate(steps)}
    waiting, seen = [start], {len(steps)}
    while waiting:
        if (place := waiting.pop()) in seen:
            continue
        seen.add(place)
        step = steps[place]
        if use := _use_of(name, step):
            if use == "LOAD":
                return True
            continue
        waiting += [places[step.argval]] if step.opcode in _JUMPS else []
        waiting += [] if step.opname.startswith(_LEAVES) else [place + 1]
    return False


def _use_of(name: str, step: dis.Instruction) -> str | None:
    if "FAST" not in step.opname and "DEREF" not in step.opname:
        return None
    names = step.argval if type(step.argval) is tuple else (step.argval,)  # Python 3.13 joins two steps
    uses: list[str] = re.findall("LOAD|STORE|DELETE", step.opname)
    return uses[names.index(name)] if uses and name in names else None
