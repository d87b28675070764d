"""The frameworks that each extra needs. Their private parts move, so the floors are recent."""

from __future__ import annotations

import re
from importlib import metadata, util

OLDEST = {"accelerate": "1.16", "lightning": "2.6", "transformers": "5.27"}


def require(package: str, *, extra: str) -> None:
    remedy = f'pip install "stoker[{extra}]"'
    try:
        found = metadata.version(package) if util.find_spec(package) else None
    except metadata.PackageNotFoundError:
        found = None
    if found is None:
        raise ImportError(f"This integration needs {package}, which is not installed: {remedy}", name=package)
    if _release(found) < _release(OLDEST[package]):
        raise ImportError(
            f"This integration needs {package} {OLDEST[package]} or later, and {found} is installed: "
            f"{remedy}",
            name=package,
        )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
