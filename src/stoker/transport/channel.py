"""Messages between two processes: a short frame on a socket, and everything bulky in shared blocks.

Frames stay near a kilobyte, so the socket holds a whole read-ahead window of them and a writer does
not stall while its peer is busy. A frame cut short by a death is never delivered.
"""

from __future__ import annotations

import os
import pickle
import socket
import struct
import threading
from collections import deque
from typing import Any

import numpy as np

from stoker.transport.arena import Arena
from stoker.transport.codec import as_bytes
from stoker.transport.mirror import Mirror

_HEADER = struct.Struct("<II")  # the frame's length, and the segments that come with it
_INLINE_BYTES = 1024
_READ_BYTES = 1 << 16
_MOST_DESCRIPTORS = 64
# Plain ints: arithmetic on the socket module's flags takes microseconds.
_NO_SIGPIPE, _NO_WAIT, _CUT = map(
    int, (getattr(socket, "MSG_NOSIGNAL", 0), socket.MSG_DONTWAIT, socket.MSG_CTRUNC)
)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setblocking(True)  # each call says for itself whether it may block
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self.arena = Arena()
        self.ended = False  # the peer has closed its end
        self._mirror = Mirror()
        self._inbox = bytearray()
        self._descriptors: deque[int] = deque()
        self._outbox: deque[tuple[bytes, list[int]]] = deque()
        self._sending = threading.Lock()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    def send(self, message: object, *, block: bool) -> None:
        """Send a message, whose PickleBuffers are passed in blocks. What does not fit waits for `flush`."""
        buffers: list[pickle.PickleBuffer] = []
        body: bytes | None = pickle.dumps(message, 5, buffer_callback=buffers.append)
        contents = [as_bytes(buffer.raw()) for buffer in buffers]
        if body and len(body) > _INLINE_BYTES:
            contents.append(np.frombuffer(body, np.uint8))
            body = None
        with self._sending:
            loans = self.arena.lend(contents) if contents else []
            descriptors = self.arena.new_descriptors()
            frame = pickle.dumps((self._mirror.returns(), loans, body), 5)
            self._outbox.append((_HEADER.pack(len(frame), len(descriptors)) + frame, descriptors))
            self.flush(block=block)

    def flush(self, *, block: bool = False) -> None:
        flags = _NO_SIGPIPE | (0 if block else _NO_WAIT)
        while self._outbox:
            data, descriptors = self._outbox[0]
            try:
                if descriptors:
                    rights = struct.pack(f"{len(descriptors)}i", *descriptors)
                    sent = self.socket.sendmsg(
                        [data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)], flags
                    )
                else:
                    sent = self.socket.send(data, flags)
            except BlockingIOError:
                return
            except ConnectionError:
                sent = len(data)  # the peer is dead, which `receive` reports
            _close_all(descriptors)
            if sent == len(data):
                self._outbox.popleft()
            else:
                self._outbox[0] = (data[sent:], [])

    def receive(self, *, block: bool) -> list[Any]:
        """The messages that have arrived. With `block`, it first waits for some bytes or for the end."""
        while not self.ended:
            try:
                data, rights, flags, _ = self.socket.recvmsg(
                    _READ_BYTES, socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS), 0 if block else _NO_WAIT
                )
            except BlockingIOError:
                break
            except ConnectionError:
                data, rights, flags = b"", [], 0
            for _, _, packed in rights:
                self._descriptors.extend(memoryview(packed).cast("i"))
            if flags & _CUT:
                raise OSError(
                    "Too many open files: Stoker could not receive shared memory. Raise `ulimit -n`."
                )
            self._inbox += data
            self.ended, block = not data, False
            if data and not rights and len(data) < _READ_BYTES:
                break
        return self._parse()

    def close(self) -> None:
        """Call once the peer is gone. Messages that were received stay valid."""
        self.socket.close()
        _close_all([*self._descriptors, *(d for _, descriptors in self._outbox for d in descriptors)])
        self._descriptors.clear()
        self._outbox.clear()
        self.arena.close()
        self._mirror.close()

    def _parse(self) -> list[Any]:
        messages, inbox, start = [], self._inbox, 0
        while len(inbox) - start >= _HEADER.size:
            length, new_segments = _HEADER.unpack_from(inbox, start)
            end = start + _HEADER.size + length
            if end > len(inbox):
                break
            returned, loans, body = pickle.loads(inbox[start + _HEADER.size : end])
            start = end
            for _ in range(new_segments):
                self._mirror.add_segment(self._descriptors.popleft())
            if returned:
                self.arena.take_back(returned)
            buffers = self._mirror.borrow(loans)
            messages.append(pickle.loads(body or buffers.pop().data, buffers=buffers))
        del inbox[:start]
        return messages


def _close_all(descriptors: list[int]) -> None:
    while descriptors:  # emptied as it goes, so that after a Ctrl-C none is closed twice
        os.close(descriptors.pop())
