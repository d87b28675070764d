"""`SharedList` beside a list, and in real worker processes."""

import collections
import copy
import dataclasses
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from shared_list_datasets import Whereabouts, echo, file_behind

import stoker
from stoker import SharedList
from stoker.loader import records
from stoker.state.contents import Contents
from stoker.transport import job_pickle, shared_bytes
from stoker.transport.names import Peer

Pair = collections.namedtuple("Pair", "path label")
NAMES = [f"cats/{number}.jpg" for number in range(24)]


@pytest.fixture(params=["short", "long"])
def either_length(request, monkeypatch):
    """Short lists share a file, and a long one has its own."""
    if request.param == "long":
        monkeypatch.setattr(shared_bytes, "_SHORT_BYTES", 4)


def descriptors():
    return len(os.listdir("/dev/fd"))


def any_item(draw, depth=2):
    leaves = [None, True, draw.random(), draw.getrandbits(90), "é\udc80" * draw.randrange(3), Path("a/b")]
    leaves += [draw.randbytes(draw.choice([0, 5, 100_000])), bytearray(3), frozenset({1, 2})]
    if not depth or draw.random() < 0.4:
        return draw.choice(leaves)
    parts = [any_item(draw, depth - 1) for _ in range(2)]
    return draw.choice([parts, tuple(parts), Pair(*parts), collections.OrderedDict(enumerate(parts))])


@pytest.mark.parametrize("seed", range(12))
def test_it_reads_as_a_list_does(seed, either_length):
    draw = random.Random(seed)
    items = [any_item(draw) for _ in range(seed * seed)]
    shared, size = SharedList(iter(items)), len(items)
    assert (len(shared), bool(shared), list(shared), [*reversed(shared)]) == (
        size,
        size > 0,
        items,
        items[::-1],
    )
    for index in range(-size, size):
        assert (shared[index], type(shared[index])) == (items[index], type(items[index]))
    for index in (size, -size - 1, 1 << 70):
        with pytest.raises(IndexError, match=f"out of range for a SharedList of {size} items"):
            shared[index]
    for _ in range(30):
        ends = (draw.choice([None, draw.randint(-size - 2, size + 2)]) for _ in range(2))
        part = slice(*ends, draw.choice([None, 1, 3, -1, -2]))
        assert shared[part] == items[part]
    for item in items[::7]:
        assert (item in shared, shared.index(item)) == (True, items.index(item))
        assert shared.count(item) == items.count(item)


def test_indices_of_numpy_and_torch():
    shared = SharedList("abc")
    assert [shared[np.uint8(1)], shared[torch.tensor(-1)], shared[True]] == ["b", "c", "b"]
    assert shared[np.int64(1) : torch.tensor(2)] == ["b"]
    for index in (1.0, "a", (0,), [0], np.arange(2), torch.tensor(1.0)):
        with pytest.raises(TypeError, match="must be integers or slices"):
            shared[index]


def test_equality_and_repr():
    shared = SharedList([1, "a"])
    assert [1, "a"] == shared == SharedList([1.0, "a"]) == shared
    assert all(shared != other for other in ([1], [1, "b"], SharedList(["a", 1]), (1, "a"), None))
    assert repr(shared) == "SharedList([1, 'a'])"
    assert repr(SharedList(range(2000))) == "SharedList([0, 1, 2, ... and 1,997 more])"
    assert len(repr(SharedList(["a" * 1000]))) < 100


def test_it_cannot_be_changed():
    shared = SharedList([{"boxes": [1], "mask": np.zeros(2000), "image": torch.zeros(2000)}] * 2)
    for write in (lambda: shared.__setitem__(0, 1), lambda: shared.__delitem__(0), lambda: shared.append(1)):
        with pytest.raises((TypeError, AttributeError), match="read-only"):
            write()
    item = shared[0]
    item["boxes"].append(2)
    item["mask"] += 1
    item["image"] += 1
    assert (shared[0]["boxes"], shared[0]["mask"].sum(), shared[0]["image"].sum()) == ([1], 0, 0)


