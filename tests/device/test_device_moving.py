"""What is moved, and that it arrives as `.to(device)` would bring it."""

import dataclasses
import types
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from simulated_device import DEVICE
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from stoker.device.containers import dense_tensors
from stoker.device.stage import DeviceStage

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    label: str = "cat"


@dataclasses.dataclass
class Derived:
    x: object
    half: object = dataclasses.field(init=False)
    never_set: object = dataclasses.field(init=False)

    def __post_init__(self):
        self.half = self.x / 2
        self.x = self.x + 1
        self.extra = self.half


class InPlace:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        self.x = self.x.to(device=device, non_blocking=True)


def moved(batch, device):
    stage = DeviceStage(device)
    return stage.receive(stage.send(batch))


def assert_arrived(tensor, original, device):
    assert tensor.device == device
    torch.testing.assert_close(tensor.to("cpu"), original, rtol=0, atol=0)


CONTAINERS = {
    "dict": (lambda x: {"x": x, "name": "a"}, lambda c: c["x"]),
    "ordered": (lambda x: OrderedDict(x=x), lambda c: c["x"]),
    "default": (lambda x: defaultdict(list, x=x), lambda c: c["x"]),
    "user": (lambda x: UserDict(x=x), lambda c: c["x"]),
    "proxy": (lambda x: types.MappingProxyType({"x": x}), lambda c: c["x"]),
    "list": (lambda x: [None, x], lambda c: c[1]),
    "tuple": (lambda x: (x, b"raw"), lambda c: c[0]),
    "deque": (lambda x: deque([x], 3), lambda c: c[0]),
    "namedtuple": (lambda x: Pair(1, x), lambda c: c.right),
    "frozen": (Frozen, lambda c: c.x),
    "namespace": (lambda x: types.SimpleNamespace(x=x, to="someone"), lambda c: c.x),
    "own_to": (InPlace, lambda c: c.x),
    "nested": (lambda x: [{"a": Pair(Frozen((InPlace(x),)), 2)}], lambda c: c[0]["a"].left.x[0].x),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_containers_keep_their_types_and_the_original_is_untouched(device, kind):
    wrap, unwrap = CONTAINERS[kind]
    x = torch.arange(6.0)
    original = wrap(x)
    result = moved(original, device)
    assert type(result) is type(original)
    assert_arrived(unwrap(result), x, device)
    assert unwrap(original) is x


def test_a_dataclass_is_not_initialised_again(device):
    result = moved(Derived(torch.tensor([4.0])), device)
    for tensor, value in ((result.x, 5.0), (result.half, 2.0), (result.extra, 2.0)):
        assert_arrived(tensor, torch.tensor([value]), device)


def test_a_packed_sequence_leaves_its_batch_sizes_on_the_host(device):
    packed = pack_sequence([torch.rand(2), torch.rand(3)], enforce_sorted=False)
    result = moved(packed, device)
    assert type(result) is PackedSequence
    assert result.batch_sizes is packed.batch_sizes
    assert_arrived(result.data, packed.data, device)
    assert_arrived(result.sorted_indices, packed.sorted_indices, device)


@pytest.mark.full
@pytest.mark.foreign_resources
def test_a_batch_encoding(device):
    from transformers import BatchEncoding

    ids = torch.arange(6).view(2, 3)
    original = BatchEncoding({"input_ids": ids})
    result = moved(original, device)
    assert type(result) is BatchEncoding
    assert_arrived(result.input_ids, ids, device)
    assert original["input_ids"] is ids


TENSORS = {
    "scalar": lambda: torch.tensor(3),
    "bool": lambda: torch.arange(5) > 2,
    "bfloat16": lambda: torch.rand(3).bfloat16(),
    "conjugate": lambda: torch.rand(3, dtype=torch.complex128).conj(),
    "channels_last": lambda: torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "transposed": lambda: torch.rand(3, 4).t(),
    "sliced": lambda: torch.rand(6, 8).t()[1::2, 2:5],
    "expanded": lambda: torch.rand(3, 1).expand(3, 4),
    "requires_grad": lambda: torch.rand(3, requires_grad=True),
}


@pytest.mark.parametrize("kind", TENSORS)
def test_values_and_strides(device, kind):
    tensor = TENSORS[kind]()
    result = moved([torch.ones(3, dtype=torch.uint8), tensor], device)[1]
    assert_arrived(result, tensor, device)
    assert result.stride() == tensor.to(device, copy=device == DEVICE).stride()


class Tagged(torch.Tensor):
    pass


UNUSUAL = {
    "empty": lambda: torch.empty(0, 3),
    "coo": lambda: torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True),
    "csr": lambda: torch.eye(3).to_sparse_csr(),
    "csc": lambda: torch.eye(3).to_sparse_csc(),
    "subclass": lambda: torch.rand(3).as_subclass(Tagged),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_tensors_bypass_the_pool(device, simulated, kind):
    tensor = UNUSUAL[kind]()
    result = moved(tensor, device)
    assert (type(result), result.layout, result.device.type) == (type(tensor), tensor.layout, device.type)
    assert torch.equal(result.cpu().to_dense(), tensor.to_dense())
    assert simulated.pinned_allocations == 0


def test_a_tensor_on_the_device_is_not_copied(device):
    tensor = moved(torch.rand(3), device)
    assert moved({"x": tensor}, device)["x"] is tensor


ARRAYS = {
    "plain": lambda: np.arange(6, dtype=np.uint8).reshape(2, 3),
    "zero_dimensions": lambda: np.array(2.5),
    "flipped": lambda: np.arange(6.0)[::-1],
    "big_endian": lambda: np.arange(6, dtype=">i4"),
    "read_only": lambda: np.frombuffer(b"abcd", np.uint8),
    "field": lambda: np.ones(3, dtype="f4,u1")["f0"],
    "long_long": lambda: np.arange(3, dtype=np.ulonglong),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ARRAYS)
def test_numeric_arrays_become_tensors(device, kind):
    array = ARRAYS[kind]()
    result = moved(array, device)
    assert (result.device, str(result.dtype)) == (device, f"torch.{array.dtype.name}")
    assert result.tolist() == array.tolist()


def test_other_values_pass_through(device):
    others = [np.array(["a"]), np.float32(1), np.ma.array([1]), "text", range(3), object(), InPlace, {1: [2]}]
    result = moved([torch.ones(1), *others], device)
    assert all(after is before for after, before in zip(result[1:], others, strict=True))


@pytest.mark.filterwarnings("ignore")
def test_the_memory_of_compound_tensors_is_found():
    coo, csr = UNUSUAL["coo"](), UNUSUAL["csr"]()
    jagged = torch.nested.nested_tensor([torch.rand(2), torch.rand(3)], layout=torch.jagged)
    nested = torch.nested.nested_tensor([torch.rand(2), torch.rand(3)])
    quantized = torch.quantize_per_tensor(torch.rand(3), 0.1, 0, torch.quint8)
    cycle = [coo, csr, jagged, nested, quantized, torch.nn.Linear(1, 1), torch]
    cycle.append(cycle)
    parts = [coo._indices(), coo._values(), csr.crow_indices(), csr.col_indices(), csr.values()]
    parts += [jagged.values(), jagged.offsets(), nested.values(), quantized]
    found = {tensor.data_ptr() for tensor in dense_tensors(cycle) if tensor.numel()}
    assert found == {part.data_ptr() for part in parts}
