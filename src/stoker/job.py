"""A name that all processes of one training job agree on, under which they find what they share.

It starts as a hash of multiprocessing's `authkey`, which children inherit. Ranks then adopt the name that
was first put in their process group's store, and Ray's actors adopt the trainer's.
"""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace

from stoker.checks import group_rank

_state = SimpleNamespace(adopted=None, is_in_ray=False, has_joined=False, has_parents_group=False)
# Each is called in the trainer before Stoker starts worker processes: once, and not for each worker.
before_workers: list[Callable[[], None]] = []


def name(otherwise: str | None = None) -> str:
    """The adopted name, or else `otherwise`, or else that of this process's family."""
    own = _state.adopted or otherwise
    own = own or hashlib.blake2b(multiprocessing.current_process().authkey, digest_size=16).hexdigest()
    # A forked child must not use the store: its connection is the parent's.
    if not (_state.has_joined or _state.has_parents_group or is_worker()) and group_rank():
        from stoker._compat.torch import default_store

        _state.has_joined = True
        with suppress(RuntimeError):  # the store went with a rank that failed
            own = _state.adopted = default_store().compare_set("stoker/job", "", own).decode()
    return own


def adopted() -> str | None:
    """The name, if it was agreed with other ranks or given by a trainer."""
    adopted: str | None = _state.adopted
    return adopted


def adopt(job: str | None, *, is_in_ray: bool = False) -> None:
    _state.adopted, _state.is_in_ray = job, is_in_ray


def is_in_ray() -> bool:
    """This process is one of Stoker's actors."""
    return bool(_state.is_in_ray)


def is_worker() -> bool:
    """This process is a worker of Stoker's loader or of torch's."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info is not None and get_worker_info() is not None


def _note_fork() -> None:
    _state.has_parents_group = bool(group_rank())


os.register_at_fork(after_in_child=_note_fork)
if multiprocessing.parent_process() and multiprocessing.get_start_method(allow_none=True) == "fork":
    _note_fork()  # it came before this import
