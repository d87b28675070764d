"""One partition's samples, in order: windows of a few chunks, each shuffled as a whole."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from operator import sub
from typing import Any

import numpy as np

from stoker.errors import StateMismatch, StokerError
from stoker.fetch.messages import BadSample
from stoker.sampling.permutation import Indices, fold_key
from stoker.state.stream_position import Hint
from stoker.stream.dealing import TRACKS, Piece, uniform
from stoker.stream.layout import CutSource
from stoker.stream.reading import Chunk, Feed, Reads

_MOST_WINDOWS, _MOST_BYTES = 64, 1 << 30  # ahead, for batches that span many windows
_SPARE_PIECES = 2
_EMPTY_CHUNKS = 256  # in a row, over more than a whole pass, after which an endless source counts as empty


class ChunkFailed(Exception):
    """A chunk that is needed could not be read or processed. Its argument is the error."""


@dataclass(eq=False)
class OpenChunks:
    """A rank's partition readers, with the work and the memory that they have in common."""

    reads: Reads = field(default_factory=Reads)
    # Chunks to process: those that the trainer waits for, and the rest.
    due: tuple[deque[Any], deque[Any]] = field(default_factory=lambda: (deque(), deque()))
    readers: dict[tuple[str, int], PartitionReader] = field(default_factory=dict)  # by source and partition
    held_bytes: int = 0
    largest_chunk: int = 1  # in bytes
    most_bytes: float = math.inf  # past this, no window is loaded before it is needed
    least_ahead: int = 0  # windows beyond the present one
    samples_ahead: float = 0.0  # of one partition

    def issue_again(self) -> None:
        """For another pass: the tasks that were under way have been dropped."""
        self.reads.issue_again()
        owed = [chunk for reader in self.readers.values() for chunk in reader.coming_chunks()]
        self.due = deque(), deque(chunk for chunk in owed if chunk.result is None and chunk.error is None)
        held = [*owed, *(chunk for reader in self.readers.values() for chunk in set(reader.chunks))]
        self.held_bytes = sum(chunk.nbytes for chunk in held)


@dataclass(eq=False)
class Window:
    """Chunks whose samples are shuffled together."""

    hint: Hint  # without `start` and `size`, which need the samples
    chunks: list[Chunk] = field(default_factory=list)
    # Each track's first chunk here. It spares a resume the end of the piece before.
    firsts: dict[int, tuple[int, int]] = field(default_factory=dict)


class _TrackReader:
    """A track in one pass, from some point on."""

    def __init__(self, owner: PartitionReader, source: CutSource, pieces: Indices, rate: float) -> None:
        self._owner, self.source, self._pieces, self.rate = owner, source, pieces, rate
        self.feeds: deque[Feed] = deque()
        self._opened = self._taken = 0  # the next piece to open, and the chunks to pass over in it
        self.position = 0, 0  # as `take` left it, and so the same however far it has been read ahead

    def go_to(self, piece: int, taken: int) -> None:
        self._opened, self._taken = self.position = piece, taken

    @property
    def has_ended(self) -> bool:
        while self.feeds and self.feeds[0].is_finished:
            self.feeds.popleft()
        return not self.feeds and self._opened >= len(self._pieces)

    def start_in(self, span: int) -> int | None:
        """The chunks to pass over in a span that it has yet to open, or None if it has no such span."""
        places = np.flatnonzero(self._pieces[self._opened :, 0] == span)
        return (0 if places[0] else self._taken) if len(places) else None

    def want(self, count: int) -> None:
        """Have about that many chunks read. A remote track opens more pieces, which start to fetch."""
        place, spare = 0, _SPARE_PIECES if self.source.source.is_remote else 0
        while (count > 0 or spare) and (place < len(self.feeds) or self._open_piece()):
            feed, spare = self.feeds[place], spare - (count <= 0)
            feed.wanted = max(feed.wanted, feed.taken + count)
            self._owner.open.reads.want(feed)
            place, count = place + 1, count - feed.expected

    def take(self) -> Chunk | None:
        """None if it has ended, or if its next chunk has not been read yet."""
        while not self.has_ended:
            if not self.feeds:
                self._open_piece()
            elif chunk := self.feeds[0].take():
                self.position = self._opened - len(self.feeds), self.feeds[0].taken
                return chunk
            else:
                return None
        self.position = len(self._pieces), 0
        return None

    def _open_piece(self) -> bool:
        if self._opened >= len(self._pieces):
            return False
        piece = Piece(*self._pieces[self._opened].tolist())
        self.feeds.append(self._owner.feed(self.source, piece, self._taken))
        self._opened, self._taken = self._opened + 1, 0
        return True


