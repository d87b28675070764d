"""What Stoker needs of multiprocessing beyond its documented names."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import current_process
from multiprocessing.process import ORIGINAL_DIR  # type: ignore[attr-defined,unused-ignore]
from multiprocessing.util import Finalize, get_temp_dir
from typing import Any


def at_process_exit(callback: Callable[[], None]) -> None:
    """Unlike `atexit`, this also runs in a multiprocessing child, and before daemon children are killed."""
    Finalize(None, callback, exitpriority=20)


def pass_to_children(name: str, value: object) -> None:
    """Each process that multiprocessing starts from now on gets the value: pickled, unless it is forked."""
    current_process()._config[name] = value  # type: ignore[attr-defined]


def socket_folder() -> str:
    """The temporary folder for multiprocessing's sockets, made now so that forked children share it."""
    return get_temp_dir()


def set_exit_code(process: Any, code: int) -> None:
    """For a process that something else has reaped, which multiprocessing would take to run for ever."""
    process._popen.returncode = code


@contextmanager
def without_missing_script() -> Iterator[None]:
    """multiprocessing would have a child run `__main__.__file__` even where that is "<stdin>" or a pipe."""
    main = vars(sys.modules["__main__"])
    path = main.get("__file__")
    if not isinstance(path, str) or os.path.isfile(os.path.join(ORIGINAL_DIR or "", path)):
        yield
        return
    try:
        main["__file__"] = None
        yield
    finally:
        main["__file__"] = path
