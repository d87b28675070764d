"""`stoker.Stream` on Ray."""

import os
import signal
from functools import partial
from itertools import islice

import pytest

import stoker
from remote.parts import ON_RAY
from support.matrix import sampled
from support.streams import FORMATS, corpus, ids, loader, noisy, uneven_ids
from support.torch_oracle import assert_same

pytestmark = ON_RAY


@sampled(kind=FORMATS, weights=[None, {"data": 1}])
def test_the_batches_are_the_local_ones_across_a_resume(warm, tmp_path, kind, weights):
    make = partial(
        stoker.Stream, corpus(tmp_path, kind, [300, 90]), uneven_ids, transform=noisy, weights=weights
    )
    with loader(make(), num_workers=2, executor=warm) as first:
        found, state = list(islice(first, 30)), first.state_dict()
    with loader(make(), num_workers=2, executor=warm) as resumed:
        resumed.load_state_dict(state)
        found += islice(resumed, 90)
    assert found == list(islice(loader(make()), 120))


def test_packed_rows(warm, tmp_path):
    def process(records):
        return stoker.pack([range(number) for number in ids(records)], 600, separator=0)

    stream = stoker.Stream(corpus(tmp_path, "parquet", [400]), process)
    assert_same(
        list(stoker.DataLoader(stream, 4, num_workers=2, executor=warm)), list(stoker.DataLoader(stream, 4))
    )


@pytest.mark.timeout(240)
def test_auto_and_an_actor_that_dies(cluster, tmp_path):
    def process(records):
        if 200 in ids(records) and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return ids(records)

    source = corpus(tmp_path / "data", "jsonl.gz", [400])
    with loader(stoker.Stream(source, process), num_workers="auto", executor=cluster) as batches:
        assert list(batches) == list(loader(stoker.Stream(source, ids)))
        assert batches.stats().restarts == 1