def test_items_keep_their_types_and_what_they_share():
    @dataclasses.dataclass
    class Local:
        parts: list

    loop = []
    loop.append(loop)
    tensors = [torch.ones(2, 3, dtype=torch.bfloat16).T, torch.empty(0), torch.nn.Parameter(torch.ones(1))]
    local, again, *read = SharedList([Local([Local([])]), loop, *tensors])
    assert (type(local), local, again[0] is again) == (Local, Local([Local([])]), True)
    for got, given in zip(read, tensors, strict=True):
        assert (type(got), got.dtype, got.stride()) == (type(given), given.dtype, given.stride())
        assert torch.equal(got, given)


def test_a_row_is_stored_without_its_matrix():
    matrix = torch.arange(10_000.0).view(100, 100)
    shared = SharedList(matrix)
    assert torch.equal(torch.stack(shared[:]), matrix)
    assert len(pickle.dumps(shared)) < 2 * matrix.nbytes


@pytest.mark.parametrize("bad", [threading.Lock(), lambda: 0], ids=["lock", "lambda"])
def test_an_item_that_cannot_be_pickled_is_named(bad, either_length):
    before = descriptors()
    with pytest.raises(TypeError, match="item 1, of type dict, cannot be pickled") as caught:
        SharedList([bytes(1 << 20), {"a": bad}])
    assert (descriptors(), caught.value.__cause__ is None) == (before, False)


def test_an_error_of_the_iterable_is_its_own(either_length):
    def items():
        yield bytes(1 << 20)
        raise FileNotFoundError

    with pytest.raises(FileNotFoundError):
        SharedList(items())


def test_the_digest_follows_the_contents():
    def digest(*items):
        return SharedList(items).digest

    kinds = [collections.namedtuple(name, "x") for name in "AB"]
    assert digest("a", torch.ones(3)) == digest("a", torch.ones(3))
    different = [digest(), digest("a", "b"), digest("b", "a"), digest("ab"), *(digest(k(1)) for k in kinds)]
    assert (len(set(different)), set(map(len, different))) == (6, {16})


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_a_pickle_holds_the_items(protocol, either_length):
    shared = SharedList(NAMES)
    pickled, digest = pickle.dumps(shared, protocol), shared.digest
    del shared
    assert (pickle.loads(pickled), pickle.loads(pickled).digest) == (NAMES, digest)


class Named(SharedList):
    pass


def test_copies_also_of_a_subclass():
    shared = Named(NAMES)
    shared.name = "train"
    for made in (copy.copy(shared), copy.deepcopy(shared), pickle.loads(pickle.dumps(shared))):
        assert (type(made), made.name, made) == (Named, "train", NAMES)


def test_another_host_gets_the_items_and_their_classes_without_torch(tmp_path):
    local = collections.namedtuple("Local", "path")
    shared = SharedList(map(local, NAMES * 20))
    body, buffers, inherited = job_pickle.pickle_job(shared, Peer.REMOTE)
    assert not inherited
    script = (
        "import pickle, sys\nfrom stoker.transport.job_pickle import unpickle_job\n"
        "shared = unpickle_job(*pickle.load(sys.stdin.buffer), [])\n"
        "print(shared[-1], shared.digest.hex(), 'torch' in sys.modules)"
    )
    given = pickle.dumps((body, list(map(bytearray, buffers))))
    output = subprocess.run([sys.executable, "-c", script], input=given, capture_output=True, check=True)
    assert output.stdout.decode().split() == ["Local(path='cats/23.jpg')", shared.digest.hex(), "False"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("method", ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.full)])
