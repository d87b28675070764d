"""Encoded values come back as they were, whichever path they take."""

import collections
import dataclasses
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

import stoker
from stoker.transport.codec import decode, encode
from stoker.transport.names import Peer
from stoker.transport.size import estimate_bytes
from support.sample_types import Box, Pair, Tagged
from support.torch_oracle import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def round_trip(value, peer=Peer.FORKED):
    return decode(pickle.loads(pickle.dumps(encode(value, peer=peer), 5)))


TENSORS = {
    "plain": lambda t: t,
    "bool": lambda t: t > 9,
    "bfloat16": lambda t: t.bfloat16(),
    "scalar": lambda t: t.sum(),
    "empty": lambda t: t[:0],
    "unit_axes": lambda t: t[None, :, None],
    "transposed": lambda t: t.T,
    "offset": lambda t: t[1:],
    "column": lambda t: t[:, 1],
    "expanded": lambda t: t.expand(3, *t.shape),
    "reinterpreted": lambda t: t.view(torch.uint8),
    "conjugate": lambda t: torch.complex(t, t).conj(),
    "negative": lambda t: torch.complex(t, t).conj().imag,
    "leaf": lambda t: t.requires_grad_(),
    "parameter": torch.nn.Parameter,
    "subclass": lambda t: t.as_subclass(Tagged),
    "coo": lambda t: t.to_sparse(),
    "csr": lambda t: t.to_sparse_csr(),
    "uncoalesced": lambda t: torch.sparse_coo_tensor(torch.zeros(1, len(t)), t, (2, 4)),
    "csc": lambda t: t.to_sparse_csc(),
    "bsr": lambda t: t.to_sparse_bsr(2),
    "bsc": lambda t: t.to_sparse_bsc(2),
    "sparse_leaf": lambda t: t.to_sparse().requires_grad_(),
    "nested": lambda t: torch.nested.nested_tensor([t, t[:1]]),
    "jagged": lambda t: torch.nested.nested_tensor([t, t[:1]], layout=torch.jagged),
    "quantized": lambda t: torch.quantize_per_tensor(t, 0.5, 0, torch.qint32),
    "meta": lambda t: t.to("meta"),
}
HOLDERS = [
    lambda x: x,
    lambda x: [x, torch.ones(2)],
    lambda x: (torch.ones(2000), x),
    lambda x: {"b": x, "a": torch.ones(1)},
    lambda x: {1: x},
    lambda x: {True: x},
    lambda x: collections.OrderedDict(b=x),
    lambda x: Pair(x, x),
    lambda x: [x, "text", [x]],
    Box,
]


@pytest.mark.parametrize("rows", [4, 2000])
@pytest.mark.parametrize("form", TENSORS)
def test_tensors_in_each_container(form, rows):
    tensor = TENSORS[form](torch.arange(rows * 4.0).reshape(rows, 4))
    for hold in HOLDERS:
        assert_same(round_trip(hold(tensor)), hold(tensor))


@pytest.mark.parametrize(
    "value", [[], (), {}, None, b"", [[]], np.zeros((0, 3)), np.float32(1), np.array(1)], ids=repr
)
def test_values_with_little_in_them(value):
    assert_same(round_trip(value), value)


@pytest.mark.parametrize("size", [4, 4000])
def test_arrays_come_back_writable(size):
    table = np.arange(size * 3).reshape(size, 3)
    frozen = np.broadcast_to(table, table.shape)
    for array in (
        table,
        table.T,
        table[::-2],
        frozen,
        table.astype("O"),
        table.astype("M8[s]"),
        table.view("i4,f4"),
    ):
        assert_same(round_trip(array), array.copy())


@pytest.mark.parametrize("size", [4, 4000])
@pytest.mark.parametrize(
    "second", [lambda t: t, lambda t: t.view(2, -1), lambda t: t[1:]], ids=["same", "view", "tail"]
)
def test_tensors_that_share_memory_still_do(size, second):
    tensor = torch.zeros(size)
    first, other = round_trip([tensor, second(tensor)])
    first += 1
    assert other.all()
    assert not tensor.any()


