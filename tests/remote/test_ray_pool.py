"""The memory that remote batches are copied to."""

import weakref

import pytest
import torch

from remote.parts import ON_RAY
from stoker.engine.failure import Failure
from stoker.engine.ray import pool as pools
from stoker.transport.codec import decode, encode

pytestmark = ON_RAY
SIZE = 1 << 20


@pytest.mark.parametrize("size", [0, 1, 5000, SIZE + 1])
def test_a_copy_is_equal_aligned_and_writable(size):
    source = bytes(range(256)) * (size // 256) + bytes(size % 256)
    copy = pools.Pool().copy(source)
    assert copy.tobytes() == source
    assert copy.flags.writeable
    assert not size or copy.ctypes.data % 64 == 0


@pytest.mark.parametrize(
    "view", [lambda data: data[8:16], lambda data: torch.frombuffer(data, dtype=torch.uint8)[8:16]]
)
def test_a_block_is_used_again_only_once_its_last_view_is_gone(view):
    pool = pools.Pool()
    data = pool.copy(b"\1" * SIZE)
    address, held = data.ctypes.data, view(data)
    del data
    other = pool.copy(b"\2" * SIZE)
    assert held.tolist() == [1] * 8
    del held
    assert pool.allocate(SIZE).ctypes.data == address != other.ctypes.data


def test_an_encoded_value_is_copied_and_a_failure_is_left_alone():
    packed, failure = encode([torch.ones(2), torch.ones(SIZE)]), Failure.of(KeyError(), "a test")
    for tensor in decode(pools.Pool().own(packed[:])):
        tensor += 1
    assert [tensor.max() for tensor in decode(packed)] == [1, 1]
    assert pools.Pool().own(failure) is failure


def test_idle_memory_is_bounded_and_close_frees_the_rest(monkeypatch):
    monkeypatch.setattr(pools, "_IDLE_BYTES", 8 * SIZE)
    pool = pools.Pool()
    batches = [pool.allocate(SIZE) for _ in range(20)]
    blocks = [weakref.ref(batch.base) for batch in batches]
    del batches
    held = pool.copy(b"\1" * 2 * SIZE)
    assert sum(block() is not None for block in blocks) == 8
    pool.close()
    assert all(block() is None for block in blocks)
    assert held.all()
