"""How the ranks agree on the steps of one pass.

Each rank says how many batches it is sure to have, which with workers is several more than it has delivered.
A thread does that, and reads the others' answers, while the trainer works. The trainer makes the same calls
itself only when it needs an answer that has not come. A step costs each rank a few calls of the store at
most, and the keys of past steps are deleted.
"""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from stoker.errors import StokerError
from stoker.interrupts import Bell
from stoker.loader.uneven.board import Board, Patience
from stoker.loader.uneven.group import silence
from stoker.resources import DROP_SECONDS, join, start_thread

_MOST_AHEAD = 16  # steps that are promised at once
_MOST_UNREAD = 8  # keys that a rank leaves for its thread to delete
_TICK_SECONDS = 0.025  # between the thread's own looks at the store
_STALE_SECONDS = 0.1  # after which the trainer itself looks whether a rank has left
_QUICK_SECONDS = 0.001  # for which a wait expects its answer, and looks for nothing else
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 1.0  # of the thread, while it expects an answer

# The value of the key "end" is the pass's number of steps, and one of these or an error's text.
_RAN_OUT, _LEFT = "ran out", "left"
_END = "end"


class Agreement(ABC):
    """This rank's part in one pass. Every rank has to call `leave` in the end.

    Attributes:
        is_waiting: The trainer is between two polls, so after an interrupt it can ask again.
    """

    def __init__(self, board: Board) -> None:
        self._board = board
        self._step = 0  # the latest that the trainer has asked for
        self._owned = self._promised = 0  # this rank's batches: that it is sure of, and that it has announced
        self._end: tuple[int, str] | None = None
        self._looked_at = time.monotonic()  # for the end
        self._lock = threading.RLock()  # around all calls of the store
        self._bell = Bell()
        self._thread: threading.Thread | None = None
        self._needs_ring = False  # the thread has found the trainer idle, and no longer ticks
        self.is_waiting = self.has_left = False

    @abstractmethod
    def admits(self, step: int, owned: int) -> bool:
        """Whether the trainer gets this step. This rank is sure of `owned` batches."""

    @abstractmethod
    def goes_on_without(self, step: int) -> bool:
        """This rank has no batch for the step. True if it has to pad."""

    @abstractmethod
    def _exchange(self) -> None:
        """Say what is new here, and read what the others have said."""

    @abstractmethod
    def _expects_answer(self) -> bool:
        """The next step needs one, which may come at any moment."""

    @abstractmethod
    def _is_urgent(self) -> bool:
        """Some rank would have to wait if the thread did nothing until its next tick."""

    @abstractmethod
    def _say_left(self, steps: int) -> None: ...

    @abstractmethod
    def _keys(self) -> list[str]:
        """All that may exist once every rank has left."""

    def _tidy(self) -> None:  # noqa: B027
        """Delete keys that nobody reads any more."""

    @property
    def has_run_out(self) -> bool:
        """The pass ends for lack of batches, and not because a rank has left its loop."""
        return self._end is not None and self._end[1] == _RAN_OUT

    def failure(self, text: str) -> StokerError:
        """An error to raise, which the other ranks raise too."""
        with self._lock, suppress(RuntimeError):
            if not self.has_left:
                self._end_at(0, text)
        return StokerError(text)

    def leave(self, steps: int) -> None:
        """From any thread, and as often as it likes: this rank's trainer has had that many and is done."""
        with self._lock, suppress(RuntimeError):  # the store went with a rank that failed
            if not self.has_left:
                self.has_left = True
                self._say_left(steps)
                self._tidy()
                self._board.close([*self._keys(), _END])
        self._bell.ring()
        if self._thread:
            join(self._thread, DROP_SECONDS)

    def _check_promise(self, owned: int) -> None:
        if owned < self._promised:
            raise self.failure(
                "With uneven=, a rank has fewer batches than it had told the others. That happens if the "
                "batch size grows just before the end of an epoch: change it between epochs."
            )

    def _wait(self, is_known: Callable[[], bool]) -> None:
        """Until that holds, or the end is known. Then the thread goes on with the next steps."""
        try:
            if time.monotonic() - self._looked_at > _STALE_SECONDS:
                self._poll(self._look_for_end)
            if not (self._end or is_known()):
                self._poll_until(is_known)
        except StokerError:
            raise
        except RuntimeError as error:
            raise StokerError(
                f"With uneven=, the process group's store cannot be reached. Its rank may have died: {error}"
            ) from error
        if self._end and self._end[1] not in (_RAN_OUT, _LEFT):
            raise StokerError(self._end[1])
        if not (self._end or self.has_left):
            self._thread = self._thread or start_thread("uneven", self._serve)
            if self._needs_ring or self._is_urgent():
                self._bell.ring()

    def _poll_until(self, is_known: Callable[[], bool]) -> None:
        patience, started = Patience(self._board.ranks, self._board.timeout), time.monotonic()
        while True:
            self._poll(self._exchange)
            if not is_known() and time.monotonic() - started > _QUICK_SECONDS:
                self._poll(self._look_for_end)
            if self._end or self.has_left or is_known():
                return
            self.is_waiting = True
            is_in_time = patience.pause()
            self.is_waiting = False
            if not is_in_time:
                raise self.failure(silence(self._board))

    def _poll(self, call: Callable[[], None]) -> None:
        with self._lock:
            if not (self.has_left or self._end):
                call()

    def _serve(self) -> None:
        """Between quick steps the thread wakes itself, since waking it would cost the trainer time."""
        pause, served = _FIRST_PAUSE, 0
        with suppress(RuntimeError):  # the trainer meets it too, if it still needs the store
            while not (self.has_left or self._end):
                is_new, served = self._step != served, self._step
                self._poll(self._exchange)
                self._poll(self._tidy)
                if is_new and time.monotonic() - self._looked_at > _TICK_SECONDS:
                    self._poll(self._look_for_end)
                pause = _FIRST_PAUSE if is_new else min(2 * pause, _LONGEST_PAUSE)
                self._needs_ring = not is_new  # before the step is read again, so that none is missed
                if self._expects_answer():
                    self._bell.wait(pause)
                elif is_new or self._step == served:
                    self._bell.wait(_TICK_SECONDS if is_new else None)

    def _look_for_end(self) -> None:
        self._looked_at = time.monotonic()
        if self._board.has(_END):
            self._note_end(self._board.read(_END))

    def _end_at(self, steps: int, reason: str) -> None:
        """Unless another rank has ended the pass first."""
        self._note_end(self._board.write_once(_END, f"{steps} {reason}"))

    def _note_end(self, value: str) -> None:
        steps, _, reason = value.partition(" ")
        self._end = int(steps or 0), reason or _LEFT


