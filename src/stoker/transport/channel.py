"""Messages between two processes: a short frame on a socket, and everything bulky in shared blocks.

A frame holds the blocks that are returned, the blocks that are lent, the message's pickle, and how many of
the peer's segments have arrived. A new segment's descriptor travels before it, with an empty frame. A frame
cut short by a death is never delivered.

In the trainer, `send` and `receive` call no other Python function for a usual message.
"""

from __future__ import annotations

import errno
import pickle
import socket
import struct
import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from stoker.transport.arena import Arena, Block, BlockRef
from stoker.transport.arena_reader import ArenaReader, BlockUse
from stoker.transport.segment_store import Keep
from stoker.transport.segments import UINT8

_LENGTH = struct.Struct("<Q")
# A longer pickle goes in a block. The socket has to hold a whole read-ahead of a blocking sender's frames,
# or that would stall while its peer is busy.
_INLINE_BYTES, _INLINE_BYTES_BLOCKING = 64 << 10, 1 << 10
_READ_BYTES = 1 << 16
_RIGHTS_BYTES = socket.CMSG_SPACE(4)
# They pass as the peer reads. EMSGSIZE is what macOS says when a descriptor finds no room in the socket.
_SHORTAGES = (errno.EAGAIN, errno.EMSGSIZE, errno.ENOBUFS, errno.ENOMEM, errno.ETOOMANYREFS)
_SHORTAGE_SECONDS = 0.01
# Plain ints: arithmetic on the socket module's flags takes microseconds.
_NO_SIGPIPE, _NO_WAIT, _CUT = map(
    int, (getattr(socket, "MSG_NOSIGNAL", 0), socket.MSG_DONTWAIT, socket.MSG_CTRUNC)
)


class Channel:
    """One end of a two-way connection: a socket, an arena to write to, and a reader of the peer's arena.

    Any thread may send, and one may receive. Sending raises no OSError: what finds no block goes over the
    socket, and a connection that is lost shows in `ended`.
    """

    def __init__(self, connection: socket.socket, *, keeps_files: bool = False) -> None:
        self.socket = connection
        connection.setblocking(True)  # each call says for itself whether it may block
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self.arena = Arena()
        self.ended = False  # the peer has closed its end
        self.has_unsent = False
        self._reader = ArenaReader(keeps_files=keeps_files)
        self._inbox = bytearray()
        self._outbox: deque[tuple[bytes | memoryview, list[int]]] = deque()
        self._sending = threading.Lock()

    def send(self, message: object, *, block: bool) -> None:
        """Send a message, and lend the blocks in it. What the socket has no room for waits for `flush`."""
        arena, reader = self.arena, self._reader
        blocks: list[Block] = []
        body: bytes | None = pickle.dumps(message, 5, buffer_callback=partial(arena.gather_block, blocks))
        if body and len(body) > (_INLINE_BYTES_BLOCKING if block else _INLINE_BYTES):
            copy = arena.copy(memoryview(body))
            if type(copy) is Block:
                body = None
                blocks.append(copy)
        with self._sending:
            returned, lent = [], []
            while reader.ended:
                use = reader.ended.popleft()
                if use.forks and use.is_in_a_child():
                    reader.in_children.append(use)
                else:
                    returned.append(reader.in_use.pop(use))
            if arena.segments:
                lent = arena.lend(blocks)
                for descriptor in arena.end_message(sum(map(len, blocks))):
                    self._outbox.append((_LENGTH.pack(0), [descriptor]))
            frame = pickle.dumps((returned, lent, body, len(reader.segments)), 5)
            frame = _LENGTH.pack(len(frame)) + frame
            if not block and not self._outbox:
                try:  # noqa: SIM105 - `suppress` is three calls
                    frame = frame[self.socket.send(frame, _NO_SIGPIPE | _NO_WAIT) :]
                except OSError:  # `flush` meets it again
                    pass
            if frame:
                self._outbox.append((frame, []))
                self.flush(block=block)

    def flush(self, *, block: bool = False) -> None:
        flags = _NO_SIGPIPE | (0 if block else _NO_WAIT)
        while self._outbox:
            data, descriptors = self._outbox[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd)) for fd in descriptors]
            try:
                sent = self.socket.sendmsg([data], rights, flags)
            except OSError as error:
                if error.errno in _SHORTAGES:
                    if not block:
                        break
                    time.sleep(_SHORTAGE_SECONDS)
                    continue
                sent = len(data)
                if not isinstance(error, ConnectionError):  # a frame is lost, so the connection has to end
                    with suppress(OSError):
                        self.socket.shutdown(socket.SHUT_RDWR)
            if sent == len(data):
                self._outbox.popleft()
            else:
                self._outbox[0] = (memoryview(data)[sent:], [])
        self.has_unsent = bool(self._outbox)

    def receive(self, *, block: bool) -> list[Any]:
        """The messages that have arrived. With `block`, it first waits for some bytes or for the end.

        In place of each block, a message holds a pair for `decode`: an array, and its `BlockUse`.
        """
        inbox, reader = self._inbox, self._reader
        while not self.ended:
            try:
                data, rights, flags, _ = self.socket.recvmsg(
                    _READ_BYTES, _RIGHTS_BYTES, 0 if block else _NO_WAIT
                )
            except BlockingIOError:
                break
            except ConnectionError:
                data, rights, flags = b"", [], 0
            if flags & _CUT:
                raise OSError(
                    "Too many open files: Stoker could not receive shared memory. Raise `ulimit -n`."
                )
            for _, _, packed in rights:
                reader.add_segment(*struct.unpack("i", packed))
            inbox += data
            self.ended, block = not data, False
            if not rights and len(data) < _READ_BYTES:
                break

        messages, on_death = [], reader.ended.append
        lent: list[BlockRef]
        while len(inbox) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(inbox)[0]
            if end > len(inbox):
                break
            frame = inbox[_LENGTH.size : end]
            del inbox[:end]
            if not frame:
                continue
            returned, lent, body, mapped = pickle.loads(frame)
            if mapped > self.arena.mapped_by_peer:
                self.arena.note_mapped(mapped)
            if returned:
                self.arena.take_back(returned)
            buffers: list[Any] = []
            for ref in lent:
                # Its base is no array, so numpy keeps this very object alive under every view made from it.
                array: Any = np.ndarray(ref[2], UINT8, reader.segments[ref[0]].memory, ref[1])
                use = BlockUse(array, on_death)
                use.forks, reader.in_use[use] = None, ref
                buffers.append((array, use))
            messages.append(pickle.loads(body or buffers.pop()[0], buffers=buffers))
        return messages

    def close(self, keep: Keep | None = None) -> None:
        """Call once the peer is gone. Messages that were received stay valid.

        With `keeps_files`, `keep` gets the files of the peer's segments. The peer must have exited.
        """
        self.socket.close()
        self._outbox.clear()
        self.arena.close()
        self._reader.close(keep)
