"""The records of a tar archive, found from its headers as WebDataset groups them.

`tarfile` decodes each header. Its own iteration is not used, since it ends in silence at a damaged header or
a cut, and keeps every member.
"""

from __future__ import annotations

import tarfile
from collections.abc import Callable, Iterator
from typing import Any, cast

from stoker.files import errors
from stoker.files.byte_stream import ByteStream
from stoker.files.errors import Damage, too_large

_BLOCK = tarfile.BLOCKSIZE
_MOST_HEADER_BYTES = 16 << 20  # long names and extended attributes
_CUT = "the file is truncated"


class Record:
    """Consecutive members with one key."""

    def __init__(self, key: str, start: int) -> None:
        self.key, self.start, self.stop = key, start, start
        self.members: dict[str, bytes] = {}  # by extension; empty bytes where the contents are not wanted
        self.size = 0
        self.fault: str | None = None


class _NoBytes(Exception):
    """The shard is empty, or is a compressed file of nothing."""


class _HeaderFile:
    """What `tarfile` reads headers from. It remembers what was read last, to tell an end from a cut."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self.put_back = self.last = b""
        self.allowance = 0

    def tell(self) -> int:
        return self._stream.position - len(self.put_back)

    def read(self, count: int) -> bytes:
        self.allowance -= count
        if self.allowance < 0 or count < 0:
            raise Damage("a header is too large to be real, and the rest cannot be read")
        self.last, self.put_back = self.put_back or self._stream.read(count), b""
        if len(self.last) < count:
            raise Damage(_CUT) if self._stream.position else _NoBytes
        return self.last


class _Archive(tarfile.TarFile):
    """A `TarFile` that reads nothing itself, and holds what one header tells the next."""

    def next(self) -> None:
        return None


class TarWalk:
    """One pass over an archive. A record's contents are read only if `wants()` when it begins."""

    def __init__(self, stream: ByteStream, tick: Callable[[], None], stop: int | None = None) -> None:
        self._stream, self._tick, self._stop = stream, tick, stop
        self._file = _HeaderFile(stream)
        self._archive = _Archive(fileobj=cast(Any, self._file), encoding="utf-8")
        self.offset = stream.position  # of the latest header
        self.key: str | None = None  # of the record that is not yet complete
        self.has_ended = False

    def records(self, wants: Callable[[], bool]) -> Iterator[Record]:
        """`Damage` takes the last record with it, which may lack a member."""
        record: Record | None = None
        is_wanted = False
        while member := self._next_member():
            if named := _key_and_extension(member):
                key, extension = named
                if record is None or key != record.key:
                    if record:
                        yield record
                    record, self.key = Record(key, self.offset), key
                    is_wanted = wants()
                self._add(record, extension, member, is_wanted)
                record.stop = self._archive.offset
        self.has_ended = True
        if record:
            yield record

    def _add(self, record: Record, extension: str, member: tarfile.TarInfo, is_wanted: bool) -> None:
        record.size += member.size + _BLOCK
        if record.size - _BLOCK > errors.MAX_RECORD_BYTES:
            record.fault = too_large("the record")
        elif extension in record.members:
            record.fault = f"it has two members that end in .{extension}"
        elif member.islnk() or member.issym():
            record.fault = f"{member.name} is a link. Write the archive with tar -h --hard-dereference"
        elif member.issparse():
            record.fault = f"{member.name} is sparse. Write the archive without --sparse"
        if record.fault:
            record.members.clear()
        else:
            record.members[extension] = self._stream.read(member.size) if is_wanted else b""

    def _next_member(self) -> tarfile.TarInfo | None:
        self._tick()
        left = self._archive.offset - self._stream.position
        if left > errors.MAX_DISCARD_BYTES and not self._stream.can_seek:
            raise Damage(f"{too_large('a member')}, and the rest of the file is not read")
        if left < 0 or self._stream.skip(left) < left:
            raise Damage(_CUT)
        while self._file.tell() != self._stop:
            self.offset, self._file.allowance = self._file.tell(), _MOST_HEADER_BYTES
            try:
                member = tarfile.TarInfo.fromtarfile(self._archive)
            except _NoBytes:
                return None
            except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
                if self._file.tell() != self.offset + _BLOCK or any(self._file.last):
                    raise Damage(f"a tar header is damaged, and the rest cannot be read ({error})") from None
                if not self._finds_another_archive():
                    return None
            else:
                if member.size < 0:
                    raise Damage("a tar header is damaged, and the rest cannot be read (negative size)")
                return member
        return None

    def _finds_another_archive(self) -> bool:
        """After a block of zeros. Only more zeros may follow, or an archive that `cat` has appended."""
        zeros = _BLOCK
        while (block := self._stream.read(_BLOCK)) and block.count(0) == len(block):
            zeros += len(block)
            if zeros > _MOST_HEADER_BYTES:
                break
        if not block:
            return False
        is_padding = 2 * _BLOCK <= zeros <= tarfile.RECORDSIZE + _BLOCK
        if not is_padding or (self.offset + zeros) % tarfile.RECORDSIZE:
            raise Damage("a tar header is damaged, and the rest cannot be read (it is all zeros)")
        self._file.put_back = block
        return True


def _key_and_extension(member: tarfile.TarInfo) -> tuple[str, str] | None:
    """None for a folder, a hidden file, macOS's additions, WebDataset's metadata and a name with no dot."""
    name = member.name
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    if dot <= base or not (member.isreg() or member.islnk() or member.issym()):
        return None
    if "__" in name:
        parts = name.split("/")
        if "__MACOSX" in parts or (parts[0].startswith("__") and parts[0].endswith("__")):
            return None
    return name[:dot], name[dot + 1 :].lower()
