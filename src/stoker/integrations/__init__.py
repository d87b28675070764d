"""Stoker inside training frameworks. Each module imports its framework, and only when it is first used."""

from __future__ import annotations

import re
from importlib import import_module, metadata, util
from types import ModuleType

# The frameworks' private parts move, so these are recent.
OLDEST = {"accelerate": "1.16", "lightning": "2.6", "transformers": "5.27"}


def __getattr__(name: str) -> ModuleType:
    if name not in ("accelerate", "fabric", "lightning", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")


def require(package: str, *, extra: str) -> None:
    """Raise an ImportError that names the extra, if a framework is missing or too old."""
    try:
        found = metadata.version(package) if util.find_spec(package) else None
    except metadata.PackageNotFoundError:
        found = None
    if found is None:
        lack = ", which is not installed"
    elif _release(found) < _release(OLDEST[package]):
        lack = f" {OLDEST[package]} or later, and {found} is installed"
    else:
        return
    raise ImportError(f'This integration needs {package}{lack}: pip install "stoker[{extra}]"', name=package)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
