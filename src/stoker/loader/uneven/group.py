"""A process group as its loaders use it: which keys each pass gets, and the one length of a loader."""

from __future__ import annotations

import itertools
import uuid
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch.distributed as dist

from stoker._compat import torch as torch_private
from stoker.checks import group_rank
from stoker.errors import StokerError
from stoker.loader.uneven.board import Board
from stoker.resources import Finalizer

_LINGER_SECONDS = 10.0
_LINGERED_BOARDS = 8
_NO_LENGTH = 1 << 62

_groups: weakref.WeakKeyDictionary[Any, RankGroup] = weakref.WeakKeyDictionary()


def must_agree(loader: Any) -> bool:
    """Whether a loader, or its `Config`, has other ranks to end with."""
    if loader.uneven not in ("drop", "pad"):
        return False
    if group_rank() is None:
        raise StokerError(
            f'uneven="{loader.uneven}" needs a process group, in which the ranks agree on where a pass ends. '
            'Call torch.distributed.init_process_group before iterating, or use uneven="keep".'
        )
    return dist.get_world_size(loader.process_group) > 1


def next_board(process_group: Any, owner: object) -> Board:
    """Keys for the next pass of a loader, for which `owner` stands. A group's first call waits for all."""
    process_group = dist.group.WORLD if process_group is None else process_group
    if process_group not in _groups:
        _groups[process_group] = RankGroup(process_group)
    return _groups[process_group].next_board(owner)


def silence(board: Board) -> str:
    return (
        f"With uneven=, this rank waited {board.timeout:g} seconds, the process group's time-out, and "
        "another was silent. It may be stuck or dead, or hold an iterator that it no longer reads. "
        "All ranks of the group must iterate the same loaders, equally often."
    )


def common_length(board: Board, length: int | None, *, is_longest: bool) -> int | None:
    """The longest or the shortest of all ranks' lengths. None if one of them has none."""
    sign = 1 if is_longest else -1
    try:
        board.raise_to("length", _NO_LENGTH if length is None else sign * length)
        if board.is_last_at("given"):
            board.write("known")
        if not board.wait_until(partial(board.has, "known")):
            raise StokerError(silence(board))
        highest = int(board.read("length"))
    finally:
        board.close(["length", "given", "known"])
    return None if highest == _NO_LENGTH else sign * highest


class RankGroup:
    """The store of one process group, and the loaders that use it. It lives as long as the group.

    The ranks' loaders are matched by the order of their first use, and a loader's passes by their count.
    """

    def __init__(self, process_group: Any) -> None:
        store, rank = torch_private.store_of(process_group), dist.get_rank(process_group)
        ranks, timeout = dist.get_world_size(process_group), torch_private.timeout_of(process_group)
        root = Board(_own_client(store), "stoker/uneven/", ranks, timeout)
        self._board = root.under(_ask_for_name(root, rank) if rank else _give_name(root))
        self._numbers = itertools.count()
        self._passes: weakref.WeakKeyDictionary[object, tuple[int, Iterator[int]]]
        self._passes = weakref.WeakKeyDictionary()
        self._recent: deque[Board] = deque(maxlen=_LINGERED_BOARDS)
        if dist.get_rank() == 0:
            self._finalizer = Finalizer(partial(_linger, self._recent, store))

    def next_board(self, owner: object) -> Board:
        if owner not in self._passes:
            self._passes[owner] = next(self._numbers), itertools.count()
        loader, passes = self._passes[owner]
        board = self._board.under(f"{loader}/{next(passes)}")
        self._recent.append(board)
        return board


def _own_client(store: Any) -> Any:
    """So that the trainer's blocking calls of the store hold up no agreement. Older torch has only one."""
    try:
        return store.clone()
    except (AttributeError, RuntimeError):
        return store


def _give_name(root: Board) -> str:
    """On the first rank: a new prefix, since torchrun keeps the store and its keys when it restarts a job.

    Any key may be such a leftover, so each answer repeats the random word that it was asked with.
    The name holds once all ranks have repeated it, which the deletion of the answers tells them.
    """
    name, answered = uuid.uuid4().hex, dict.fromkeys(range(1, root.ranks), "")

    def answer_all() -> bool:
        for rank, before in list(answered.items()):
            word = root.read(f"question/{rank}")
            if word == name:
                del answered[rank]
            elif word != before:
                root.write(f"answer/{rank}", f"{word} {name}")
                answered[rank] = word
        return not answered

    if not root.wait_until(answer_all):
        raise StokerError(silence(root))
    root.delete(f"{kind}/{rank}" for rank in range(1, root.ranks) for kind in ("question", "answer"))
    return name


def _ask_for_name(root: Board, rank: int) -> str:
    word, key = uuid.uuid4().hex, f"answer/{rank}"
    root.write(f"question/{rank}", word)
    if not root.wait_until(lambda: root.has(key) and root.read(key).startswith(word)):
        raise StokerError(silence(root))
    name = root.read(key).split()[1]
    root.write(f"question/{rank}", name)
    if not root.wait_until(lambda: not root.has(key)):
        raise StokerError(silence(root))
    return name


def _linger(boards: deque[Board], store: Any) -> None:
    """The store may run in this process, so it is kept until the others have seen their passes end."""
    with suppress(RuntimeError):  # it has gone already
        if boards:
            boards[-1].wait_until(lambda: not any(each.is_still_read for each in boards), _LINGER_SECONDS)