class Shortest(Agreement):
    """For "drop": a step is taken if every rank has a batch for it.

    The ranks go through rounds. In each, every rank offers a power of two of further steps, and the lowest
    offer holds. An offer adds 1 to that power's digit of one number, so the last rank reads the outcome from
    the sum that it gets back.
    """

    def __init__(self, board: Board) -> None:
        super().__init__(board)
        self._agreed = self._round = 0
        self._offer = 0  # this rank's in this round, once it is made
        self._bits = board.ranks.bit_length()  # of a digit
        self._digits = min(_MOST_AHEAD.bit_length(), 63 // self._bits)
        self._unread: list[str] = []

    def admits(self, step: int, owned: int) -> bool:
        self._step, self._owned = step, owned
        self._wait(lambda: step <= self._agreed)
        # A rank ends the pass after a step that it has taken, so all before that one were agreed.
        return not self.has_left and step <= (self._end[0] if self._end else self._agreed)

    def goes_on_without(self, step: int) -> bool:
        self._check_promise(step - 1)
        with suppress(RuntimeError):
            self._poll(lambda: self._end_at(step - 1, _RAN_OUT))
        return False

    def _exchange(self) -> None:
        board = self._board
        if self._offer and board.has(key := f"outcome/{self._round}"):
            self._end_round(1 if self._offer == 1 else int(board.read(key) or 0))
        spare = self._owned - self._agreed
        if self._offer or spare <= 0 or self._agreed - self._step >= _MOST_AHEAD // 2:
            return
        digit = min(spare.bit_length(), self._digits) - 1
        self._offer = 1 << digit
        self._promised = self._agreed + self._offer
        total = board.add(f"offers/{self._round}", 1 << digit * self._bits)
        counts = [(total >> each * self._bits) % (1 << self._bits) for each in range(self._digits)]
        if sum(counts) == board.ranks:
            lowest = next(1 << each for each, count in enumerate(counts) if count)
            board.write(f"outcome/{self._round}", lowest)
            self._unread += [f"offers/{self._round}", f"outcome/{self._round - 1}"]
            self._end_round(lowest)
            if len(self._unread) > _MOST_UNREAD:  # the steps are quicker than the thread
                self._tidy()

    def _end_round(self, steps: int) -> None:
        self._agreed, self._round, self._offer = self._agreed + steps, self._round + 1, 0

    def _expects_answer(self) -> bool:
        return self._agreed <= self._step + 1 and self._owned > self._agreed

    def _is_urgent(self) -> bool:
        return self._agreed < self._step + _MOST_AHEAD // 4 and self._owned > self._agreed

    def _tidy(self) -> None:
        unread, self._unread = self._unread, []
        self._board.delete(unread)

    def _say_left(self, steps: int) -> None:
        if not self._end:
            self._end_at(steps, _LEFT)

    def _keys(self) -> list[str]:
        now = self._round  # no rank is more than one round further
        return [f"offers/{now}", f"offers/{now + 1}", f"outcome/{now - 1}", f"outcome/{now}"]


class Longest(Agreement):
    """For "pad": a step is taken if any rank has a batch for it.

    A rank with a batch waits for nobody, except at the first step. There all make sure that each has a batch
    to give, since the others would otherwise wait in their collective for a rank that has raised.
    """

    def __init__(self, board: Board) -> None:
        super().__init__(board)
        self._longest: int | None = None  # the most that any rank has promised
        self._has_ended = False
        self._is_padded = False  # some rank has ended, and so waits for the others' promises
        self._is_ready = self._are_all_ready = False

    def admits(self, step: int, owned: int) -> bool:
        self._step, self._owned = step, owned
        self._wait(lambda: self._are_all_ready)
        return not self.has_left

    def goes_on_without(self, step: int) -> bool:
        if not self._has_ended:
            self._check_promise(step - 1)
            with suppress(RuntimeError):  # the wait reports it
                self._poll(lambda: self._say_ended(step - 1))
        self._wait(lambda: step <= (self._longest or 0))
        return not self.has_left and step <= (self._end[0] if self._end else self._longest or 0)

    def _exchange(self) -> None:
        board, longest = self._board, self._longest or 0
        if longest < self._step + _MOST_AHEAD // 2:
            if self._owned > longest:
                self._promised = min(self._owned, self._step + _MOST_AHEAD)
                self._longest = board.raise_to("longest", self._promised, self._longest)
            elif self._has_ended and (value := board.read("longest")):
                self._longest = int(value)
        if self._step and not self._are_all_ready:
            self._say_ready()
            self._are_all_ready = board.has("all ready")

    def _expects_answer(self) -> bool:
        return self._has_ended and (self._longest or 0) <= self._step

    def _is_urgent(self) -> bool:
        return self._is_padded and (self._longest or 0) < self._step + _MOST_AHEAD // 4

    def _look_for_end(self) -> None:
        self._is_padded = self._is_padded or self._board.has("final")
        super()._look_for_end()

    def _say_ready(self) -> None:
        if not self._is_ready:
            self._is_ready = True
            if self._board.is_last_at("ready"):
                self._board.write("all ready")

    def _say_ended(self, steps: int) -> None:
        """The promises of a rank that left its loop do not count, so the final numbers have their own key."""
        board, self._has_ended, self._is_padded = self._board, True, True
        board.raise_to("final", steps)
        if steps > (self._longest or 0):
            self._longest = board.raise_to("longest", steps, self._longest)
        if board.is_last_at("ended"):
            self._end_at(int(board.read("final") or 0), _RAN_OUT)

    def _say_left(self, steps: int) -> None:
        if not self._end:
            self._say_ready()
            if not self._has_ended:
                self._say_ended(steps)

    def _keys(self) -> list[str]:
        return ["longest", "final", "ready", "all ready", "ended"]
