"""A second rank for `uneven="pad"`, played by a thread, where a test cannot start a process group."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist

from stoker.loader.uneven.agreement import Longest
from stoker.loader.uneven.board import Board


@contextmanager
def beside_a_rank_with(batches):
    """Each pass that is opened inside the block finds another rank with that many."""

    def play(agreement):
        agreement.admits(1, batches)
        agreement.leave(batches)

    def next_board(*_):
        board = Board(dist.HashStore(), "", 2, 60)
        pool.submit(play, Longest(board))
        return board

    with (
        ThreadPoolExecutor() as pool,
        mock.patch("stoker.loader.data_loader.must_agree", return_value=True),
        mock.patch("stoker.loader.uneven.group.next_board", next_board),
    ):
        yield
