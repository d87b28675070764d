"""Two ends of a channel in one process: framing, and the life of a block."""

import os
import pickle
import socket
import sys

import numpy as np
import pytest

from stoker.transport.arena import capacity_for
from stoker.transport.channel import Channel
from stoker.transport.codec import decode, encode
from stoker.transport.mirror import release_forked_holds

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


def pass_on(ends, value):
    """The value as the reader gets it, after the reader has returned what it no longer holds."""
    writer, reader = ends
    reader.send(None, block=True)
    writer.receive(block=True)
    writer.send(encode(value, writer.arena.place), block=True)
    (packed,) = reader.receive(block=True)
    return decode(packed)


def full(value, size=SIZE):
    return np.full(size, value, np.uint8)


def address(array):
    return array.ctypes.data


@pytest.mark.parametrize("size", [1, 4095, 4096, 4097, 100_000, 2**20, 2**20 + 1, 2**33 - 1])
def test_a_capacity_is_whole_pages_and_wastes_little(size):
    page = os.sysconf("SC_PAGE_SIZE")
    assert size <= capacity_for(size) < 1.25 * size + page
    assert capacity_for(size) % page == 0


def test_a_block_is_used_again_only_after_its_last_view_died(ends):
    first = pass_on(ends, full(1))
    place, view = address(first), first[10:20]
    del first
    second = pass_on(ends, full(2))
    assert address(second) != place
    assert (view == 1).all()
    del view
    assert address(pass_on(ends, full(3))) == place


def test_random_holding_never_changes_a_value(ends):
    rng, held = np.random.default_rng(0), {}
    for step in range(250):
        held[step] = pass_on(ends, full(step, rng.choice([10, 5000, 90_000, SIZE])))[::97]
        for key in rng.choice(list(held), min(len(held), rng.integers(3)), replace=False):
            assert (held.pop(key) == key).all()
    assert all((view == key).all() for key, view in held.items())


def test_what_was_built_in_a_block_is_not_copied_and_stays_the_writers_too(ends):
    block = ends[0].arena.allocate(SIZE)
    block[:] = 7
    pass_on(ends, block)[0] = 8
    pass_on(ends, full(9))
    assert block[:2].tolist() == [8, 7]


def test_a_short_view_of_a_block_does_not_hold_it(ends):
    block = ends[0].arena.allocate(10 * SIZE)
    block[:] = 1
    place, short = address(block), pass_on(ends, block[:SIZE])
    del block
    again = ends[0].arena.allocate(10 * SIZE)
    again[:] = 2
    assert address(again) == place
    assert (short == 1).all()


def test_a_message_may_span_several_segments(ends):
    sizes = [9 << 20, 9 << 20, 20 << 20]
    received = pass_on(ends, [full(n, size) for n, size in enumerate(sizes)])
    assert [(part.min(), part.max(), part.size) for part in received] == [
        (n, n, s) for n, s in enumerate(sizes)
    ]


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
    writer.send(pickle.PickleBuffer(full(1)), block=True)
    assert (writer.receive(block=True), writer.ended) == ([], True)


@linux_only
def test_closing_frees_each_block_when_its_views_are_gone(ends):
    blocks = [ends[0].arena.allocate(SIZE) for _ in range(3)]  # the writer's windows on the same pages
    for block in blocks:
        block[:] = 1
    received = dict(enumerate(pass_on(ends, blocks)))
    del received[0]
    ends[1].close()
    assert [block.max() for block in blocks] == [0, 1, 1]
    del received[1]
    assert [block.max() for block in blocks] == [0, 0, 1]


class Child:
    """A forked process that lives until the `with` block ends."""

    def __enter__(self):
        self._ours, theirs = socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            self._ours.close()
            theirs.recv(1)
            os._exit(0)
        theirs.close()

    def __exit__(self, *_):
        self._ours.close()
        os.waitpid(self._pid, 0)


def test_a_block_waits_for_a_forked_child(ends):
    held = pass_on(ends, full(1))
    place = address(held)
    with Child():
        del held
        other = pass_on(ends, full(2))
        assert address(other) != place
    release_forked_holds()
    assert address(pass_on(ends, full(3))) == place


def test_a_child_that_has_ended_holds_nothing(ends):
    held = pass_on(ends, full(1))
    place = address(held)
    with Child():
        pass
    del held
    assert address(pass_on(ends, full(2))) == place


@pytest.mark.parametrize("closed", ["before the fork", "before the view dies", "last"])
def test_closing_does_not_free_what_a_child_may_hold(ends, closed):
    block = ends[0].arena.allocate(SIZE)
    block[:] = 1
    held = pass_on(ends, block)
    if closed == "before the fork":
        ends[1].close()
    with Child():
        if closed == "before the view dies":
            ends[1].close()
        del held
        ends[1].close()
        assert block.min() == 1


def test_returning_an_empty_buffer_frees_no_other_block(ends):
    writer, reader = ends
    writer.send([np.zeros(0), full(1)], block=True)
    held = reader.receive(block=True)[0][1]
    pass_on(ends, full(2))
    assert (held == 1).all()


def test_a_send_that_is_interrupted_closes_no_descriptor_twice(ends, monkeypatch):
    def close_then_interrupt(descriptor):
        monkeypatch.undo()
        os.close(descriptor)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "close", close_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        ends[0].send(full(1), block=True)
    with open(os.devnull, "rb") as unrelated:  # it takes the number that has just become free
        ends[0].close()
        assert unrelated.read() == b""
