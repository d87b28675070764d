"""Whatever the samples look like, batches and errors are those of torch's collate, less two of its faults."""

import collections
import contextlib
import functools
import random
import types
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import numpy as np
import pytest
import torch
from loader_datasets import Calls, identity
from torch.utils.data import Subset, TensorDataset, default_collate

import stoker
from stoker._compat.torch import default_collate_fn_map
from stoker.collate.collator import Collator
from stoker.transport.arena import Arena
from support import torch_oracle
from support.sample_types import Box, Pair, Tagged
from support.torch_oracle import Raised, assert_same, drain

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class TaggedArray(np.ndarray):
    pass


class TaggedList(list):
    pass


NUMPY_DTYPES = [*"?bBhHiIlLqQefdgFD", ">i4", "U2", "S2", "O", "M8[s]"]
TORCH_DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64", "float16"),
        *("bfloat16", "float32", "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"),
    )
]
# Empty, small, large enough as a batch for a shared block, and large enough to be written as it comes.
SHAPES = [(), (0,), (2, 0), (1,), (3,), (2, 3), (2, 3, 2, 2), (3000,), (230, 220), (3, 4, 70, 60)]


def read_only(array):
    array.flags.writeable = False
    return array


ARRAY_FORMS = {
    "plain": identity,
    "fortran": lambda a: np.array(a, order="F"),
    "strided": lambda a: np.stack([a, a], -1)[..., 0],
    "reversed": lambda a: a[::-1] if a.ndim else a,
    "broadcast": lambda a: np.broadcast_to(a[:1], a.shape) if a.ndim else a,
    "channels_last": lambda a: np.moveaxis(np.moveaxis(a, 1, -1).copy(), -1, 1) if a.ndim > 1 else a,
    "read_only": read_only,
    "subclass": lambda a: a.view(TaggedArray),
    "scalar": lambda a: a.flat[0] if a.size else a,
}
TENSOR_FORMS = {
    "plain": identity,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "strided": lambda t: torch.stack([t, t], -1)[..., 1],
    "row": lambda t: torch.stack([t, t, t])[1],
    "expanded": lambda t: t[:1].expand(t.shape) if t.ndim else t,
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last) if t.ndim == 4 else t,
    "conjugate": lambda t: t.conj(),
    "subclass": lambda t: t.as_subclass(Tagged),
    "parameter": lambda t: torch.nn.Parameter(t, requires_grad=False),
    "requires_grad": lambda t: t.float().requires_grad_(),
    "sparse": lambda t: t.float().to_sparse(),
    "nested": lambda t: torch.nested.nested_tensor([t.float().flatten(), torch.ones(2)]),
}
SCALARS = [
    lambda r: r.randrange(-9, 9),
    lambda r: r.choice([1, 2**63 - 1, -(2**63)]),
    lambda r: r.choice([1, 2**63]),
    lambda r: r.random(),
    lambda r: r.random() < 0.5,
    lambda r: r.choice([1, 0.5, True]),
    lambda r: str(r.random()),
    lambda r: r.randbytes(3),
    lambda r: None,
]
CONTAINERS = [
    tuple,
    list,
    TaggedList,
    collections.deque,
    lambda parts: Pair(parts[:1], parts[1:]),
    lambda parts: dict(enumerate(parts)),
    lambda parts: dict(reversed(list(enumerate(parts)))),
    lambda parts: collections.OrderedDict(enumerate(parts)),
    lambda parts: collections.defaultdict(list, enumerate(parts)),
    lambda parts: collections.UserDict(enumerate(parts)),
]


def values(rng, shape):
    return np.random.default_rng(rng.getrandbits(32)).integers(0, 100, shape, dtype=np.uint8)


def array(rng, shape, dtype, form="plain"):
    return ARRAY_FORMS[form](values(rng, shape).astype(dtype))


def tensor(rng, shape, dtype, form="plain"):
    return TENSOR_FORMS[form](torch.from_numpy(values(rng, shape)).to(dtype, copy=True))


