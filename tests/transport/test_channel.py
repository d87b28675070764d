"""Two ends of a channel in one process: framing, and the life of a block."""

import errno
import gc
import mmap
import os
import socket
import struct
import sys

import numpy as np
import pytest
import torch

from stoker.collate.collator import Collator
from stoker.engine.encoding import EncodingLoop, decode_result, encode_message
from stoker.engine.protocol import Request, Result, WorkerEnv
from stoker.transport import arena as arenas
from stoker.transport.arena import capacity_for
from stoker.transport.arena_reader import release_forked_holds
from stoker.transport.channel import Channel
from stoker.transport.codec import decode, encode
from stoker.transport.names import Peer
from stoker.transport.segments import create_file

SIZE = 100_000
linux_only = pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux frees pages that are still mapped"
)


@pytest.fixture
def ends():
    writer, reader = map(Channel, socket.socketpair())
    yield writer, reader
    writer.close()
    reader.close()


def send(ends, make):
    """What `make` returns, as the reader gets it after it has returned what it no longer holds."""
    writer, reader = ends
    reader.send(None, block=True)
    writer.receive(block=True)
    result = Result(make())
    EncodingLoop(None, WorkerEnv(arena=writer.arena), writer.arena.place).prepare(result)
    writer.send(result.value, block=False)
    while not (messages := reader.receive(block=True)):
        writer.flush()
    return messages[0]


def pass_on(ends, value):
    return decode(send(ends, lambda: value))


def full(value, size=SIZE):
    return torch.full((size,), value, dtype=torch.uint8)


def in_a_block(ends, value, size=SIZE):
    return Collator(ends[0].arena, in_worker=True).empty((size,), torch.uint8).fill_(value)


def writers_memory(ends):
    """The start of each of the first three blocks, as the writer sees them."""
    return ends[0].arena.segments[0].view(0, 3 * capacity_for(SIZE))[:: capacity_for(SIZE)]


@pytest.mark.parametrize("size", [1, 4095, 4096, 4097, 100_000, 2**20, 2**20 + 1, 2**33 - 1])
def test_a_capacity_is_whole_pages_and_wastes_little(size):
    page = os.sysconf("SC_PAGE_SIZE")
    assert size <= capacity_for(size) < 1.25 * size + page
    assert capacity_for(size) % page == 0


def test_a_block_is_used_again_only_after_its_last_view_died(ends):
    first = pass_on(ends, full(1))
    place, view = first.data_ptr(), first[10:20]
    del first
    second = pass_on(ends, full(2))
    assert second.data_ptr() != place
    assert (view == 1).all()
    del view
    assert pass_on(ends, full(3)).data_ptr() == place


def test_random_holding_never_changes_a_value(ends):
    rng, held = np.random.default_rng(0), {}
    for step in range(250):
        held[step] = pass_on(ends, full(step, rng.choice([10, 5000, 90_000, 95_000, SIZE])))[::97]
        for key in rng.choice(list(held), min(len(held), rng.integers(3)), replace=False):
            assert (held.pop(key) == key).all()
    assert all((view == key).all() for key, view in held.items())


def test_a_value_that_is_dropped_undelivered_or_unsent_frees_its_blocks(ends):
    place = pass_on(ends, full(1)).data_ptr()
    send(ends, lambda: full(2))
    assert pass_on(ends, full(3)).data_ptr() == place
    pass_on(ends, None)
    encode(full(4), ends[0].arena.place)
    assert pass_on(ends, full(5)).data_ptr() == place


def test_what_was_built_in_a_block_is_not_copied(ends):
    received = decode(send(ends, lambda: in_a_block(ends, 7)))
    received[0] = 8
    assert writers_memory(ends).tolist() == [8, 0, 0]


@pytest.mark.parametrize("keep", [lambda t: t, lambda t: t[:2], torch.Tensor.numpy])
def test_a_block_that_the_writer_still_sees_is_not_shared(ends, keep):
    kept = []

    def make():
        tensor = in_a_block(ends, 7)
        kept.append(keep(tensor))
        return tensor

    received = decode(send(ends, make))
    received[0], kept[0][1] = 8, 9
    pass_on(ends, full(1))
    assert (received[:2].tolist(), kept[0][:2].tolist()) == ([8, 7], [7, 9])


