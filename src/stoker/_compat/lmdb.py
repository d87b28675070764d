"""What Stoker needs of lmdb beyond its documented names."""

from __future__ import annotations

import os
import sys


def allow_reopening() -> None:
    """In a forked child: let it open a database that its parent has open, which is how LMDB is to be used.

    lmdb lists the open ones to refuse a second open in one process, and a child inherits that list. Closing
    the inherited one instead would release the parent's read transactions.
    """
    module = sys.modules.get("lmdb._envid")
    if module is not None and (keys_of := getattr(module, "env_keys", None)):
        pid = os.getpid()
        vars(module)["env_keys"] = lambda *arguments: tuple((pid, key) for key in keys_of(*arguments))
