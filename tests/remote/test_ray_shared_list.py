"""A `SharedList` goes to Ray's workers by value."""

import collections

import pytest

import stoker

pytestmark = pytest.mark.foreign_resources


def test_workers_read_its_items_and_their_local_class(warm):
    record = collections.namedtuple("Record", "path label")
    items = [record(f"cats/{number}.jpg", number) for number in range(500)]
    with stoker.DataLoader(
        stoker.SharedList(items), 100, num_workers=1, executor=warm, collate_fn=list
    ) as loader:
        read = [item for batch in loader for item in batch]
    assert (read, type(read[0])) == (items, record)