def random_structure(rng, depth=2):
    """A function that makes samples, now and then with one trait changed."""
    drift = rng.choice([0, 0, 0.15])

    def trait(choices):
        usual = rng.choice(choices)
        return lambda r: r.choice(choices) if r.random() < drift else usual

    if depth and rng.random() < 0.6:
        parts = [random_structure(rng, depth - 1) for _ in range(rng.randrange(4))]
        container, count = trait(CONTAINERS), trait([3, 3, 3, 1])
        return lambda r: container(r)([part(r) for part in parts[: count(r)]])
    make, shape, scalar = trait([array, array, tensor, tensor, None]), trait(SHAPES), trait(SCALARS)
    dtypes = {array: trait([*NUMPY_DTYPES, *"Bfl" * 8]), tensor: trait([*TORCH_DTYPES, *[torch.float32] * 8])}
    forms = {array: trait([*ARRAY_FORMS, *["plain"] * 8]), tensor: trait([*TENSOR_FORMS, *["plain"] * 8])}

    def leaf(r):
        kind = make(r)
        return kind(r, shape(r), dtypes[kind](r), forms[kind](r)) if kind else scalar(r)(r)

    return leaf


@contextlib.contextmanager
def torch_mended():
    """torch refuses reversed arrays, and its workers refuse gradients and cast to the first dtype."""
    as_tensor, stack = torch.as_tensor, torch.stack

    def as_tensor_in_any_order(data):
        is_reversed = isinstance(data, np.ndarray) and min(data.strides, default=0) < 0
        return as_tensor(data.copy() if is_reversed else data)

    def stack_and_promote(tensors, dim=0, out=None):
        if out is not None and all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            out = out.to(functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors]))
            if any(tensor.requires_grad for tensor in tensors):
                return stack(tensors, dim).detach().requires_grad_()
        return stack(tensors, dim, out=out)

    with mock.patch.multiple(torch, as_tensor=as_tensor_in_any_order, stack=stack_and_promote):
        yield


def same_as_torch(run, mended=True):
    def run_mended(loader_class):
        with torch_mended() if mended and loader_class is not stoker.DataLoader else contextlib.nullcontext():
            return run(loader_class)

    return torch_oracle.same_as_torch(run_mended)


def compare(makers, workers, batch_size=3, **options):
    """One batch for each maker, all through one loader."""
    size = batch_size or 1
    dataset = Calls(lambda index: makers[index // size](random.Random(index)), len(makers) * size)
    options |= {"num_workers": workers, "timeout": 60 if workers else 0}
    if workers:
        options["prefetch_factor"] = 2
    # In the trainer, a user's own call of default_collate is torch's.
    mended = bool(workers) or "collate_fn" not in options
    return same_as_torch(lambda loader_class: drain(loader_class(dataset, batch_size, **options)), mended)


def count_batches(results):
    return sum(not isinstance(result, Raised) for result in results)


def grid(make, shapes, dtypes, forms):
    return [
        lambda r, traits=(shape, dtype, form): make(r, *traits)
        for shape in shapes
        for dtype in dtypes
        for form in forms
    ]


def torch_can_send(make, number):
    """torch's loader waits for ever for a batch that it could not unpickle."""
    try:
        batch = default_collate([make(random.Random(3 * number + slot)) for slot in range(3)])
        pickled = ForkingPickler.dumps(batch)
    except Exception:
        return True
    try:
        ForkingPickler.loads(pickled)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 6))])
@pytest.mark.fork
def test_random_structures(workers, seed):
    rng = random.Random(seed)
    makers = [random_structure(rng) for _ in range(150)]
    if workers:
        makers = [make if torch_can_send(make, n) else SCALARS[0] for n, make in enumerate(makers)]
    assert count_batches(compare(makers, workers)) > 60


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.fork
def test_every_dtype(workers):
    shapes = [(0,), (3,), (230, 220)]
    makers = grid(array, shapes, NUMPY_DTYPES, ["plain"]) + grid(tensor, shapes, TORCH_DTYPES, ["plain"])
    assert count_batches(compare(makers, workers)) > 90


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"collate_fn": lambda samples: default_collate(samples[::-1])},
        {"collate_fn": identity},
        {"batch_size": None},
    ],
    ids=["default", "wrapped", "uncollated", "unbatched"],
)
@pytest.mark.fork
def test_every_form(workers, options):
    shapes = [(), (2, 0), (1, 3), (3, 4, 70, 60)]
    makers = grid(array, shapes, "f", ARRAY_FORMS) + grid(tensor, shapes, [torch.float32], TENSOR_FORMS)
    assert count_batches(compare(makers, workers, **options)) > 60


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.fork
def test_long_columns_of_numbers(workers):
    assert count_batches(compare(SCALARS, workers, batch_size=40)) >= 6


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("shape", [(3,), (230, 220)], ids=["small", "large"])
@pytest.mark.fork
def test_one_odd_sample_at_each_place_in_a_batch(workers, shape):
    rng = random.Random(0)
    x, y, t = array(rng, shape, "f"), array(rng, shape, "f"), tensor(rng, shape, torch.float32)
    odd_leaves = [x.astype("d"), x.astype("i"), x[:1], x[None], x[::-1], t, t.double(), t[:1], 1.5, None]
    pairs = [(usual, odd) for usual in (x, t) for odd in odd_leaves]
    pairs += [
        ({"a": x, "b": y}, odd) for odd in ({"b": x, "a": y}, {"a": x}, {"a": y, "b": x, "c": 1}, [x, y])
    ]
    pairs += [((x, y), odd) for odd in ([y, x], (x,), (x, y, x), Pair(y, x), {0: y, 1: x}, (x, x))]
    samples = [odd if i == place else usual for usual, odd in pairs for place in range(3) for i in range(3)]
    results = same_as_torch(lambda loader_class: drain(loader_class(samples, 3, num_workers=workers)))
    assert 20 < count_batches(results) < len(results)


