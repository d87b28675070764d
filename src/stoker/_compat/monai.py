"""What Stoker needs of MONAI beyond its documented names."""

from __future__ import annotations

import sys
from typing import Any


def smart_cache_order(dataset: Any) -> list[int] | None:
    """For a `SmartCacheDataset`, the record that each index stands for, which `update_cache()` moves on."""
    kind = getattr(sys.modules.get("monai.data.dataset"), "SmartCacheDataset", ())
    if not issubclass(type(dataset), kind):
        return None
    return [*range(dataset._start_pos, dataset._total_num), *range(dataset._start_pos)]
