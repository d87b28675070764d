"""The steps of a WebDataset pipeline that seed themselves from the clock."""

from __future__ import annotations

import sys
from typing import Any


def unseeded_step(step: Any) -> str:
    """Why this step gives other samples in each run; empty if it does not."""
    filters, lists = sys.modules.get("webdataset.filters"), sys.modules.get("webdataset.shardlists")
    kind = type(step)
    if kind is getattr(filters, "FilterFunction", None) and step.f is getattr(filters, "_shuffle", None):
        is_seeded = len(step.args) > 2 or any(step.kw.get(name) is not None for name in ("seed", "rng"))
        return "" if is_seeded else "WebDataset's shuffle() is seeded by the clock: use wds.detshuffle"
    if kind is getattr(lists, "ResampledShards", None) and not step.deterministic:
        return "WebDataset's resampled shards are seeded by the clock: use deterministic=True"
    return ""
