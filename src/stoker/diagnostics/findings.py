"""What a diagnosis is, with the thresholds and the wording that `stats()` and the report share."""

from __future__ import annotations

import dataclasses
import math

WAITING = 0.1  # share of the loop from which the trainer's waiting is a fault
SATURATED = 0.75
QUEUEING = 0.25  # a worker that waits for a core for more of its time shows that there is none to spare
SPARE_CORES = 0.5  # with less than this left over, another worker gains little


@dataclasses.dataclass(frozen=True)
class Finding:
    """A problem that was diagnosed: what it is, what shows it, and what to do."""

    kind: str
    title: str
    evidence: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.title}. {self.evidence} {self.remedy}"


def one_core(who: str, core: int) -> Finding:
    return Finding(
        "one-core",
        "Workers are confined to one core",
        f"CPU affinity keeps {who} on core {core}.",
        "Workers inherit the trainer's affinity. Look for taskset, the scheduler's CPU binding "
        "(--cpus-per-task), OMP_PROC_BIND and KMP_AFFINITY, or call os.sched_setaffinity in worker_init_fn.",
    )


def format_bytes(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1024)), 4)
    scaled = size / 1024**power
    return f"{scaled:.{int(scaled < 10 and power > 0)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * scale:,.0f} {unit}" if seconds * scale >= 100 else f"{seconds * scale:.3g} {unit}"


def printable(text: str) -> str:
    """One line, with control characters and undecodable bytes spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
