"""One function's entries: a hash table that grows inside a file, and that readers use without a lock.

    header | bucket 0 | entry | entry | ... | bucket 1 | entry | ... | buckets 2 and 3 | ...

A look-up is three reads, whatever the size: the header, a bucket, the entry. The table grows by splitting one
bucket at a time (linear hashing), so no write takes long, and no process keeps an index of its own.

A writer adds the entry, then the header, then the bucket's slot. Wherever it is killed, the table is whole.
An entry's checksum is seeded by its key, so damage and a read that races with a write both give a miss.
Nothing is mapped: a mapped file that is cut short, or whose disk is full, kills the process with SIGBUS.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_intdigest

from stoker.cache.files import File

ALIGNMENT = 64  # of a large entry in memory, as torch aligns its tensors
MOST_BYTES = (1 << 31) - (1 << 20)  # of an entry, which one system call reads

_HEADER = struct.Struct("<16s8sQQQ40Q")  # after its checksum: the name, and the fields of `Header`
_ENTRY = struct.Struct("<QQ")  # the checksum and the length of the data that follows
_SLOT = struct.Struct("<QQ")  # half of the key, and the entry's offset and size
_HEADER_BYTES, _BUCKET_BYTES = 512, 1024
_SLOTS = _BUCKET_BYTES // _SLOT.size - 1  # the first holds the bucket's checksum and count
_LOAD = 16  # entries a bucket, on average. One that is about to be split has twice as many.
_SIZE_BITS, _SIZE_UNIT, _OFFSET_UNIT = 24, 128, 8
_SMALL_BYTES, _MOST_PARTS = 4096, 512
EMPTY_BYTES = _HEADER_BYTES + _BUCKET_BYTES


class Header(NamedTuple):
    """A table's size, and where its buckets are."""

    generation: bytes  # random, so it shows when a table was dropped and made again
    end: int
    entries: int
    buckets: int
    segments: tuple[int, ...]  # the offset of bucket 0, of 1, of 2 and 3, of 4 to 7...

    def bucket_of(self, tag: int) -> int:
        span = 1 << (self.buckets - 1).bit_length()
        number = tag & (span - 1)
        return number if number < self.buckets else number - span // 2

    def offset_of(self, bucket: int) -> int:
        segment = bucket.bit_length()
        return self.segments[segment] + (bucket - (1 << segment >> 1)) * _BUCKET_BYTES