def test_a_block_that_is_in_a_value_twice_is_lent_once(ends):
    tensor, array = decode(send(ends, lambda: [built := in_a_block(ends, 7), built.numpy()]))
    others = [pass_on(ends, full(1)) for _ in range(2)]
    assert (tensor.min(), array.min(), len(others)) == (7, 7, 2)


def test_a_short_view_of_a_block_does_not_hold_it(ends):
    tensor = in_a_block(ends, 1, 10 * SIZE)
    place, short = tensor.data_ptr(), pass_on(ends, tensor.numpy()[:SIZE])
    del tensor
    assert in_a_block(ends, 2, 10 * SIZE).data_ptr() == place
    assert (short == 1).all()


def test_a_message_may_span_more_segments_than_one_sendmsg_takes(ends, monkeypatch):
    monkeypatch.setattr(arenas, "_LARGEST_SEGMENT", 1)
    received = pass_on(ends, [full(n % 256, 5000 + n) for n in range(300)])
    assert [(part.min(), part.max(), len(part)) for part in received] == [
        (n % 256, n % 256, 5000 + n) for n in range(300)
    ]


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOMEM, errno.EFBIG])
def test_without_shared_memory_a_value_goes_over_the_socket(ends, code, monkeypatch):
    def refuse(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(arenas, "create_file", refuse)
    collator = Collator(ends[0].arena, in_worker=True)
    samples = [(full(n, 1 << 20), np.full(1000, n), "x" * SIZE) for n in range(2)]
    tensors, arrays, texts = decode(send(ends, lambda: collator.encoded(samples)))
    assert (tensors.amin(1).tolist(), arrays.amin(1).tolist(), len(texts[1])) == ([0, 1], [0, 1], SIZE)
    monkeypatch.undo()
    assert pass_on(ends, full(3)).min() == writers_memory(ends)[0] == 3


class Unreliable(socket.socket):
    errors = ()

    def sendmsg(self, *arguments):
        if self.errors:
            raise OSError(self.errors.pop(), "no")
        return super().sendmsg(*arguments)


@pytest.mark.parametrize(
    ("code", "expected"), [(errno.ETOOMANYREFS, ["once"]), (errno.EMSGSIZE, ["once"]), (errno.EIO, [])]
)
def test_a_socket_error_delays_a_message_or_ends_the_connection(ends, code, expected):
    writer, reader = ends
    writer.socket = Unreliable(fileno=writer.socket.detach())
    writer.socket.errors = [code]
    writer.send("once", block=True)
    assert (reader.receive(block=True), reader.ended) == (expected, not expected)


class Noting(socket.socket):
    """Notes the descriptors that it sends. On macOS they have to stay open until they are received."""

    in_transit = ()

    def sendmsg(self, buffers, rights, flags):
        self.in_transit += tuple(struct.unpack("i", packed)[0] for _, _, packed in rights)
        return super().sendmsg(buffers, rights, flags)


def test_a_descriptor_stays_open_until_it_has_arrived_and_no_longer(ends):
    writer, reader = ends
    writer.socket = Noting(fileno=writer.socket.detach())
    writer.send(encode(full(1), writer.arena.place), block=True)
    (descriptor,) = writer.socket.in_transit
    reader.send("sent before it looked", block=True)
    writer.receive(block=True)
    assert os.fstat(descriptor).st_size == writer.arena.segments[0].size
    assert decode(*reader.receive(block=True)).min() == 1
    reader.send("sent after", block=True)
    writer.receive(block=True)
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)


@pytest.fixture(params=["macOS", "gVisor"])
def without_holes(request, monkeypatch):
    """A system that cannot free pages in the middle of a file: it has no such call, or refuses it."""
    if request.param == "macOS":
        monkeypatch.delattr(mmap, "MADV_REMOVE", raising=False)
    else:
        monkeypatch.setattr(mmap, "MADV_REMOVE", -1, raising=False)
    monkeypatch.setattr(arenas, "_IDLE_BYTES", 2 * SIZE)
    monkeypatch.setattr(arenas, "_SMALLEST_SEGMENT", 10 * capacity_for(SIZE))


def written_bytes(ends):
    return sum(np.count_nonzero(segment.view(0, segment.size)) for segment in ends[0].arena.segments)


