"""Checking that a framework has the private names that Stoker uses."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType


def require_names(package: str, names: Mapping[str, str]) -> None:
    """Raise an ImportError for a missing name, since Stoker would then resume at the wrong place.

    `names` maps "module" or "module:class", inside the package, to its attributes, separated by spaces.
    """
    for place, attributes in names.items():
        module, _, kind = place.partition(":")
        try:
            owner = import_module(f"{package}.{module}")
            owner = getattr(owner, kind) if kind else owner
            missing = [name for name in attributes.split() if not _has(owner, name)]
        except (ModuleNotFoundError, AttributeError):
            missing = attributes.split()
        if missing:
            version = import_module(package.partition(".")[0]).__version__
            raise ImportError(
                f"Stoker does not support {package} {version}: it needs {kind or module}.{missing[0]} to "
                f"resume at the right batch. Upgrade Stoker, or install an earlier {package}.",
                name=package,
            )


def _has(owner: type | ModuleType, name: str) -> bool:
    """An attribute of instances counts if a constructor names it."""
    constructors = [inspect.unwrap(base.__init__) for base in getattr(owner, "__mro__", ())]
    codes = [each.__code__ for each in constructors if hasattr(each, "__code__")]
    return hasattr(owner, name) or any(name in code.co_names for code in codes)