class Table:
    """The table of a 16-byte `name`, at `base` in a file. Keys have 16 bytes. To write, hold the lock."""

    def __init__(self, name: bytes, file: File, base: int = 0) -> None:
        self.name, self.file, self.base = name, file, base
        self._latest: tuple[bytes, Header | None] = (b"", None)

    def header(self) -> Header | None:
        """None if the table has been dropped or damaged."""
        raw = os.pread(self.file.fd, 8 + _HEADER.size, self.base)
        latest = self._latest
        if raw != latest[0]:
            header = None
            if raw[:24] == xxh3_64_digest(raw[8:]) + self.name:
                fields = _HEADER.unpack(raw[8:])
                header = Header(fields[1], fields[2], fields[3], fields[4], fields[5:])
            latest = self._latest = raw, header
        return latest[1]

    def get(self, header: Header, key: bytes) -> memoryview | None:
        """A private, writable copy of the entry's data."""
        tag, seed = _SLOT.unpack(key)
        bucket = os.pread(self.file.fd, _BUCKET_BYTES, self.base + header.offset_of(header.bucket_of(tag)))
        if not 0 <= (found := bucket.find(key[:8], _SLOT.size)) <= len(bucket) - _SLOT.size:
            return None
        return self._read(_SLOT.unpack_from(bucket, found)[1], seed)

    def create(self) -> Header:
        header = Header(os.urandom(8), EMPTY_BYTES, 0, 1, (_HEADER_BYTES, *[0] * 39))
        self._write_bucket(header, 0, b"")
        self._write_header(header)
        return header

    def invalidate(self) -> None:
        self._write(0, [bytes(8)])

    def put(self, header: Header, key: bytes, entry: Entry, room: int) -> int:
        """Add an entry within `room` bytes, unless it is there. Returns the bytes by which the table grew."""
        tag, seed = _SLOT.unpack(key)
        before = header
        if header.entries >= _LOAD * header.buckets:
            header = self._split(header, room - entry.size)
        number = header.bucket_of(tag)
        slots = self._slots(header, number)
        if (found := slots.find(key[:8])) % _SLOT.size == 0:
            place = _SLOT.unpack_from(slots, found)[1]
            if self._read(place, seed) is not None:
                return header.end - before.end
            slots = slots[:found] + slots[found + _SLOT.size :]
            header = header._replace(entries=header.entries - 1)
        if entry.size > room or len(slots) >= _SLOTS * _SLOT.size:
            return header.end - before.end
        self._write(header.end, entry.parts)
        place = header.end // _OFFSET_UNIT << _SIZE_BITS | -(-entry.size // _SIZE_UNIT)
        header = header._replace(end=header.end + entry.size, entries=header.entries + 1)
        self._write_header(header)
        self._write_bucket(header, number, slots + _SLOT.pack(tag, place))
        return header.end - before.end

    def _split(self, header: Header, room: int) -> Header:
        """The new bucket is written before the header shows it, and the old one is thinned only after."""
        new, segment = header.buckets, header.buckets.bit_length()
        old, grown = new - (1 << segment >> 1), header._replace(buckets=new + 1)
        if old == 0:
            if new * _BUCKET_BYTES > room:
                return header
            segments = (*header.segments[:segment], header.end, *header.segments[segment + 1 :])
            grown = grown._replace(end=header.end + new * _BUCKET_BYTES, segments=segments)
            self._write(grown.end - 1, [b"\0"])  # so a file that is shorter than its header says was cut
        halves = {old: b"", new: b""}
        for tag, place in _SLOT.iter_unpack(self._slots(header, old)):
            if (number := grown.bucket_of(tag)) in halves:  # or else a killed writer left it behind
                halves[number] += _SLOT.pack(tag, place)
        self._write_bucket(grown, new, halves[new])
        self._write_header(grown)
        self._write_bucket(grown, old, halves[old])
        return grown

    def _read(self, place: int, seed: int) -> memoryview | None:
        offset, size = (place >> _SIZE_BITS) * _OFFSET_UNIT, (place & (1 << _SIZE_BITS) - 1) * _SIZE_UNIT
        if size <= _SMALL_BYTES:
            view = memoryview(bytearray(size))
        else:
            memory = np.empty(size + ALIGNMENT, np.uint8)
            skip = -(memory.__array_interface__["data"][0] + _ENTRY.size) % ALIGNMENT
            view = memory.data[skip : skip + size]
        if (read := os.preadv(self.file.fd, [view], self.base + offset)) < _ENTRY.size:
            return None
        checksum, length = _ENTRY.unpack_from(view)
        data = view[_ENTRY.size : read][:length]
        return data if len(data) == length and xxh3_64_intdigest(data, seed) == checksum else None

    def _slots(self, header: Header, number: int) -> bytes:
        """Of a damaged bucket, those that may be right."""
        bucket = os.pread(self.file.fd, _BUCKET_BYTES, self.base + header.offset_of(number))
        bucket = bucket.ljust(_BUCKET_BYTES, b"\0")
        (checksum, length), slots = _SLOT.unpack_from(bucket), bucket[_SLOT.size :]
        if xxh3_64_intdigest(slots[:length]) == checksum:
            return slots[:length]
        return b"".join(
            _SLOT.pack(tag, place)
            for tag, place in _SLOT.iter_unpack(slots)
            if header.bucket_of(tag) == number and 0 < (place >> _SIZE_BITS) * _OFFSET_UNIT < header.end
        )

    def _write_bucket(self, header: Header, number: int, slots: bytes) -> None:
        bucket = _SLOT.pack(xxh3_64_intdigest(slots), len(slots)) + slots
        self._write(header.offset_of(number), [bucket.ljust(_BUCKET_BYTES, b"\0")])

    def _write_header(self, header: Header) -> None:
        fields = _HEADER.pack(self.name, *header[:4], *header.segments)
        raw = xxh3_64_digest(fields) + fields
        self._write(0, [raw])
        self._latest = raw, header

    def _write(self, offset: int, parts: Sequence[Any]) -> None:
        for start in range(0, len(parts), _MOST_PARTS):
            group = parts[start : start + _MOST_PARTS]
            if os.pwritev(self.file.fd, group, self.base + offset) < (size := sum(map(len, group))):
                raise OSError("The cache's disk is full.")
            offset += size


class Entry:
    """The data of some flat buffers, ready to be written under a key. It is made outside the lock."""

    def __init__(self, key: bytes, parts: list[Any]) -> None:
        checksum, length = xxh3_64(seed=_SLOT.unpack(key)[1]), sum(map(len, parts))
        for part in parts:
            checksum.update(part)
        self.parts = [_ENTRY.pack(checksum.intdigest(), length), *parts, bytes(-length % _OFFSET_UNIT)]
        self.size = _ENTRY.size + length + -length % _OFFSET_UNIT
