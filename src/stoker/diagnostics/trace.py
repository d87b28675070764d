"""A bounded trace in Chrome's JSON format, which Perfetto opens. The file is whole after every flush."""

from __future__ import annotations

import json
import os
from collections import deque
from pathlib import Path

from stoker.diagnostics.logs import write_all

MAX_SPANS = 200_000
_MAX_LANES = 256
_END = b"\n]\n"


class Trace:
    """A timeline of the first batches, in a file that Perfetto opens.

    Any thread may add spans; one thread flushes them.
    """

    def __init__(self, path: Path, title: str) -> None:
        self._path = path
        self._pid = os.getpid()
        self._room = MAX_SPANS
        self._pending: deque[tuple[str, str, float, float]] = deque()
        self._lanes: dict[str, list[int]] = {}  # for each track, when each lane's last span ended
        self._lane_ids: dict[tuple[str, int], int] = {}
        first = {"ph": "M", "name": "process_name", "pid": self._pid, "args": {"name": title}}
        self._unwritten = [f"[\n{json.dumps(first)}"]
        self._size = 0  # of the file, without its closing bracket

    def add(self, track: str, name: str, start: float, seconds: float) -> None:
        if self._room > 0:
            self._room -= 1
            self._pending.append((track, name, start, seconds))
            if self._room == 0:
                self._pending.append(("trace", "full: later spans are left out", start + seconds, 0.0))

    def flush(self) -> None:
        for _ in range(len(self._pending)):
            self._encode(*self._pending.popleft())
        if not self._unwritten:
            return
        text = "".join(self._unwritten).encode()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(self._path, "r+b" if self._size else "xb", buffering=0) as file:
            file.seek(self._size)
            try:
                write_all(file, text + _END)
            except OSError:  # the disk is full: go back to the last whole file, or to none
                if self._size:
                    file.truncate(self._size + len(_END))
                    os.pwrite(file.fileno(), _END, self._size)
                else:
                    self._path.unlink()
                raise
        self._size += len(text)
        self._unwritten.clear()

    def _encode(self, track: str, name: str, start: float, seconds: float) -> None:
        begin = round(start * 1e6)
        end = max(begin, round((start + seconds) * 1e6))
        lane_id = self._lane_for(track, begin, end)
        self._unwritten.append(
            f',\n{{"ph":"X","name":{json.dumps(name)},"pid":{self._pid},"tid":{lane_id},'
            f'"ts":{begin},"dur":{end - begin}}}'
        )

    def _lane_for(self, track: str, begin: int, end: int) -> int:
        """Perfetto drops spans that partly overlap on one row, so a track has as many rows as it needs."""
        ends = self._lanes.setdefault(track, [])
        lane = next((lane for lane, busy_until in enumerate(ends) if busy_until <= begin), len(ends))
        lane = min(lane, _MAX_LANES - 1)
        if lane == len(ends):
            ends.append(end)
            lane_id = self._lane_ids[track, lane] = self._pid + len(self._lane_ids) + 1
            label = {"name": f"{track} ({lane + 1})" if lane else track}
            event = {"ph": "M", "name": "thread_name", "pid": self._pid, "tid": lane_id, "args": label}
            self._unwritten.append(f",\n{json.dumps(event)}")
        ends[lane] = end
        return self._lane_ids[track, lane]
