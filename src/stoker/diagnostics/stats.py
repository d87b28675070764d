"""What `stats()` returns."""

from __future__ import annotations

import dataclasses
from typing import Any

from stoker.diagnostics.counters import ConsumerCounters, Slow
from stoker.diagnostics.findings import Finding, format_bytes, format_seconds, printable

_SHOWN, _CHANGES_SHOWN = 3, 6


@dataclasses.dataclass(frozen=True)
class StageStats:
    """The totals of one stage of a pipeline."""

    name: str
    items: int
    workers: int
    busy_seconds: float  # summed over its workers
    busy: float  # as a share of the loop, for one worker
    put_seconds: float  # its thread waited for room
    get_seconds: float  # the next stage waited for it


@dataclasses.dataclass(frozen=True)
class SourceStats:
    """The totals of one source of a `Stream`."""

    samples: int  # that this loader has given
    passes: int  # whole ones over the source, with those before a resume


@dataclasses.dataclass(frozen=True, repr=False)
class Stats:
    """Totals over all passes. The loop is the time from `iter()` to the latest batch of each."""

    batches: int
    samples: int
    loop_seconds: float
    samples_per_second: float
    batches_per_second: float
    wait_seconds: float
    wait_fraction: float
    wait_p50: float
    wait_p90: float
    wait_p99: float
    start_seconds: float
    errors: int
    restarts: int = 0
    buffered_bytes: int = 0
    fetch_seconds: float = 0.0
    collate_seconds: float = 0.0
    transform_seconds: float = 0.0
    transfer_seconds: float = 0.0
    device_seconds: float = 0.0
    device_copy_seconds: float = 0.0
    device_wait_seconds: float = 0.0
    blocked_fraction: float = 0.0
    queued_fraction: float = 0.0
    cache_hits: int = 0
    cache_misses: int = 0
    cache_hit_rate: float = 0.0
    num_workers: int = 0
    worker_counts: tuple[tuple[float, int], ...] = ()  # from which second of the loop, how many
    worker_busy: tuple[float, ...] = ()
    stages: tuple[StageStats, ...] = ()
    sources: dict[str, SourceStats] = dataclasses.field(default_factory=dict)
    slowest: tuple[Slow, ...] = ()
    findings: tuple[Finding, ...] = ()
    bottleneck: str = "Nothing has been received yet."

    @classmethod
    def of(cls, consumer: ConsumerCounters, samples: int, **rest: Any) -> Stats:
        waited, loop, batches = consumer.wait_seconds, consumer.loop_seconds, consumer.batches
        rates = (samples / loop, batches / loop) if loop else (0.0, 0.0)
        p50, p90, p99 = map(consumer.wait_percentile, (50, 90, 99))
        waits = (waited, share(waited, loop), p50, p90, p99, consumer.start_seconds)
        return cls(batches, samples, loop, *rates, *waits, consumer.errors, **rest)

    def as_dict(self, prefix: str = "") -> dict[str, float]:
        """Numbers only, under flat names, for a logger."""
        flat = {name: value for name, value in vars(self).items() if isinstance(value, (int, float))}
        flat |= {f"worker{number}_busy": busy for number, busy in enumerate(self.worker_busy)}
        flat |= {f"stage{number}_{stage.name}_busy": stage.busy for number, stage in enumerate(self.stages)}
        for name, source in self.sources.items():
            flat |= {f"source_{name}_samples": source.samples, f"source_{name}_passes": source.passes}
        flat["slowest_seconds"] = self.slowest[0].seconds if self.slowest else 0.0
        return {prefix + name: value for name, value in flat.items()}

    def __repr__(self) -> str:
        percentiles = {"p50": self.wait_p50, "p90": self.wait_p90, "p99": self.wait_p99}
        steps = {
            "fetch": self.fetch_seconds,
            "collate": self.collate_seconds,
            "batch_transform": self.transform_seconds,
            "transfer": self.transfer_seconds,
            "device": self.device_seconds,
        }
        unit, whole = ("items", "items") if self.stages else ("samples", "batches")
        amount = f"{self.batches:,} {whole} in {format_seconds(self.loop_seconds)}"
        stalled = share(self.device_wait_seconds, self.loop_seconds)
        calls = self.cache_hits + self.cache_misses
        rows = [
            ("throughput", f"{self.samples_per_second:,.1f} {unit}/s; {amount}"),
            ("waiting", f"{self.wait_fraction:.0%} of the loop; {_times(percentiles)}"),
            ("device waits", f"{stalled:.0%} of the loop" if stalled else ""),
            ("time in", _times(steps)),
            ("workers", _counts(self.worker_counts)),
            ("workers busy", " ".join(f"{busy:.0%}" for busy in self.worker_busy)),
            ("stages busy", ", ".join(f"{stage.name} {stage.busy:.0%}" for stage in self.stages)),
            ("cache", f"{self.cache_hit_rate:.0%} hit rate; {calls:,} calls" if calls else ""),
            *(
                ("source", printable(f"{name}: {source.samples:,} samples, {source.passes:,} whole passes"))
                for name, source in self.sources.items()
            ),
            ("buffered", format_bytes(self.buffered_bytes)),
            ("faults", f"{self.restarts:,} restarts, {self.errors:,} errors"),
            *(("" if place else "slowest", str(slow)) for place, slow in enumerate(self.slowest[:_SHOWN])),
            *(("finding", printable(str(finding))) for finding in self.findings),
        ]
        return "\n".join(
            [self.bottleneck, *(f"  {label:<14}{text}".rstrip() for label, text in rows if text)]
        )


def stage_name(number: int, name: str) -> str:
    return f"stage {number} ({name})" if number else "the source"


def share(part: float, whole: float) -> float:
    return min(part / whole, 1.0) if whole > 0 else 0.0


def _counts(changes: tuple[tuple[float, int], ...]) -> str:
    """The latest, if there was any."""
    shown = [f"{count} from {format_seconds(at)}" if at else f"{count} at first" for at, count in changes]
    return ", ".join(["..."] * (len(shown) > _CHANGES_SHOWN) + shown[-_CHANGES_SHOWN:]) if shown[1:] else ""


def _times(seconds: dict[str, float]) -> str:
    return ", ".join(f"{name} {format_seconds(value)}" for name, value in seconds.items() if value)