class PartitionReader:
    """Makes the windows of one partition of one source, or of all the sources of a finite stream.

    Args:
        name: The source's, or `ALL_SOURCES`.
        sources: What it reads.
        partition: Its number.
        hint: Where it starts.
        only_pass: The one pass of a finite stream.
        open_chunks: The rank's.
    """

    def __init__(
        self,
        name: str,
        sources: list[CutSource],
        partition: int,
        hint: Hint | None,
        only_pass: int | None,
        open_chunks: OpenChunks,
    ) -> None:
        self.name, self._sources, self.partition, self.open = name, sources, partition, open_chunks
        self._is_endless, self._expected = only_pass is None, hint
        self.is_started = False
        # The present window: its first index, its length, and the chunk and the number of each sample.
        self.start, self.size = hint.start if hint else 0, 0
        self.chunks: list[Chunk] = []
        self.numbers: list[int] = []
        self.hint: Hint | None = None
        self.length: int | None = self.start if hint and not hint.size else None  # once it has ended
        self.bad: list[BadSample] = []  # records of the windows that have been reached
        self.mismatch: StateMismatch | None = None  # the first window is not as the hint has it
        self._present: Window | None = None
        self._windows: deque[Window] = deque()  # after the present one
        self._building: Window | None = None
        self._owed: list[int] = []  # the chunks that `_building` still needs from each track
        self._given: dict[tuple[str, int, int], Feed] = {}  # by another partition, which shares the span
        self._usual_size, self._empty_chunks = 0.0, 0  # the first is a fading maximum
        self._pass = self._last_full_pass = hint.source_pass if hint else only_pass or 0
        self._number = hint.window if hint else 0
        self._tracks: list[_TrackReader] = []
        self._phases: list[float] = []
        self._lengths: list[int] = []  # of the tracks, in chunks: a guess

    def prepare(self, *, reads_ahead: bool = True) -> None:
        """Before it is read. Partitions that may share spans must all be prepared before any is filled."""
        self.is_started, self._reads_ahead = True, reads_ahead
        if self.length is None:
            self._deal()
            for track, position in zip(
                self._tracks, self._expected.tracks if self._expected else (), strict=False
            ):
                track.go_to(*position)

    def reach(self, index: int) -> bool:
        """Make the present window the one with that sample. False if that must wait, or it has ended."""
        while index >= self.start + self.size and self.length is None:
            self._leave_window()
            self.fill()
            if not self._windows:
                if self._building is None:
                    self.length, self.hint = self.start, Hint(self.start, 0, self._pass, 0, ())
                return False
            chunks = self._windows[0].chunks
            for chunk in chunks:
                if chunk.error is not None:
                    raise ChunkFailed(chunk.error)
                if chunk.result is None:
                    return False
            self._enter_window(self._windows.popleft(), index)
        self.fill()
        return self.length is None

    def fill(self) -> None:
        """Have as many windows read and processed as are wanted."""
        limits, wanted = self.open, self._present is None
        if self.length is not None:
            return
        ahead = limits.least_ahead if self._reads_ahead and limits.held_bytes < limits.most_bytes else 0
        if ahead and self._usual_size:
            window_bytes = limits.largest_chunk * TRACKS * len(limits.readers)
            fitting = int(min(limits.most_bytes, _MOST_BYTES) / window_bytes)
            ahead = max(
                ahead, min(math.ceil(limits.samples_ahead / self._usual_size), fitting, _MOST_WINDOWS)
            )
        while (missing := wanted + ahead - len(self._windows)) > 0 and (
            self._building or self._begin_window()
        ):
            if not self._build(missing):
                break

    def close(self) -> None:
        """Let go of its samples, and of its share of any reader."""
        self._leave_window()
        for feed in [*self._given.values(), *(feed for track in self._tracks for feed in track.feeds)]:
            feed.length = feed.taken + len(feed.chunks) if feed.lacks <= 0 else feed.length
        self.length = self.start

    def coming_chunks(self) -> list[Chunk]:
        """Those of the windows after the present one."""
        return [chunk for window in (*self._windows, self._building) if window for chunk in window.chunks]

    def feed(self, source: CutSource, piece: Piece, taken: int) -> Feed:
        """The feed of a piece in the pass that is being built, with a reader for all that share its span."""
        key = (source.name, self._pass, piece.span)
        if given := self._given.pop(key, None):
            return given
        feeds = [Feed(source, self._pass, piece, taken, self)]
        if feeds[0].is_read_apart and not feeds[0].is_finished:
            for partition, theirs in piece.sharers(self.partition, source.partitions):
                if other := self.open.readers.get((self.name, partition)):
                    feeds += other.join(source, self._pass, theirs)
            self.open.reads.open(feeds, is_remote=source.source.is_remote)
        return feeds[0]

    def join(self, source: CutSource, source_pass: int, piece: Piece) -> list[Feed]:
        """Another partition opens a span that this one shares. Returns its feed, if it will soon need one."""
        key, starts = (source.name, source_pass, piece.span), [0] if source_pass == self._pass + 1 else []
        if source_pass == self._pass:
            found = (track.start_in(piece.span) for track in self._tracks if track.source is source)
            starts = [start for start in found if start is not None]
        if not starts or key in self._given:
            return []
        return [self._given.setdefault(key, Feed(source, source_pass, piece, starts[0], self))]

    def _deal(self) -> None:
        dealt = [(source, source.tracks(self._pass, self.partition)) for source in self._sources]
        chunks = [list(map(source.chunks_in, tracks)) for source, tracks in dealt]
        most = max(1, *map(sum, chunks))
        self._tracks = [  # a smaller source is read more slowly, so that all end together
            _TrackReader(self, source, pieces, rate * max(1, sum(counts)) / most)
            for (source, tracks), counts in zip(dealt, chunks, strict=True)
            for pieces, rate in tracks
        ]
        self._lengths = [count for counts in chunks for count in counts]
        self._phases = (
            uniform(len(self._tracks), self._pass, self.partition).tolist() if any(self._lengths) else []
        )

    def _begin_window(self) -> bool:
        """False at the end of a finite pass."""
        while all(track.has_ended for track in self._tracks):
            if not self._is_endless:
                return False
            self._pass, self._number = self._pass + 1, 0
            self._deal()
        number = self._number
        rates = [(track.rate, phase) for track, phase in zip(self._tracks, self._phases, strict=True)]
        before, after = (
            [int(count * rate + phase) for rate, phase in rates] for count in (number, number + 1)
        )
        # A last window of a chunk or two would mix badly, so the one before takes those too.
        if (
            sum(max(0, length - done) for length, done in zip(self._lengths, after, strict=True)) < TRACKS
            and self._sources[0].key is not None
        ):
            after = list(map(max, after, self._lengths))
        self._owed = list(map(sub, after, before))
        self._building, self._number = Window(Hint(0, 0, self._pass, number, ())), number + 1
        return True

    def _build(self, windows: int) -> bool:
        """True if the window under construction has all its chunks. `windows` are wanted, with that one."""
        window, owed, is_complete = self._building, self._owed, True
        assert window is not None
        for place, track in enumerate(self._tracks):
            # Only after the tracks before it, so that the chunks' order does not depend on timing.
            while is_complete and owed[place] and (chunk := track.take()):
                window.chunks.append(chunk)
                window.firsts.setdefault(place, (track.position[0], track.position[1] - 1))
                owed[place] -= 1
                if chunk.error is None:
                    self.open.due[bool(self._windows or self._present)].append(chunk)
            if not track.has_ended:
                is_complete &= not owed[place]
                track.want(owed[place] + math.ceil((windows - 1) * track.rate))
        if is_complete:
            self._building = None
            tracks = tuple(window.firsts.get(place, each.position) for place, each in enumerate(self._tracks))
            window.hint = window.hint._replace(tracks=tracks)
            if window.chunks:
                self._windows.append(window)
        return is_complete

    def _leave_window(self) -> None:
        if self._present:
            self.open.held_bytes -= sum(chunk.nbytes for chunk in self._present.chunks)
            self.start, self.size, self.chunks, self._present = self.start + self.size, 0, [], None

    def _enter_window(self, window: Window, index: int) -> None:
        lengths = [chunk.result.length for chunk in window.chunks]
        self._present, self.size = window, sum(lengths)
        self._usual_size = max(0.9 * self._usual_size, self.size) if self.size else self._usual_size
        expected, self._expected, hint = self._expected, None, window.hint
        if expected and expected.size != self.size:
            self.mismatch = StateMismatch(
                f"The stream gave {self.size} samples where it had given {expected.size}, so it cannot go on "
                "from the saved state. The files or `process` have changed, or `process` keeps something "
                "between calls or draws from a generator that Stoker cannot seed."
            )
        self._check_not_empty(window)
        if index <= self.start:  # or else they were reported before the resume
            self.bad += [bad for chunk in window.chunks for bad in chunk.result.bad]
        if index >= self.start + self.size:
            return
        self.hint, order = hint._replace(start=self.start, size=self.size), np.arange(self.size)
        if (key := self._sources[0].key) is not None:
            order = uniform(self.size, fold_key(key, hint.source_pass), self.partition, hint.window).argsort()
        places = np.repeat(np.arange(len(lengths)), lengths)[order]
        self.chunks = list(map(window.chunks.__getitem__, places.tolist()))
        self.numbers = (order - np.cumsum([0, *lengths])[places]).tolist()

    def _check_not_empty(self, window: Window) -> None:
        if self.size:
            self._empty_chunks, self._last_full_pass = 0, window.hint.source_pass
        else:
            self._empty_chunks += len(window.chunks)
        if self._empty_chunks >= _EMPTY_CHUNKS and window.hint.source_pass > self._last_full_pass + 1:
            raise empty_source(self.name)


def empty_source(name: str) -> StokerError:
    return StokerError(
        f"Source {name!r} gives no samples, so it cannot have its weight. It is empty, `process` drops all "
        "of its records, or each chunk is too small for one sample: see chunk_bytes."
    )
