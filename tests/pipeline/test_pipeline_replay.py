"""What a resume makes again is the same, or the resume is refused."""

import itertools
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pipeline_parts import Cursor, Packer, Shuffle, resumed, run_with_states, stored

import stoker
from stoker import Pipeline, StateMismatch

DRAWS = {
    "python": lambda: random.randrange(10**6),
    "numpy": lambda: int(np.random.randint(10**6)),
    "torch": lambda: int(torch.randint(10**6, ())),
}
SEEDS = {"python": random.seed, "numpy": np.random.seed, "torch": torch.manual_seed}


class Twice(Packer):
    def push(self, number):
        return [number, number + 1]


# Each gives an item that depends on one before it, which a resume after one item makes again.
HOLDERS = {
    "unbatch": lambda p: p.batch(3).unbatch(),
    "window": lambda p: p.window(3),
    "apply": lambda p: p.apply(Twice()),
}


def rng_states():
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), key.tolist(), position, torch.get_rng_state().tolist()


def resumes_at_every_step(build):
    items, states = run_with_states(build())
    for received, state in enumerate(states[1:], 1):
        assert list(resumed(build, state)) == items[received:]
    return items


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_an_inline_map_may_draw_from_the_global_generators(hold, draw, seed):
    before = rng_states()
    items = resumes_at_every_step(lambda: hold(Pipeline(range(5), seed).map(lambda _: draw())))
    assert len(set(map(str, items))) == len(items)
    assert (rng_states() == before) == (seed is not None)


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_pipeline_that_is_built_for_each_epoch_gets_other_draws(draw):
    first, second = (list(Pipeline(range(4)).map(lambda _: draw()).window(2)) for _ in range(2))
    assert first != second


def test_the_seed_and_the_epoch_fix_those_draws():
    first, second = (Pipeline(range(4), 0).map(lambda _: [random.random()] * 2).unbatch() for _ in range(2))
    assert list(first) == list(second) != list(first)


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_without_a_seed_the_generator_that_is_drawn_from_fixes_them(hold, name):
    def build(seed):
        for other, set_seed in SEEDS.items():
            set_seed(seed if other == name else int.from_bytes(os.urandom(4), "little"))
        return hold(Pipeline(range(5)).map(lambda _: DRAWS[name]()))

    pipeline = build(0)
    first, between, second = list(pipeline), stored(pipeline), list(pipeline)
    assert first == list(build(0)) != list(build(1))
    assert first != second == list(resumed(lambda: build(1), between))


def test_a_function_that_first_draws_late():
    def read(shard):
        return random.sample(range(9 * shard, 9 * shard + 9), 9) if shard in (2, 4) else [9 * shard]

    def build():
        return Pipeline(range(6)).map(read).unbatch()

    items, states = run_with_states(build())
    for received, state in enumerate(states):
        random.random()
        rest = list(resumed(build, state))
        assert rest == items[received:] if received > 2 else sorted(rest) == sorted(items[received:])


def test_a_generator_and_a_dataset_may_draw_too():
    class Shards:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return random.sample(range(100), 4)

    def rows(_):
        yield from (random.random() for _ in range(3))

    resumes_at_every_step(lambda: Pipeline(Shards()).unbatch().map(rows).unbatch())


@pytest.mark.parametrize("add", [lambda p, fn: p.map(fn, 2), lambda p, fn: p.map(fn).prefetch()])
@pytest.mark.parametrize("hold", [*HOLDERS.values(), lambda p: p.map_batches(list, 3)])
def test_items_that_come_out_differently_are_refused(hold, add):
    def build():
        return hold(add(Pipeline(range(6)), lambda _: random.random()))

    items, states = run_with_states(build())
    with pytest.raises(StateMismatch, match="made again"):
        list(resumed(build, states[1]))
    lenient = build()
    lenient.load_state_dict(states[1], strict=False)
    with pytest.warns(UserWarning, match="made again"):
        assert len(list(lenient)) == len(items) - 1


@pytest.mark.parametrize(
    "make", [lambda n: SimpleNamespace(id=n), lambda n: dict.fromkeys("abcd") | {"e": n}]
)
def test_a_replayed_source_is_checked_whatever_its_items_are(make):
    state = run_with_states(Pipeline(map(make, [0, 1, 2])))[1][2]
    with pytest.raises(StateMismatch, match="replay"):
        list(resumed(lambda: Pipeline(map(make, [1, 0, 2])), state))


ROWS = [f"{number:04}" * 1000 for number in range(70)]


def test_a_large_stage_is_copied_rarely_and_resumes_exactly():
    stage = Shuffle(40)
    assert len(list(Pipeline(ROWS, 0).apply(stage))) == 70
    assert stage.saves <= 4
    resumes_at_every_step(lambda: Pipeline(ROWS, 0).apply(Shuffle(40)).prefetch())
    resumes_at_every_step(lambda: Pipeline(ROWS).apply(Shuffle(40, random.randrange)))


@pytest.mark.parametrize("stage", [lambda: Shuffle(40), lambda: Shuffle(40, random.randrange)])
def test_a_large_stage_needs_nothing_repeatable_on_threads(stage):
    def build():
        noisy = Pipeline(ROWS).map(lambda row: row + str(random.random()), 2)
        return noisy.apply(stage()).map(lambda row: int(row[:4])).prefetch()

    items, states = run_with_states(build())
    for received in (1, 2, 9, 25):
        assert sorted(items[:received] + list(resumed(build, states[received]))) == list(range(70))


def test_a_large_stage_with_randomness_outside_its_state_is_refused():
    def build():
        return Pipeline(ROWS).apply(Shuffle(40, random.SystemRandom().randrange))

    pipeline = build()
    list(itertools.islice(pipeline, 10))
    with pytest.raises(StateMismatch, match="made again"):
        list(resumed(build, stored(pipeline)))
    assert sorted(pipeline) == ROWS


class Large(Cursor):
    def __init__(self, noise=int):
        super().__init__(30)
        self.state["padding"], self.noise, self.saves = "-" * 100_000, noise, 0

    def __iter__(self):
        return ([number, self.noise()] for number in super().__iter__())

    def state_dict(self):
        self.saves += 1
        return self.state


def test_a_large_source_is_copied_rarely():
    source = Large()
    assert len(list(Pipeline(source))) == 30
    assert source.saves <= 4
    resumes_at_every_step(lambda: stoker.prefetch(Large()))
    state = run_with_states(Pipeline(Large(random.random)))[1][5]
    assert [number for number, _ in resumed(lambda: Pipeline(Large(random.random)), state)] == [*range(5, 30)]
    state = run_with_states(Pipeline(Large(lambda: os.urandom(8).hex())))[1][5]
    with pytest.raises(StateMismatch, match="replay"):
        list(resumed(lambda: Pipeline(Large()), state))


@pytest.mark.parametrize("wrap", [lambda loader: loader, stoker.prefetch])
@pytest.mark.parametrize("hold", [*HOLDERS.values(), lambda p: p.filter(bool), None])
def test_another_shard_is_refused_where_a_stage_holds_items(hold, wrap):
    def build(replicas):
        sampler = stoker.DistributedSampler(range(24), replicas, 0, shuffle=False)
        pipeline = Pipeline(wrap(stoker.DataLoader(range(24), None, sampler=sampler, seed=0)))
        return hold(pipeline) if hold else pipeline.map(int)

    state = run_with_states(build(4))[1][2]
    if hold:
        with pytest.raises(StateMismatch, match="shard"):
            build(2).load_state_dict(state)
    else:
        assert list(resumed(lambda: build(2), state)) == list(range(8, 24, 2))