@pytest.mark.parametrize("make", [stoker.DataLoader, torch.utils.data.DataLoader], ids=["stoker", "torch"])
def test_workers_read_the_trainers_copy(make, method):
    """More lists than a fork server can pass descriptors, and a long one."""
    lists = [SharedList([bytes(5 << 20), "long"]), *(SharedList([number]) for number in range(300))]
    loader = make(Whereabouts(lists), 101, num_workers=2, multiprocessing_context=method, collate_fn=list)
    assert [tuple(each) for batch in loader for each in batch] == [(x[-1], file_behind(x)) for x in lists]


def test_a_spawned_process_reads_it_and_sends_one_back():
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with receiver, sender:
        process = context.Process(target=echo, args=(SharedList(NAMES), sender))
        process.start()
        process.join()
        assert (process.exitcode, receiver.recv()) == (0, NAMES[::-1])
    process.close()


def test_a_forked_child_and_its_parent_make_lists_apart():
    context, first = multiprocessing.get_context("fork"), SharedList("a")
    here, there = context.Pipe()

    def child():
        own = SharedList(["child"])
        there.send("made")
        there.recv()
        there.send([*first, *own])

    with here, there:
        process = context.Process(target=child)
        process.start()
        here.recv()
        own = SharedList(["parent"])
        first = None
        here.send("made")
        assert (here.recv(), own) == (["a", "child"], ["parent"])
        process.join()
    process.close()


def test_threads_and_nesting(either_length):
    def nested(number):
        return SharedList(SharedList([number, inner]) for inner in range(5))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(nested, range(40))) == [[[a, b] for b in range(5)] for a in range(40)]


def test_descriptors_stay_few_and_go_with_the_lists(either_length):
    before = descriptors()
    lists = [SharedList([number] * 20) for number in range(5000)]
    assert descriptors() - before < (250 if shared_bytes._SHORT_BYTES == 4 else 2)
    items = iter(lists[-1])
    del lists
    assert list(items) == [4999] * 20
    assert descriptors() == before


def test_it_works_where_files_must_be_small():
    script = (
        "import pickle, resource\nfrom stoker.cache.shared_list import SharedList\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (6 << 20, 6 << 20))\n"
        "for count in (1, 100):\n"
        "    items = [bytes([n]) * 100_000 for n in range(count)]\n"
        "    assert pickle.loads(pickle.dumps(SharedList(items))) == items"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


class Files:
    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return self.names[index]


def test_it_is_no_value_that_the_trainer_can_change():
    contents = Contents({"dataset": Files(SharedList(NAMES))})
    assert (contents.shared, contents.generators, contents.stateful) == ([], {}, {})


@pytest.mark.parametrize("wrap", [Files, lambda names: names], ids=["attribute", "bare"])
def test_a_resume_notices_another_order(wrap):
    def resume(names):
        loader = stoker.DataLoader(wrap(SharedList(names)), 4, shuffle=True, seed=0)
        loader.load_state_dict(saved.state_dict())
        return list(loader)

    saved = stoker.DataLoader(wrap(NAMES), 4, shuffle=True, seed=0)
    next(rest := iter(saved))
    with pytest.raises(stoker.StateMismatch, match="another order"):
        resume(NAMES[::-1])
    assert resume(NAMES) == list(rest)


def test_a_wrapped_dataset_has_the_landmarks_of_the_bare_one():
    wrapper = Files(range(24))
    wrapper.__wrapped__ = Files(NAMES)
    assert records.landmarks(wrapper) == records.landmarks(Files(NAMES)) != {}
    assert records.reordered(wrapper, records.landmarks(Files(NAMES[::-1]))) == "dataset.names"


@pytest.mark.parametrize("peer", [Peer.SPAWNED, Peer.REMOTE])
def test_a_class_may_reduce_itself_for_its_peer(peer):
    class Choosy:
        def reduce_for(self, peer):
            return str, (peer.name,)

    assert job_pickle.unpickle_job(*job_pickle.pickle_job([Choosy()], peer)) == [peer.name]
