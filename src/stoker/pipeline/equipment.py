"""What a pipeline keeps from one pass to the next: backends, device stages and their threads."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stoker.engine.backends import backend_for
from stoker.engine.background import Deadline, KeptThread
from stoker.engine.protocol import Backend
from stoker.engine.scheduler import Scheduler
from stoker.observe.counters import WorkerCounters

if TYPE_CHECKING:
    from stoker.device.stage import DeviceStage


class Equipment:
    """One step's share. Each part is made on first use, and again after `close`."""

    def __init__(self) -> None:
        self.workers = WorkerCounters()
        self.scheduler: Scheduler | None = None  # started for a pass whose stage has not taken it yet
        self.device: DeviceStage | None = None
        self._backend: Backend | None = None
        self._thread: KeptThread | None = None
        self._closing: list[Backend | KeptThread | Scheduler] = []

    def backend(self, executor: Any) -> Backend:
        self._backend = self._backend or backend_for(executor)
        return self._backend

    def thread(self) -> KeptThread:
        self._thread = self._thread or KeptThread("device")
        return self._thread

    def device_stage(self, device: Any, transform: Callable[[Any], Any] | None = None) -> DeviceStage:
        from stoker.device.stage import DeviceStage

        self.device = self.device or DeviceStage(device, transform)
        return self.device

    def close(self, deadline: Deadline) -> bool:
        parts = [*self._closing, self.scheduler, self._thread, self._backend]
        self.scheduler = self._thread = self._backend = None
        self._closing = [part for part in parts if part and not part.close(deadline.left())]
        if self.device and not self._closing:
            self.device.close()
        return not self._closing