@pytest.mark.parametrize("size", [4, 4000])
def test_a_view_that_comes_before_its_base_still_shares_its_memory(size):
    tensor = torch.zeros(size)
    tail, whole = round_trip([tensor[1:], tensor])
    whole += 1
    assert tail.all()


def test_the_stride_of_an_axis_of_length_one_is_kept():
    for tensor in (torch.ones(2, 1, 3, 3), torch.ones(2, 3, 3, 1).permute(0, 3, 1, 2)):
        assert round_trip(tensor).stride() == tensor.stride()


@pytest.mark.parametrize("size", [4, 4000])
@pytest.mark.parametrize("hold", [list, Box])
def test_later_changes_do_not_reach_an_encoded_value(size, hold):
    tensors = [torch.zeros(size)]
    packed = encode(hold(tensors))
    tensors[0] += 1
    assert_same(decode(packed), hold([torch.zeros(size)]))


def test_a_small_view_travels_without_its_storage():
    assert encode(torch.zeros(1000, 1000)[5]).nbytes < 5000


@pytest.mark.parametrize("kind", [torch.Tensor, Tagged])
def test_attributes_of_a_tensor_are_kept(kind):
    tensor = torch.ones(2).as_subclass(kind)
    tensor.origin = "camera"
    copy = round_trip(tensor)
    assert (type(copy), copy.origin) == (kind, "camera")


@pytest.mark.parametrize("peer", Peer)
def test_local_classes_and_lambdas_travel(peer):
    class Local:
        pass

    instance, function = round_trip([Local(), lambda: 3], peer)
    assert (type(instance), function()) == (Local, 3)


def test_classes_of_one_name_that_are_made_on_the_fly_are_told_apart():
    def row(index):
        gc.collect()  # so that the next class takes the address of the last
        return collections.namedtuple("Row", [f"field{index}"])(index)

    rows = list(stoker.DataLoader(range(12), None, num_workers=1, collate_fn=row))
    assert [row._asdict() for row in rows] == [{f"field{index}": index} for index in range(12)]


@dataclasses.dataclass(slots=True)
class Slotted:
    content: object


MEGABYTE = bytes(1 << 20)
MEGABYTES = {
    "containers": lambda: {"a": [torch.zeros(1 << 13)] * 16, "b": Box(np.zeros(1 << 16))},
    "slots": lambda: Slotted(np.frombuffer(MEGABYTE)),
    "image": lambda: Image.new("RGB", (512, 512)),
    "file": lambda: io.BytesIO(MEGABYTE),
    "deque": lambda: collections.deque([MEGABYTE]),
    "set": lambda: {MEGABYTE},
    "named": lambda: Pair(1, MEGABYTE),
    "objects": lambda: np.array([None, MEGABYTE], object),
    "sparse": lambda: torch.ones(1 << 16, dtype=torch.float64).to_sparse(),
    "wide": lambda: dict.fromkeys(range(99), 0) | {41: MEGABYTE},
    "tiny_tensors": lambda: [torch.zeros(1) for _ in range(4000)],
}


@pytest.mark.parametrize("kind", MEGABYTES)
def test_the_estimate_of_a_size_sees_into_any_object(kind):
    assert estimate_bytes(MEGABYTES[kind]()) == pytest.approx(1 << 20, rel=0.05)


def test_the_estimate_of_a_size_ends_on_cycles_and_leaves_out_code():
    cycle = [np, Box, estimate_bytes]
    cycle.append(cycle)
    assert estimate_bytes(cycle) < 2000


def test_tiny_tensors_count_with_the_objects_that_hold_them():
    assert encode([torch.zeros(1) for _ in range(1000)]).nbytes > 200_000


@pytest.mark.parametrize("form", TENSORS)
def test_decoding_keeps_no_tensor_alive(form):
    reference = weakref.ref(round_trip(TENSORS[form](torch.ones(4, 4))))
    assert reference() is None


@pytest.mark.parametrize("form", ["coo", "uncoalesced"])
def test_a_sparse_tensor_keeps_its_attributes_and_whether_it_is_coalesced(form):
    tensor = TENSORS[form](torch.ones(4, 4))
    tensor.origin = "graph"
    copy = round_trip(tensor)
    assert (copy.is_coalesced(), copy.origin) == (tensor.is_coalesced(), "graph")
