"""One core for a copy into pinned memory on Stoker's thread, since the trainer and workers need the rest."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stoker._compat.torch import set_openmp_threads
from stoker.call_context import this_thread


@contextmanager
def one_intra_op_thread() -> Iterator[None]:
    """Limit torch's operations on this thread, if it is one of Stoker's.

    `torch.set_num_threads` would also limit every thread that starts later, the trainer's own included.
    """
    count = torch.get_num_threads()  # torch sets a new thread's count at its first call, so that comes first
    if count == 1 or not this_thread.background:
        yield
        return
    try:
        set_openmp_threads(1)
        yield
    finally:
        set_openmp_threads(count)
