"""The errors of reading files, and the limits that bound its memory and time."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import NoReturn

from stoker.errors import StokerError

MAX_RECORD_BYTES = 256 << 20
# How much is decompressed and dropped to get past one record. A compression bomb could take hours.
MAX_DISCARD_BYTES = 1 << 30

OnBad = Callable[[str, Exception], None]


class BadData(StokerError, ValueError):
    """A record or a part of a file cannot be read, however often it is tried. It may be skipped."""


class MissingColumn(BadData):
    """A Parquet file lacks a column that was asked for. It is never skipped."""


class FileChanged(StokerError, OSError):
    """A file no longer has the size that it was listed with."""


class Damage(Exception):
    """The rest of a file cannot be read. Whoever knows the place makes a `BadData` of it."""


def report(on_bad: OnBad, place: str, problem: str) -> None:
    on_bad(place, BadData(f"{place}: {problem}"))


def refuse(place: str, error: Exception) -> NoReturn:
    """The `on_bad` that skips nothing."""
    raise error from None


def too_large(what: str) -> str:
    return f"{what} is larger than the limit of {MAX_RECORD_BYTES / (1 << 20):g} MiB for one record"


def require_extra() -> None:
    """It imports none of the packages, since each format needs only some."""
    packages = ["braceexpand", "fsspec", "msgspec", "platformdirs", "pyarrow"]
    for package in packages if sys.version_info >= (3, 14) else [*packages, "backports.zstd"]:
        try:
            is_installed = find_spec(package) is not None
        except ImportError:
            is_installed = False
        if not is_installed:
            raise ImportError(f'stoker.Files needs {package}: pip install "stoker[streams]"', name=package)
