"""The seed that `num_workers="auto"` draws where the user gave none.

Unlike the user's, it gives way: to the first rank's where the ranks share out one order, and to a saved one.
"""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

import torch

from stoker._compat.torch import default_store
from stoker.checks import group_rank, length_of
from stoker.engine.supervisor import LONG_WAIT_SECONDS, warn_of_long_wait
from stoker.errors import StokerError
from stoker.sampling.source import IndexSource

_agreements: Counter[str] = Counter()  # so far, by what they were for


class DrawnSeed(int):
    """A loader's `seed` that the user did not choose. It stays one when a framework passes it back in."""

    is_shared = False  # all ranks have it


def draw(generator: torch.Generator | None) -> DrawnSeed:
    device = "cpu" if generator is None else generator.device
    return DrawnSeed(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator).item())


def replace(loader: Any, seed: int, *, is_shared: bool) -> None:
    """Give another to the loader, and to the samplers that were made from its seed."""
    drawn = vars(loader)["seed"] = DrawnSeed(seed)
    drawn.is_shared = is_shared
    for link in IndexSource(loader.sampler, loader.batch_sampler, None).chain:
        if getattr(link, "follows_loader", False) is True:
            link.follow(seed)


def share(loader: Any, occasion: str) -> None:
    """Take the first rank's. Every rank calls it for the same loaders, and the first waits for none."""
    rank, world = group_rank() or (0, 1)
    if not isinstance(loader.seed, DrawnSeed) or loader.seed.is_shared or world == 1:
        return
    name, store = f"{occasion}/{length_of(loader.dataset)}", default_store()
    _agreements[name] += 1
    key = f"stoker/seed/{name}/{_agreements[name]}"
    if rank == 0:
        store.set(key, str(int(loader.seed)))
    started, has_warned = time.monotonic(), False
    # Not a blocking wait, which would hold the client's lock against torch's own use of it.
    while not store.check([key]):
        waited = time.monotonic() - started
        cause = (
            'With num_workers="auto" all ranks take the first one\'s seed, and it has made no such loader.'
        )
        if waited > store.timeout.total_seconds():
            raise StokerError(f"{cause} Make the loader on every rank, or pass seed=.")
        if waited > LONG_WAIT_SECONDS and not has_warned:
            has_warned = True
            warn_of_long_wait(cause)
        time.sleep(min(0.1, 0.001 + waited / 10))
    replace(loader, int(store.get(key)), is_shared=True)