def test_without_holes_the_memory_of_a_burst_is_given_back(ends, without_holes):
    held = [pass_on(ends, full(1)) for _ in range(60)]
    assert written_bytes(ends) == 60 * SIZE
    while held:  # the latest blocks come back last, which makes them the first to be used again
        del held[0]
    for step in range(1, 6):
        assert (pass_on(ends, full(step)) == step).all()
    assert written_bytes(ends) <= (arenas._IDLE_MESSAGES + 2) * SIZE
    segments = len(ends[0].arena.segments)
    held = [pass_on(ends, full(step)) for step in range(60)]
    assert [(part.min(), part.max()) for part in held] == [(step, step) for step in range(60)]
    assert len(ends[0].arena.segments) == segments


def test_without_holes_giving_memory_back_never_changes_a_value(ends, without_holes):
    rng, held = np.random.default_rng(0), {}
    for step in range(250):
        held[step] = pass_on(ends, full(step + 1, rng.choice([5000, 50_000, SIZE])))
        for key in rng.choice(list(held), len(held) * 9 // 10 if step % 50 == 49 else 0, replace=False):
            assert (held.pop(key) == key + 1).all()
    assert all((part == key + 1).all() for key, part in held.items())


def test_without_holes_closing_frees_what_a_forked_child_still_maps(ends, without_holes):
    pass_on(ends, full(1))
    mapped = writers_memory(ends)
    ends[0].close()
    assert mapped[0] == 0


@linux_only
def test_idle_memory_follows_the_size_of_recent_messages(ends, monkeypatch):
    monkeypatch.setattr(arenas, "_IDLE_BYTES", SIZE // 2)
    pass_on(ends, full(1))
    pass_on(ends, "small")
    assert writers_memory(ends)[0] == 1
    for _ in range(30):
        pass_on(ends, "small")
    assert writers_memory(ends)[0] == 0


def test_what_does_not_fit_the_socket_waits_and_keeps_its_order(ends):
    writer, reader = ends
    count = 0
    while not writer.has_unsent or count % 100:
        writer.send((count, bytes(900)), block=False)
        count += 1
    received = []
    while len(received) < count:
        received += reader.receive(block=True)
        writer.flush()
    assert [number for number, _ in received] == list(range(count))
    assert not writer.has_unsent


def test_a_frame_cut_short_is_never_delivered(ends):
    writer, reader = ends
    writer.send("whole", block=True)
    frame = reader.socket.recv(1000)
    writer.socket.sendall(frame + frame[:-1])
    writer.socket.close()
    assert reader.receive(block=True) + reader.receive(block=True) == ["whole"]
    assert reader.ended


def test_sending_to_a_dead_peer_is_quiet_and_receiving_reports_it(ends):
    writer, reader = ends
    reader.close()
    writer.send(encode(full(1), writer.arena.place), block=True)
    assert (writer.receive(block=True), writer.ended) == ([], True)


@linux_only
def test_closing_frees_each_block_when_its_views_are_gone(ends):
    received = dict(enumerate(pass_on(ends, [full(1) for _ in range(3)])))
    del received[0]
    ends[1].close()
    assert writers_memory(ends).tolist() == [0, 1, 1]
    del received[1]
    assert writers_memory(ends).tolist() == [0, 0, 1]


def test_closing_inside_a_garbage_collection_frees_no_live_batch():
    class Owner:
        def __del__(self):
            for end in self.ends:
                end.socket.detach()  # its own finalizer may have run
            self.ends[1].close()

    owner = Owner()
    owner.ends, owner.itself = list(map(Channel, sockets := socket.socketpair())), owner
    descriptors, held = [end.fileno() for end in sockets], pass_on(owner.ends, full(1))
    arena = owner.ends[0].arena
    del owner
    gc.collect()
    for descriptor in descriptors:
        os.close(descriptor)
    assert held.min() == 1
    arena.close()


class Child:
    """A forked process that lives until the `with` block ends."""

    def __init__(self, first=lambda: None):
        self._first = first

    def __enter__(self):
        self._ours, theirs = socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            try:
                self._ours.close()
                self._first()
                theirs.recv(1)
            finally:
                os._exit(0)
        theirs.close()

    def __exit__(self, *_):
        self._ours.close()
        os.waitpid(self._pid, 0)


def test_a_block_waits_for_a_forked_child(ends):
    held = pass_on(ends, full(1))
    place = held.data_ptr()
    with Child():
        del held
        other = pass_on(ends, full(2))
        assert other.data_ptr() != place
    release_forked_holds()
    assert pass_on(ends, full(3)).data_ptr() == place


def test_a_block_that_was_only_read_ahead_waits_for_no_child(ends):
    packed = send(ends, lambda: full(1))
    with Child():
        place = decode(packed).data_ptr()
        del packed
        assert pass_on(ends, full(2)).data_ptr() == place


def test_a_child_that_has_ended_holds_nothing(ends):
    held = pass_on(ends, full(1))
    place = held.data_ptr()
    with Child():
        pass
    del held
    assert pass_on(ends, full(2)).data_ptr() == place


def test_a_childs_writes_to_an_array_stay_its_own(ends):
    held = pass_on(ends, np.ones(SIZE))
    with Child(lambda: held.fill(2)):
        pass
    assert held.max() == 1


def test_a_child_takes_no_block_from_its_parents_arena(ends):
    held = pass_on(ends, full(1))
    with Child(lambda: in_a_block(ends, 2, 5000)):
        pass
    assert writers_memory(ends).tolist() == [held.max(), 0, 0]


@pytest.mark.parametrize("closed", ["before the fork", "before the view dies", "last"])
def test_closing_does_not_free_what_a_child_may_hold(ends, closed):
    held = pass_on(ends, full(1))
    if closed == "before the fork":
        ends[1].close()
    with Child():
        if closed == "before the view dies":
            ends[1].close()
        del held
        ends[1].close()
        assert writers_memory(ends)[0] == 1


def test_returning_an_empty_buffer_frees_no_other_block(ends):
    held = pass_on(ends, [np.zeros(0), torch.zeros(0), full(1)])[2]
    pass_on(ends, full(2))
    assert (held == 1).all()


def test_a_receive_that_is_interrupted_closes_no_descriptor_twice(ends, monkeypatch):
    def close_then_interrupt(descriptor):
        monkeypatch.undo()
        os.close(descriptor)
        raise KeyboardInterrupt

    pass_on(ends, full(1))
    ends[1].send("the segment has arrived", block=True)
    monkeypatch.setattr(os, "close", close_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        ends[0].receive(block=True)
    with open(os.devnull, "rb") as unrelated:  # it takes the number that has just become free
        ends[0].close()
        assert unrelated.read() == b""


def test_a_reply_and_a_request_cost_the_trainer_five_calls(ends):
    writer, reader = ends
    calls, batch = [], {"x": [full(1), full(2, 10)], "y": (full(3).bfloat16(), "text" * 1000)}
    pass_on(ends, batch)
    writer.send(encode(batch, writer.arena.place)[:], block=True)
    request = Request(0, [1] * 40, [list(range(n, n + 256)) for n in range(40)], 0, 1.0, 1.0)
    result = Result()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    (result.value,) = reader.receive(block=False)
    decode_result(result)
    reader.send(tuple(encode_message(request, reader.arena.place, Peer.FORKED)), block=False)
    sys.setprofile(None)
    assert [code.co_name for code in calls if f"stoker{os.sep}" in code.co_filename] == [
        *("receive", "decode_result", "decode", "encode_message", "send")
    ]
    assert result.value["x"][0].min() == 1


@pytest.mark.parametrize("before", [0, SIZE], ids=["aligned", "unaligned"])
def test_making_a_blocks_pages_huge_changes_no_neighbour(ends, before, monkeypatch):
    monkeypatch.setattr(arenas, "_IDLE_BYTES", 0)
    monkeypatch.setattr(arenas, "_IDLE_MESSAGES", 0)
    ends[0].arena.adopt([create_file(16 << 20)])
    first, large, last = (pass_on(ends, full(n, size)) for n, size in [(1, before), (2, 5 << 20), (3, SIZE)])
    place = large.data_ptr()
    del large
    pass_on(ends, None)  # its pages are given back
    large = pass_on(ends, full(4, 5 << 20))
    assert large.data_ptr() == place
    assert [(part == n).all() for n, part in [(1, first), (4, large), (3, last)]] == [True] * 3
