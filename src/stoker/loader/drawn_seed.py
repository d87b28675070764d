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
from stoker.default_device import draw_seed
from stoker.engine.supervisor import LONG_WAIT_SECONDS, warn_of_long_wait
from stoker.errors import StokerError
from stoker.sampling.samplers import IndexedSampler
from stoker.sampling.source import IndexSource
from stoker.state.progress import Checkpoint

_agreements: Counter[str] = Counter()  # so far, by what they were for


class DrawnSeed(int):
    """A loader's `seed` that the user did not choose. It stays one when a framework passes it back in."""

    is_shared = False  # all ranks have it


def draw(generator: torch.Generator | None) -> DrawnSeed:
    return DrawnSeed(draw_seed(generator).item())


def replace(loader: Any, seed: int, *, is_shared: bool) -> None:
    """Give another to the loader, and to the samplers that were made from its seed."""
    before = loader.seed
    drawn = vars(loader)["seed"] = DrawnSeed(seed)
    drawn.is_shared = is_shared
    for link in IndexSource(loader.sampler, loader.batch_sampler, None).chain:
        if isinstance(link, IndexedSampler) and link.loaders_seed == before:
            link.follow(seed)


def adopt(loader: Any, saved: Checkpoint) -> None:
    """Take a state's, unless ranks that have their own would then all load the same batches."""
    seed, (rank, world) = saved.identity.get("seed"), group_rank() or (0, 1)
    if not isinstance(loader.seed, DrawnSeed) or type(seed) is not int:
        return
    is_shared = loader.seed.is_shared or (saved.is_portable and saved.batching["number of replicas"] > 1)
    if is_shared or world == 1 or rank == (saved.location or {}).get("rank", 0):
        replace(loader, seed, is_shared=is_shared)


def share(loader: Any, occasion: str) -> None:
    """Have the loader take the first rank's."""
    seed = loader.seed
    if (agreed := of_first_rank(seed, loader.dataset, occasion)) is not seed:
        replace(loader, agreed, is_shared=True)


def of_first_rank(seed: Any, dataset: Any, occasion: str) -> Any:
    """Its counterpart there, if it was drawn. The first rank waits for no other.

    Calls are matched by their order, among those for the same occasion and length of dataset.
    """
    rank, world = group_rank() or (0, 1)
    if not isinstance(seed, DrawnSeed) or seed.is_shared or world == 1:
        return seed
    name, store = f"{occasion}/{length_of(dataset)}", default_store()
    _agreements[name] += 1
    key = f"stoker/seed/{name}/{_agreements[name]}"
    if rank == 0:
        store.set(key, str(int(seed)))
    else:
        _wait_for(key, store)
        seed = int(store.get(key))
        if store.add(f"{key}/readers", 1) == world - 1:  # torchrun keeps the store when it restarts a job
            store.delete_key(key)
            store.delete_key(f"{key}/readers")
    agreed = DrawnSeed(seed)
    agreed.is_shared = True
    return agreed


def _wait_for(key: str, store: Any) -> None:
    """Not the store's own wait, which would hold the client's lock against torch's use of it."""
    cause = 'With num_workers="auto" all ranks take the first one\'s seed, and it has made no such loader.'
    started, has_warned = time.monotonic(), False
    while not store.check([key]):
        waited = time.monotonic() - started
        if waited > store.timeout.total_seconds():
            raise StokerError(f"{cause} Make the loader on every rank, or pass seed=.")
        if waited > LONG_WAIT_SECONDS and not has_warned:
            has_warned = True
            warn_of_long_wait(cause)
        time.sleep(min(0.1, 0.001 + waited / 10))
