"""Where CPython keeps a thread's values of `threading.local` objects."""

from __future__ import annotations

import ctypes
import gc
import threading
import weakref

_state_dict_address = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))


def owners_of_thread_locals() -> list[object]:
    """Objects that keep this thread's local values from being freed, those that it sets later too."""
    # Up to Python 3.12, the thread state's dict owns them.
    owners = [ctypes.cast(_state_dict_address(), ctypes.py_object).value]
    # From 3.13 they go with one object for each thread, which every local watches by a weak reference.
    probe = threading.local()
    for part in gc.get_referents(probe):
        if type(part) is set:
            owners += [watcher() for watcher in part if isinstance(watcher, weakref.ref)]
    return owners