@pytest.mark.parametrize("width", [1, 2000, 60_000])
@pytest.mark.parametrize("make", [torch.tensor, np.array])
@pytest.mark.parametrize("collate_fn", [None, functools.partial(default_collate)], ids=["stock", "wrapped"])
def test_a_worker_promotes_mixed_dtypes_as_the_trainer_does(width, make, collate_fn):
    samples = [make([value] * width) for value in (0, 0.5, True, 300)]
    expected = list(torch.utils.data.DataLoader(samples, 2))
    assert_same(list(stoker.DataLoader(samples, 2, num_workers=1, collate_fn=collate_fn)), expected)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_reversed_arrays_load_in_any_container(workers, batch_size):
    def samples(finish):
        rows = [finish(np.arange(width)[::-1]) for width in (3, 20_000)]
        return [hold([row, "text", 1, []]) for row in rows for hold in CONTAINERS for _ in range(2)]

    expected = list(torch.utils.data.DataLoader(samples(np.copy), batch_size))
    assert_same(list(stoker.DataLoader(samples(identity), batch_size, num_workers=workers)), expected)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [torch.Tensor, np.ndarray, int, float, dict, Box, collections.abc.Sequence])
@pytest.mark.fork
def test_a_users_entry_in_the_collate_map_is_respected(workers, kind, monkeypatch):
    def handler(batch, *, collate_fn_map):
        return "handled", list(batch)

    def sample(r):
        leaves = [tensor(r, (13000,), torch.float32), array(r, (13000,), "f"), array(r, (2,), "f"), 1, 0.5]
        return {"leaves": leaves, **({"box": Box(1)} if kind is Box else {})}

    monkeypatch.setitem(default_collate_fn_map, kind, handler)
    before = dict(default_collate_fn_map)
    assert "handled" in repr(compare([sample], workers, batch_size=26))
    assert default_collate_fn_map == before


def test_a_read_only_mapping_becomes_what_torch_makes_of_it():
    compare([lambda r: types.MappingProxyType({"x": array(r, (230, 220), "f")})], workers=0)


def test_rows_of_a_memory_map(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(600, dtype=np.uint16).reshape(20, 30))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    same_as_torch(lambda loader_class: list(loader_class(rows, 8, True, num_workers=1)))


class Shifted(TensorDataset):
    def __getitem__(self, index):
        return tuple(part + 1 for part in super().__getitem__(index))


class Backwards(Subset):
    def __getitem__(self, index):
        return super().__getitem__(-1 - index)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def tables(workers):
    rng = random.Random(0)
    plain = TensorDataset(tensor(rng, (8, 5000), torch.float32), torch.arange(8))
    yield from (plain, Shifted(*plain.tensors), Backwards(plain, range(8)))
    yield TensorDataset(*(tensor(rng, (8, 2), dtype) for dtype in TORCH_DTYPES))
    yield TensorDataset(torch.empty(8, 0))
    if not workers:  # torch's workers cannot stack it
        yield TensorDataset(torch.randn(8, 2, dtype=torch.complex64).conj())
    yield TensorDataset(torch.rand(8, 2, 4, 4, 3).permute(0, 1, 4, 2, 3))
    yield TensorDataset(torch.rand(8, 2, 4, 4, 3).permute(0, 1, 4, 2, 3).contiguous())
    for form in TENSOR_FORMS.keys() - {"nested"}:
        yield TensorDataset(tensor(rng, (8, 3, 2, 2), torch.float32, form))
    order = [7, 0, 3, 3, -1, 5, 2, 1]
    for indices in (order, tuple(order), range(8), np.array(order), torch.tensor(order), [9] * 8):
        yield Subset(Subset(plain, indices), range(7, -1, -1))
    yield Subset(plain, torch.tensor([1, 0] * 4, dtype=torch.uint8))
    yield Subset(plain, np.array([True, False] * 4))
    yield Subset(plain, torch.arange(8).repeat(2).reshape(8, 2))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.full)])
