"""Stoker inside training frameworks. Each module imports its framework, and only when it is first used."""

from __future__ import annotations

import re
from importlib import import_module, metadata, util
from types import ModuleType

OLDEST = {"accelerate": "1.1", "lightning": "2.5", "transformers": "5.25"}


def __getattr__(name: str) -> ModuleType:
    if name not in ("accelerate", "fabric", "lightning", "pytorch_lightning", "transformers"):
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


def require_lightning(module: str) -> None:
    """As `require`, for a module of `lightning`, `pytorch_lightning` or `lightning_fabric`."""
    package = import_module(module.partition(".")[0])
    if _release(package.__version__) < _release(oldest := OLDEST["lightning"]):
        raise ImportError(
            f"Stoker needs {package.__name__} {oldest} or later, and {package.__version__} is installed",
            name=package.__name__,
        )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
