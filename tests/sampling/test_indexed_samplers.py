import json
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist

import stoker
from stoker.sampling.mixture import MixtureSampler
from stoker.sampling.samplers import DistributedSampler, SeededShuffle

SHARDED = [
    lambda **options: DistributedSampler(range(10), **options),
    lambda **options: MixtureSampler([4, 6], [1, 1], **options),
]


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)


def test_seeded_shuffle_moves_only_when_told():
    sampler = SeededShuffle(range(100), seed=1)
    first = list(sampler)
    assert sorted(first) == list(range(100)) != first
    assert list(sampler) == first
    opened = iter(sampler)
    sampler.epoch += 1
    assert not sampler.is_set
    assert list(opened) == first != list(sampler)
    assert list(sampler) != list(SeededShuffle(range(100), seed=2))
    sampler.set_epoch(0)
    assert sampler.is_set
    assert list(sampler) == first


def test_seeded_shuffle_follows_a_growing_dataset():
    data = [0] * 3
    sampler = SeededShuffle(data, seed=1)
    before = sampler.identity()
    data += [0] * 2
    assert (len(sampler), sorted(sampler)) == (5, list(range(5)))
    assert sampler.identity() != before


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("size", [0, 2, 9, 10])
def test_attributes_are_torchs(size, drop_last):
    arguments = (range(size), 3, 1, True, 5, drop_last)
    ours, theirs = DistributedSampler(*arguments), torch.utils.data.DistributedSampler(*arguments)
    assert isinstance(ours, type(theirs))
    assert vars(ours).items() >= vars(theirs).items()
    assert len(ours) == len(list(ours)) == len(theirs)


@pytest.mark.parametrize(
    ("uneven", "lengths"), [("pad", [4, 4, 4]), ("drop", [3, 3, 3]), ("keep", [4, 3, 3])]
)
def test_ranks_share_one_shuffle(uneven, lengths):
    single = SeededShuffle(range(10), seed=3)
    single.set_epoch(2)
    for rank, length in enumerate(lengths):
        sampler = DistributedSampler(range(10), 3, rank, seed=3, uneven=uneven)
        sampler.set_epoch(2)
        assert list(sampler) == (list(single) * 2)[rank::3][:length]
        assert len(sampler) == sampler.num_samples == length
        assert sampler.total_size == sum(lengths)
        assert sampler.drop_last == (uneven == "drop")
        assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)


def test_torchs_loader_takes_it():
    sampler = DistributedSampler(range(7), 2, 1, shuffle=False)
    batches = torch.utils.data.DataLoader(range(7), batch_size=2, sampler=sampler)
    assert [batch.tolist() for batch in batches] == [[1, 3], [5, 0]]


def test_identity_is_what_determines_the_order():
    def identity(size=10, **options):
        return json.dumps(DistributedSampler(range(size), **options).identity())

    assert identity() == identity(num_replicas=4, rank=3, uneven="keep", seed=np.int64(0))
    assert identity(shuffle=False) == identity(shuffle=False, seed=1)
    assert len({identity(), identity(11), identity(seed=1), identity(shuffle=False)}) == 4


@pytest.mark.parametrize("make", SHARDED)
def test_without_a_process_group(make, monkeypatch):
    assert (make().rank, make().num_replicas, len(make())) == (0, 1, 10)
    with pytest.raises(ValueError, match="rank is unknown"):
        make(num_replicas=2)
    with pytest.raises(ValueError, match="Invalid rank 1"):
        make(rank=1)
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match=r"WORLD_SIZE is 4.*init_process_group"):
        make()
    assert len(make(num_replicas=2, rank=1)) == 5


@pytest.mark.parametrize("make", SHARDED)
def test_rank_comes_from_the_process_group(make, monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 5)
    monkeypatch.setattr(dist, "get_rank", lambda: 3)
    monkeypatch.setenv("WORLD_SIZE", "5")
    assert list(make()) == list(make(num_replicas=5, rank=3))
    assert list(make(num_replicas=2, rank=0)) == list(make(num_replicas=1, rank=0))[::2]


@pytest.mark.parametrize("make", SHARDED)
def test_a_sampler_from_before_the_process_group_is_refused(make, monkeypatch):
    early, alone = make(), make(num_replicas=1)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "get_rank", lambda: 1)
    with pytest.raises(ValueError, match="before the process group"):
        list(stoker.DataLoader(range(10), sampler=early))
    assert len(list(stoker.DataLoader(range(10), sampler=alone))) == 10
    assert len(list(early)) == 10  # as a framework's wrapper reads it


@pytest.mark.parametrize("make", SHARDED)
def test_seed_and_epoch_are_ints(make):
    with pytest.raises(TypeError, match="seed must be an int"):
        make(seed=None)
    with pytest.raises(TypeError, match="epoch must be an int"):
        make().set_epoch(1.5)


def test_bad_uneven():
    with pytest.raises(ValueError, match="use only one"):
        DistributedSampler(range(5), drop_last=True, uneven="keep")
    with pytest.raises(ValueError, match="uneven must be"):
        DistributedSampler(range(5), drop_last=True, uneven="trim")
