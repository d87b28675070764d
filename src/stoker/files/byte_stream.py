"""A file's bytes from its front, decompressed in bounded pieces."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from stoker.files.access import Access
from stoker.files.errors import Damage
from stoker.files.file_list import File
from stoker.files.formats import GZIP, PLAIN

# A decompressor that meets damage loses that call's output. So these decide which records come before
# the damage, and are part of the stored format.
_INPUT_BYTES = 64 << 10
PIECE_BYTES = 128 << 10


class PlainBytes:
    """A range of an uncompressed file."""

    can_seek = True

    def __init__(self, access: Access, start: int, stop: int) -> None:
        self._access, self.position, self._stop = access, start, stop

    def read(self, count: int) -> bytes:
        """Fewer bytes only at the end."""
        start = self.position
        self.position = min(start + count, self._stop)
        return self._access.read(start, self.position) if start < self.position else b""

    def piece(self) -> bytes:
        return self.read(PIECE_BYTES)

    def skip(self, count: int) -> int:
        count = min(count, self._stop - self.position)
        self.position += count
        self._access.forget(self.position)
        return count


class DecompressedBytes:
    """The contents of a gzip or zstd file. It raises `Damage` once the bytes before it have been read."""

    can_seek = False

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")
        self.position = 0

    def _take(self, most: int) -> memoryview:
        if not self._rest:
            self._rest = memoryview(next(self._pieces, b""))
        taken, self._rest = self._rest[:most], self._rest[most:]
        self.position += len(taken)
        return taken

    def read(self, count: int) -> bytes:
        parts = []
        while count and (part := self._take(count)):
            parts.append(part)
            count -= len(part)
        return b"".join(parts)

    def piece(self) -> bytes:
        return bytes(self._take(PIECE_BYTES))

    def skip(self, count: int) -> int:
        left = count
        while left and (part := self._take(left)):
            left -= len(part)
        return count - left


ByteStream = PlainBytes | DecompressedBytes


def byte_stream(file: File, access: Access, tick: Callable[[], None]) -> ByteStream:
    if file.compression == PLAIN:
        return PlainBytes(access, 0, file.size)
    return DecompressedBytes(_decompressed(file, access, tick))


def _decompressed(file: File, access: Access, tick: Callable[[], None]) -> Iterator[bytes]:
    is_gzip = file.compression == GZIP
    kind = "gzip" if is_gzip else "zstd"
    new_frame, error_type = (_gzip_frame, zlib.error) if is_gzip else _zstd()
    frame: Any = None
    has_begun = False
    for start in range(0, file.size, _INPUT_BYTES):
        data = access.read(start, min(start + _INPUT_BYTES, file.size))
        has_output = False
        while data or has_output:
            tick()
            if frame is None:
                if is_gzip and has_begun and not (data := data.lstrip(b"\0")):  # padding after a frame
                    break
                frame, has_begun = new_frame(), True
            try:
                piece = frame.decompress(data, PIECE_BYTES)
            except error_type as error:
                raise Damage(f"the {kind} data is damaged, and the rest cannot be read ({error})") from None
            if frame.eof:
                data, has_output, frame = frame.unused_data, False, None
            else:
                data, has_output = frame.unconsumed_tail if is_gzip else b"", bool(piece)
            if piece:
                yield piece
    if frame is not None:
        raise Damage(f"the file is truncated: its {kind} data ends early")


def _gzip_frame() -> Any:
    return zlib.decompressobj(wbits=31)


def _zstd() -> tuple[Callable[[], Any], type[Exception]]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdDecompressor, zstd.ZstdError
