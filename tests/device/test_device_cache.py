"""Cached samples on their way to a device."""

import pytest
import torch

import stoker

VALUES = torch.rand(24, 3000, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_transform_in_place_leaves_the_cached_samples_as_they_were(device, workers):
    options = {"num_workers": workers, "device": device, "device_transform": lambda batch: batch.mul_(2)}
    with stoker.Cache() as cache, stoker.DataLoader(cache.dataset(list(VALUES)), 4, **options) as loader:
        batches = [batch for _ in range(3) for batch in loader]
    assert {batch.device for batch in batches} == {device}
    assert [row for batch in batches for row in batch.tolist()] == (VALUES * 2).tolist() * 3
