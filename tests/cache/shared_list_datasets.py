"""What the tests of `SharedList` run in other processes. It imports no torch, so that those start quickly."""

from pathlib import Path

import numpy as np

from stoker.cache.shared_list import SharedList


def file_behind(shared):
    """The inode of the shared mapping from which this process reads it."""
    address = np.frombuffer(shared._view, np.uint8).ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, rights, _, _, inode = line.split()[:5]
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= address < end and rights.endswith("s"):
            return inode
    raise AssertionError("it is in private memory")


class Whereabouts:
    """The last item of each list, and where it was read from."""

    def __init__(self, lists):
        self.lists = lists

    def __len__(self):
        return len(self.lists)

    def __getitem__(self, index):
        return self.lists[index][-1], file_behind(self.lists[index])


def echo(shared, sender):
    sender.send(SharedList(reversed(shared)))
