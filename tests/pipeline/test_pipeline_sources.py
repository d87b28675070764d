"""Loaders and streaming datasets as sources, and states in torch's checkpoints."""

import io
import multiprocessing

import pytest
import torch
import torch.distributed.checkpoint as dcp
from pipeline_parts import Packer, resumed, run_with_states

import stoker
from stoker import Pipeline


def stokers(workers=0):
    return stoker.DataLoader(list(range(12)), 3, shuffle=True, seed=1, num_workers=workers, collate_fn=list)


def torchdatas():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(list(range(12)), 3, collate_fn=list)


def streaming():
    import datasets

    return datasets.Dataset.from_dict({"x": list(range(6))}).to_iterable_dataset(num_shards=2)


def shuffled_stream():
    return streaming().shuffle(seed=0, buffer_size=3)


@pytest.mark.foreign_resources
@pytest.mark.parametrize("source", [stokers, lambda: stokers(1), torchdatas, streaming, shuffled_stream])
def test_resume_at_every_step_and_between_epochs(source):
    def build():
        return stoker.prefetch(source())

    unbroken = build()
    unbroken.set_epoch(2)
    first, states = run_with_states(unbroken)
    between = unbroken.state_dict()
    second = list(unbroken)
    assert len(first) == len(second) >= 4
    for received, state in enumerate(states):
        with resumed(build, state) as pipeline:
            assert [list(pipeline), list(pipeline)] == [first[received:], second]
    assert list(resumed(build, between)) == second


def test_leaving_a_pass_stops_a_loaders_workers():
    pipeline = Pipeline(stokers(2)).unbatch().prefetch()
    iterator = iter(pipeline)
    next(iterator)
    assert iterator.close()
    assert not multiprocessing.active_children()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_checkpoints(tmp_path):
    def build():
        return Pipeline(range(20)).apply(Packer()).window(3)

    items, states = run_with_states(build())
    torch.save(states[4], file := io.BytesIO())
    file.seek(0)
    assert list(resumed(build, torch.load(file, weights_only=True))) == items[4:]
    dcp.save({"data": resumed(build, states[4])}, checkpoint_id=tmp_path)
    dcp.load({"data": (pipeline := build())}, checkpoint_id=tmp_path)
    assert list(pipeline) == items[4:]
