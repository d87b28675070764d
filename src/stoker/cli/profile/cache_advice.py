"""Whether a `Cache` is worth advising, given what `cache_trial` measured, and the words for it."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from stoker.diagnostics.findings import Finding, format_bytes, format_seconds

_LEAST_SAVED_SECONDS, _LEAST_GAIN = 1e-4, 1.2  # below these, a cache is not worth its line


@dataclasses.dataclass(frozen=True)
class CacheAdvice:
    """What a cache would do for a dataset. Seconds are means for one sample, in one process."""

    samples: int  # in the dataset
    seconds: float  # to load it, with its share of collation and `batch_transform`
    repeated_seconds: float  # the part of that which gives the same result in every epoch
    hit_seconds: float  # to read that result from a cache
    bytes: int  # of all samples' results
    max_bytes: int  # the default bound
    first_draw: dict[str, Any] | None  # where the repeated part ends; None if it is the whole sample

    @property
    def share_that_fits(self) -> float:
        return min(1.0, self.max_bytes / max(self.bytes, 1))

    @property
    def cached_seconds(self) -> float:
        """What `seconds` becomes, from the second epoch on."""
        return self.seconds - self.share_that_fits * (self.repeated_seconds - self.hit_seconds)

    @property
    def gain(self) -> float:
        return self.seconds / self.cached_seconds

    @property
    def is_worthwhile(self) -> bool:
        return self.seconds - self.cached_seconds >= _LEAST_SAVED_SECONDS and self.gain >= _LEAST_GAIN

    def as_dict(self) -> dict[str, Any]:
        use = "cache.function(...)" if self.first_draw else "cache.dataset(dataset)"
        derived = {name: getattr(self, name) for name in ("gain", "cached_seconds", "share_that_fits")}
        return {"use": use, **derived, **dataclasses.asdict(self)}

    def as_finding(self) -> Finding:
        times = f"{self.gain:.{int(self.gain < 10)}f}"
        before, after = format_seconds(self.seconds), format_seconds(self.cached_seconds)
        evidence = f"{self._what_repeats()} From the second epoch on, a sample would take about {after} "
        evidence += f"instead of {before}. The results come to about {format_bytes(self.bytes)}"
        if self.share_that_fits < 1:
            evidence += f", of which {self.share_that_fits:.0%} fit the default bound of "
            evidence += format_bytes(self.max_bytes)
        remedy = "With cache = stoker.Cache(), " + (
            "move that work into a function of the path or the index, and wrap it in cache.function(...). "
            "Keep the random augmentation outside."
            if self.first_draw
            else "load cache.dataset(dataset)."
        )
        if self.share_that_fits < 1:
            remedy += " More would fit with smaller results, max_bytes or a folder."
        return Finding("cache", f"A cache would load about {times} times as fast", f"{evidence}.", remedy)

    def _what_repeats(self) -> str:
        if not (draw := self.first_draw):
            return "Each sample is the same in every epoch."
        step = f"in {draw['step']}, " if draw["step"] else ""
        return (
            f"{self.repeated_seconds / self.seconds:.0%} of a sample's time is the same work in every epoch: "
            f"all before its first random draw, {step}at {os.path.basename(draw['file'])}:{draw['line']}"
            + (f", `{draw['code']}`." if draw["code"] else ".")
        )