def test_tensor_datasets(workers):
    batches = [
        [0, 5, 5],
        [7],
        [-1, 2],
        [8, 1],
        [],
        (2, 3),
        [np.int64(1), 2],
        [torch.tensor(4)],
        [True],
        [1.0],
    ]
    for table in tables(workers):
        same_as_torch(lambda cls, table=table: drain(cls(table, batch_sampler=batches, num_workers=workers)))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_tensor_dataset_is_gathered_into_memory_of_its_own(workers, monkeypatch):
    table = torch.arange(8 * 9000).reshape(8, 9000)
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda *_: pytest.fail("fetched by sample"))
    batches = list(stoker.DataLoader(Subset(TensorDataset(table), range(8)), 4, num_workers=workers))
    assert_same(batches, [[table[:4].clone()], [table[4:].clone()]])
    batches[0][0].zero_()
    assert table[0, 1] == 1


@pytest.mark.parametrize("extra", [1.5, "text"], ids=["all_bare", "mixed"])
def test_a_peek_at_an_encoded_batch_shows_the_batch(extra):
    samples = [{"x": (torch.full((2000,), n).bfloat16(), np.arange(3)), "y": extra} for n in range(2)]
    collator = Collator(arena := Arena(), in_worker=True)
    assert_same(collator.peek(collator.encoded(samples)), default_collate(samples))
    arena.close()


LAYOUTS = {"dict": lambda t, n: {"x": t, "n": n}, "tuple": lambda t, n: (t, n), "tensor": lambda t, n: t}


@pytest.mark.parametrize("shape", LAYOUTS)
@pytest.mark.parametrize("width", [3, 600])
@pytest.mark.parametrize("arange", [torch.arange, np.arange], ids=["tensors", "arrays"])
@pytest.mark.fork
def test_an_odd_sample_after_batches_of_one_layout(shape, width, arange):
    make, usual = LAYOUTS[shape], arange(width)
    t, x = torch.arange(width), np.arange(width)
    odd_tensors = [t, t.as_subclass(Tagged), t.int(), t.float(), t[:1], t[None]]
    odd_tensors += [x, x.view(TaggedArray), x.astype("d"), x[:1], x[:, None], x[::-1], x.repeat(2)[::2]]
    odd_samples = [make(odd, 1) for odd in odd_tensors] + [make(usual, n) for n in (True, 1.5, 2**70)]
    odd_samples += [{"n": 1, "x": usual}, {"x": usual}, [usual, 1], (usual, 1, 1), Pair(usual, 1)]
    samples = [make(usual + n, n) for n in range(6)]
    for odd in odd_samples:
        samples += [odd, samples[0], samples[1], odd, odd, odd, samples[2], samples[3]]
    same_as_torch(lambda loader_class: drain(loader_class(samples, 2, num_workers=1)))


@pytest.mark.parametrize("shape", LAYOUTS)
def test_small_batches_may_be_kept_and_changed_while_their_memory_goes_round(shape):
    samples = [LAYOUTS[shape](torch.full((600,), n), n) for n in range(1600)]
    rng, held = random.Random(0), {}
    for number, batch in enumerate(stoker.DataLoader(samples, 2, num_workers=1)):
        values = batch if shape == "tensor" else batch["x" if shape == "dict" else 0]
        assert values.unique().tolist() == [2 * number, 2 * number + 1]
        if rng.random() < 0.4:
            held[number] = values.fill_(-number)[1, ::7]
        if held and rng.random() < 0.1:
            del held[rng.choice(list(held))]
    assert all((view == -number).all() for number, view in held.items())


@pytest.mark.parametrize("first", [torch.bool, torch.int64, torch.float64], ids=str)
@pytest.mark.parametrize("width", [1, 1 << 14])
def test_a_first_sample_of_the_widest_dtype_of_its_kind_is_promoted_too(first, width):
    others = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float64, torch.cfloat]
    pairs = [(torch.ones(width, dtype=first), torch.full((width,), 2.5).to(other)) for other in others]
    loader = stoker.DataLoader([sample for pair in pairs for sample in pair], 2, num_workers=1)
    for batch, pair in zip(loader, pairs, strict=True):
        torch.testing.assert_close(batch, torch.stack(pair), rtol=0, atol=0)
