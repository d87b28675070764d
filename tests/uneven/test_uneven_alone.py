"""What needs no second process: the options, a group of one, the copy, and the agreement among threads."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from uneven_data import Stream

import stoker
from stoker._compat import torch as torch_private
from stoker.loader.uneven import spare
from stoker.loader.uneven.agreement import Longest, Shortest
from stoker.loader.uneven.board import Board


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"uneven": "repeat"}, ValueError, '"drop", "pad", "keep" or None'),
        ({"uneven": True}, ValueError, '"drop", "pad", "keep" or None'),
        ({"process_group": object()}, ValueError, "add uneven"),
        ({"uneven": "pad", "process_group": [0, 1]}, TypeError, "ProcessGroup"),
    ],
)
def test_bad_options_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        stoker.DataLoader(range(4), **options)


@pytest.mark.parametrize("uneven", ["drop", "pad"])
def test_agreeing_needs_a_process_group_but_not_before_iterating(uneven):
    loader = stoker.DataLoader(range(4), uneven=uneven)
    with pytest.raises(stoker.StokerError, match="needs a process group"):
        iter(loader)


@pytest.mark.parametrize("uneven", [None, "keep"])
def test_keeping_needs_none(uneven):
    loader = stoker.DataLoader(Stream(3), uneven=uneven)
    assert [loader.is_padding for _ in loader] == [False] * 3


@pytest.mark.foreign_resources
def test_a_group_of_one_rank_just_works(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=timedelta(seconds=7))
    try:
        for uneven in ("drop", "pad"):
            assert len(list(stoker.DataLoader(Stream(3), uneven=uneven))) == 3
        assert torch_private.timeout_of(dist.group.WORLD) == 7
        before = store.num_keys()
        torch_private.store_of(dist.group.WORLD).set("key", "value")
        assert store.num_keys() == before + 1
    finally:
        dist.destroy_process_group()


@dataclass
class Holder:
    array: np.ndarray
    tensor: torch.Tensor


@pytest.mark.parametrize("extra", [None, threading.Lock()], ids=["plain", "with a lock"])
def test_a_copy_shares_nothing_and_takes_only_what_a_view_shows(extra):
    result = torch.ones(2, requires_grad=True) * 2
    batch = {
        "view": torch.zeros(1000)[:2],
        "held": Holder(np.zeros(2), result),
        "names": ["a"],
        "extra": extra,
    }
    copy = spare.copied(batch)
    batch["view"] += 1
    batch["held"].array += 1
    batch["names"].clear()
    assert (copy["view"].tolist(), copy["held"].array.tolist(), copy["names"]) == ([0, 0], [0, 0], ["a"])
    assert copy["held"].tensor.tolist() == [2, 2]
    assert copy["view"].untyped_storage().nbytes() == 8


@pytest.mark.parametrize("ranks", [2, 7, 16])
@pytest.mark.parametrize(("kind", "expected"), [(Shortest, min), (Longest, max)])
def test_many_ranks_agree_whatever_each_knows_ahead(kind, expected, ranks):
    store, sizes = dist.HashStore(), random.Random(ranks).choices(range(40, 70), k=ranks)

    def steps_of(rank):
        agreement, ahead = kind(Board(store, "pass/", ranks, 60)), random.Random(rank)
        steps = known = 0
        try:
            while True:
                known = min(sizes[rank], max(known, steps + ahead.randint(1, 40)))
                has_step = steps < sizes[rank] or agreement.goes_on_without(steps + 1)
                if not (has_step and agreement.admits(steps + 1, known)):
                    return steps
                steps += 1
        finally:
            agreement.leave(steps)

    with ThreadPoolExecutor(ranks) as pool:
        assert list(pool.map(steps_of, range(ranks))) == [expected(sizes)] * ranks
    assert store.num_keys() == 0
