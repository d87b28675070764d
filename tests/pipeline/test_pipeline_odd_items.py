"""A pipeline looks at its items, to size and to digest them. That must never show."""

import dataclasses

import numpy as np
import pytest
import torch

import stoker


class Forwarding:
    __slots__ = ()

    def __getattr__(self, name):
        raise KeyError(name)


class Closed:
    @property
    def nbytes(self):
        raise ValueError("closed")

    def __fspath__(self):
        raise OSError("no path")


@dataclasses.dataclass
class Node:
    value: object
    links: list


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("make", [Forwarding, Closed, lambda: np.timedelta64(1, "D"), lambda: np.int8(-128)])
def test_an_item_that_cannot_be_looked_at_passes(make):
    item = make()
    (received,) = stoker.Pipeline(iter([item])).map(lambda x: x, num_workers=1)
    assert received is item


def test_a_tensor_from_a_stream_stays_resizable():
    (tensor,) = stoker.prefetch(iter([torch.zeros(2)]))
    assert len(tensor.resize_(100)) == 100


@pytest.mark.parametrize("make", [torch.tensor, np.int8, lambda n: np.timedelta64(n, "D")])
def test_a_replay_that_differs_is_noticed(make):
    first, second = (stoker.prefetch(iter([make(n), make(0)]), depth=0) for n in (1, 2))
    next(first)
    second.load_state_dict(first.state_dict())
    with pytest.raises(stoker.StateMismatch):
        next(second)


def test_moving_an_item_that_contains_itself_says_so():
    leaf = Node(torch.zeros(1), [])
    root = Node(torch.zeros(1), [leaf, leaf])
    (moved,) = stoker.Pipeline([root]).to("meta")
    assert all(node.value.is_meta for node in moved.links)
    leaf.links.append(root)
    with pytest.raises(ValueError, match="Node that contains itself"):
        list(stoker.Pipeline([root]).to("meta"))
