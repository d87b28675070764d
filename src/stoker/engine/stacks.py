"""A worker's stacks as the user needs them: their own frames first, and none of the machinery."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections import Counter
from typing import NamedTuple

from stoker.engine import worker
from stoker.engine.process import child

_FRAME = re.compile(r'^ *File "(.*)", line (\d+|\?\?\?)(,?) in (.*)$', re.MULTILINE)
_PACKAGE = os.path.join(*sys.modules["stoker"].__path__, "")
# Frames beyond these are the engine's, and in a forked worker the trainer's at the time of the fork.
_ENTRIES = (worker.__file__, child.__file__)
_MOST_FRAMES, _MOST_OWN_FRAMES, _MOST_THREADS = 25, 3, 8


class _Frame(NamedTuple):
    """One line of a stack."""

    file: str
    line: str
    function: str

    @property
    def is_own(self) -> bool:
        return self.file.startswith(_PACKAGE)


def tidy(dump: str) -> str:
    """Takes the text of `faulthandler` or of `traceback.format_stack`. Other text is returned as it is."""
    threads = [frames for part in dump.split("\n\n") if (frames := _parse(part))]
    if not threads:
        return dump.strip()
    # Each dump ends with the main thread, which does the loading unless there are fetch threads.
    shown = [frames for thread in reversed(threads) if (frames := _users_part(thread))]
    counted = Counter(shown or [threads[-1][:_MOST_OWN_FRAMES]])
    parts = [_show(frames, count) for frames, count in list(counted.items())[:_MOST_THREADS]]
    if len(counted) > _MOST_THREADS:
        parts.append(f"And {len(counted) - _MOST_THREADS} more stacks.")
    return "\n".join(parts)


def _parse(text: str) -> tuple[_Frame, ...]:
    """Most recent call first."""
    found = _FRAME.findall(text)
    is_oldest_first = bool(found and found[0][2])  # only `traceback` puts a comma after the line
    frames = tuple(_Frame(file, line, function) for file, line, _, function in found)
    return frames[::-1] if is_oldest_first else frames


def _users_part(frames: tuple[_Frame, ...]) -> tuple[_Frame, ...]:
    entry = next((n for n, frame in enumerate(frames) if frame.file in _ENTRIES), None)
    kept = [frame for frame in frames[:entry] if not frame.is_own]
    while kept and kept[-1].file == threading.__file__:
        kept.pop()
    return tuple(kept)


def _show(frames: tuple[_Frame, ...], threads: int) -> str:
    lines = [f"Stack{f' of {threads} threads' if threads > 1 else ''} (most recent call first):"]
    lines += [f'  File "{file}", line {line}, in {name}' for file, line, name in frames[:_MOST_FRAMES]]
    if len(frames) > _MOST_FRAMES:
        lines += ["  ...", '  File "{}", line {}, in {}'.format(*frames[-1])]
    return "\n".join(lines)
