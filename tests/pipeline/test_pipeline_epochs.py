"""An epoch reaches a loader's samplers, whichever way it is set, and survives a resume."""

import warnings

import pytest
from pipeline_parts import resumed, run_with_states, stored
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import stoker

DATA = list(range(12))


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


class Hidden:
    """A batch sampler that does not show its epoch."""

    def __init__(self, sampler):
        self.set_order, self.batches = sampler.set_epoch, BatchSampler(sampler, 4, False)

    def set_epoch(self, epoch):
        self.set_order(epoch)

    def __iter__(self):
        return iter(self.batches)


SOURCES = {
    "torch's": lambda s: DataLoader(DATA, 4, sampler=s, collate_fn=list),
    "workers": lambda s: DataLoader(DATA, 4, sampler=s, collate_fn=list, num_workers=1),
    "batch sampler": lambda s: DataLoader(DATA, batch_sampler=BatchSampler(s, 4, False), collate_fn=list),
    "own batch sampler": lambda s: DataLoader(DATA, batch_sampler=Hidden(s), collate_fn=list),
    "bare batch sampler": lambda s: BatchSampler(s, 4, False),
    "wrapper": lambda s: Wrapper(Wrapper(DataLoader(DATA, 4, sampler=s, collate_fn=list))),
    "Stoker's": lambda s: stoker.DataLoader(DATA, 4, sampler=s, collate_fn=list),
    "wrapped Stoker's": lambda s: Wrapper(stoker.DataLoader(DATA, 4, sampler=s, collate_fn=list)),
}
each_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
each_way = pytest.mark.parametrize("way", ["sampler", "pipeline"])
pytestmark = pytest.mark.foreign_resources


def order(epoch):
    sampler = DistributedSampler(DATA, 1, 0)
    sampler.set_epoch(epoch)
    return list(BatchSampler(sampler, 4, False))


def build(source, way):
    sampler = DistributedSampler(DATA, 1, 0)
    pipeline = stoker.prefetch(source(sampler))
    return pipeline, (sampler if way == "sampler" else pipeline).set_epoch


@each_source
@each_way
def test_the_first_pass_and_a_resume_have_the_epoch_that_was_set(source, way):
    pipeline, set_epoch = build(source, way)
    set_epoch(3)
    assert list(pipeline) == order(3)
    set_epoch(4)
    items, states = run_with_states(pipeline)
    assert items == order(4)
    between = stored(pipeline)
    for state, rest, is_set in ((states[1], items[1:], True), (states[2], items[2:], False)):
        pipeline, set_epoch = build(source, way)
        pipeline.load_state_dict(state)
        if is_set:
            set_epoch(4)
        assert list(pipeline) == rest
        set_epoch(5)
        assert list(pipeline) == order(5)
    for state in (between, states[3]):
        pipeline, set_epoch = build(source, way)
        pipeline.load_state_dict(state)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*discards the rest")  # a wrapper has no length
            set_epoch(5)
            assert list(pipeline) == order(5)


@each_way
def test_the_next_epoch_may_be_set_before_the_load(way):
    pipeline, set_epoch = build(SOURCES["torch's"], way)
    set_epoch(3)
    list(pipeline)
    state = stored(pipeline)
    pipeline, set_epoch = build(SOURCES["torch's"], way)
    set_epoch(4)
    pipeline.load_state_dict(state)
    assert list(pipeline) == order(4)


def test_another_epoch_on_the_sampler_discards_the_rest_aloud():
    pipeline, set_epoch = build(SOURCES["torch's"], "sampler")
    state = run_with_states(pipeline)[1][1]
    pipeline, set_epoch = build(SOURCES["torch's"], "sampler")
    pipeline.load_state_dict(state)
    set_epoch(2)
    with pytest.warns(UserWarning, match="discards the rest"):
        assert list(pipeline) == order(2)


@each_way
def test_a_generator_around_a_loader(way):
    def batches(sampler):
        yield from DataLoader(DATA, 4, sampler=sampler, collate_fn=list)

    pipeline, set_epoch = build(batches, way)
    set_epoch(3)
    items, states = run_with_states(pipeline)
    assert items == order(3)
    assert list(resumed(lambda: build(batches, way)[0], states[1])) == items[1:]
