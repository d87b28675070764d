"""Every chain gives what plain Python gives, and resumes at every step."""

import json
import random
import threading
from collections import UserList

import pytest
from pipeline_parts import (
    Cursor,
    OwnIterator,
    Packer,
    Stream,
    noisy,
    resumed,
    run_with_states,
    stored,
    with_group,
)

import stoker
from stoker import Pipeline, StateMismatch, StokerError

SOURCES = [range, Stream, Cursor, lambda size: Pipeline(Cursor(size)).prefetch()]


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def mix(numbers):
    return sum(place * number for place, number in enumerate(numbers, 1)) % 1009


def packed(numbers):
    packer = Packer()
    return [out for number in numbers for out in packer.push(number)] + packer.flush()


def random_stage(rng):
    """A stage from numbers to numbers, and the same in plain Python."""
    size, step, flag = rng.randint(1, 4), rng.randint(1, 5), rng.random() < 0.5

    def windows(items):
        found = (items[start : start + size] for start in range(0, len(items), step))
        return [mix(window) for window in found if flag or len(window) == size]

    return rng.choice(
        [
            (lambda p: p.map(lambda x: x + 3, 2 * flag), lambda xs: [x + 3 for x in xs]),
            (lambda p: p.filter(lambda x: x % 3), lambda xs: [x for x in xs if x % 3]),
            (
                lambda p: p.batch(size, flag, mix),
                lambda xs: [mix(c) for c in chunks(xs, size) if not flag or len(c) == size],
            ),
            (
                lambda p: p.map(lambda x: range(x % 4) if flag else iter(range(x % 4))).unbatch(),
                lambda xs: [y for x in xs for y in range(x % 4)],
            ),
            (lambda p: p.apply(Packer()), packed),
            (lambda p: p.map_batches(lambda xs: [x * 2 for x in xs], size), lambda xs: [x * 2 for x in xs]),
            (lambda p: p.window(size, step, flag).map(mix), windows),
            (lambda p: p.prefetch(size - 1), list),
        ]
    )


@pytest.mark.parametrize(
    "seed", [s if s < 120 else pytest.param(s, marks=pytest.mark.full) for s in range(600)]
)
def test_random_chains_resume_at_every_step(seed):
    rng = random.Random(seed)
    source, size = rng.choice(SOURCES), rng.randint(0, 16)
    stages = [random_stage(rng) for _ in range(rng.randint(1, 4))]

    def build():
        pipeline = Pipeline(source(size))
        for add, _ in stages:
            pipeline = add(pipeline)
        return pipeline

    expected = list(range(size))
    for _, oracle in stages:
        expected = oracle(expected)
    unbroken = build()
    items, states = run_with_states(unbroken)
    assert items == expected
    for received, state in enumerate(states):
        rest, later = run_with_states(resumed(build, state))
        assert rest == expected[received:]
        if rest:
            assert list(resumed(build, later[1])) == rest[1:]
    assert list(resumed(build, stored(unbroken))) == list(unbroken) == expected


def noisy_chain(workers=0, executor="thread", seed=7):
    pipeline = Pipeline(range(12), seed).map(noisy, workers, executor).map_batches(with_group, 3)
    return pipeline.filter(lambda _: stoker.context().rng.random() < 0.8).window(3, 2).unbatch().map(noisy)


def test_noise_is_the_same_on_every_executor_and_after_a_resume():
    unbroken = noisy_chain()
    (first, states), second = run_with_states(unbroken), list(unbroken)
    assert first != second
    assert list(noisy_chain(2)) == list(noisy_chain(2, "process")) == first != list(noisy_chain(seed=8))
    for received, state in enumerate(states):
        pipeline = resumed(lambda: noisy_chain(3), state)
        assert [list(pipeline), list(pipeline)] == [first[received:], second]


def test_noise_without_a_seed_is_saved():
    items, states = run_with_states(noisy_chain(seed=None))
    assert list(resumed(lambda: noisy_chain(seed=None), states[1])) == items[1:]


def test_a_process_map_seeds_the_global_generators():
    def draws(workers):
        return list(Pipeline(range(8), seed=1).map(lambda _: random.random(), workers, "process"))

    assert draws(1) == draws(2)
    assert len(set(draws(2))) == 8


def jitter(number):
    threading.Event().wait(random.random() / 1000)
    return number


@pytest.mark.parametrize(
    "then",
    [
        lambda p: p,
        lambda p: p.map(jitter, 3, in_order=False),
        lambda p: p.map(lambda x: [x, x + 100]).unbatch().prefetch(),
        lambda p: p.map_batches(list, 4).batch(3).unbatch(),
    ],
)
def test_an_unordered_map_gives_each_item_once(then):
    def build():
        return then(Pipeline(Cursor(14)).map(jitter, 4, in_order=False))

    items, states = run_with_states(build())
    assert len(set(items)) == len(items) >= 14
    for received, state in enumerate(states):
        rest, later = run_with_states(resumed(build, state))
        assert sorted(rest) == sorted(items[received:])
        if rest:
            assert sorted(resumed(build, later[1])) == sorted(rest[1:])


def test_windows_go_on_unbroken_after_an_unordered_map():
    def build():
        return Pipeline(range(16)).map(jitter, 4, in_order=False).window(3)

    items, states = run_with_states(build())
    for received, state in enumerate(states):
        windows = items[:received] + list(resumed(build, state))
        assert all(a[1:] == b[:2] for a, b in zip(windows, windows[1:], strict=False))  # noqa: RUF007
        assert sorted(windows[0][:2] + [window[2] for window in windows]) == list(range(16))


def test_a_straggler_leaves_the_state_small():
    go = threading.Event()
    pipeline = Pipeline(range(3000)).map(lambda x: x if x else go.wait() - 1, 2, in_order=False)
    iterator = iter(pipeline)
    early = [next(iterator) for _ in range(2000)]
    state = stored(pipeline)
    go.set()
    assert len(json.dumps(state)) < 1000
    assert sorted(early + list(resumed(lambda: pipeline, state))) == list(range(3000))


def test_a_stateful_source_is_not_replayed():
    state, source = run_with_states(Pipeline(Cursor(10)).prefetch(4))[1][7], Cursor(10)
    assert list(resumed(lambda: stoker.prefetch(source, 0), state)) == [7, 8, 9]
    assert source.reads == 3


@pytest.mark.parametrize("depth", [0, 3])
@pytest.mark.parametrize("source", [range, Stream, Cursor, OwnIterator, lambda n: (x for x in range(n))])
def test_prefetch_discards_what_it_read_before_a_load(source, depth):
    def build():
        return stoker.prefetch(source(6), depth)

    items, states = run_with_states(build())
    assert items == list(range(6))
    for received, state in enumerate(states):
        pipeline = resumed(build, state)
        pipeline.set_epoch(0)
        assert stored(pipeline) == state or not received
        assert list(pipeline) == items[received:]
    pipeline = build()
    pipeline.set_epoch(3)
    assert [next(pipeline), *pipeline] == items


def test_epochs():
    class Rotated:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return ((x + self.epoch) % 4 for x in range(4))

    pipeline = stoker.prefetch(Rotated())
    pipeline.set_epoch(1)
    items, states = run_with_states(pipeline)
    assert items == [1, 2, 3, 0]
    again = resumed(lambda: stoker.prefetch(Rotated()), states[2])
    iter(again)
    assert list(again) == [3, 0]
    again.load_state_dict(states[2])
    with pytest.warns(UserWarning, match="discards the rest"):
        again.set_epoch(2)
    assert list(again) == [2, 3, 0, 1]


def test_an_abandoned_pass_leaves_nothing_in_a_stage():
    pipeline = Pipeline(range(1, 30)).apply(Packer()).prefetch(3)
    next(iter(pipeline))
    assert list(pipeline) == packed(range(1, 30))


@pytest.mark.parametrize(
    ("other", "what"),
    [
        (lambda: Pipeline(range(11), 1).batch(2), "length"),
        (lambda: Pipeline(range(10), 1).batch(3), "chain"),
        (lambda: Pipeline(range(10), 2).batch(2), "seed"),
        (lambda: Pipeline(Cursor(10), 1).batch(2), "kind of source"),
    ],
)
def test_a_state_that_does_not_fit(other, what):
    state = run_with_states(Pipeline(range(10), 1).batch(2))[1][2]
    with pytest.raises(StateMismatch, match=f"{what}.*saved.*present"):
        other().load_state_dict(state)
    pipeline = other()
    with pytest.warns(UserWarning, match=what):
        pipeline.load_state_dict(state, strict=False)
        assert list(pipeline)


@pytest.mark.parametrize("items", [[0, 9, 2, 3], [0]])
def test_a_replay_that_differs(items):
    state = run_with_states(Pipeline(iter(range(4))))[1][3]
    for build in (Pipeline, stoker.prefetch):
        with pytest.raises(StateMismatch, match="replayed"):
            list(resumed(lambda build=build: build(iter(items)), state))


def test_damage_and_unknown_keys():
    state = run_with_states(Pipeline(range(4)))[1][1]
    assert list(resumed(lambda: Pipeline(range(4)), {**state, "later": 1})) == [1, 2, 3]
    leaf = state["pipeline_rank_0"]
    for bad in (
        None,
        {},
        {"format_version": 1},
        {**state, "format_version": 99},
        {**state, "pipeline_rank_0": [leaf[0].replace("1", "2")]},
        {"format_version": 1, "pipeline_rank_1": leaf},
    ):
        with pytest.raises(StateMismatch):
            Pipeline(range(4)).load_state_dict(bad)


def test_a_chain_that_cannot_resume_says_so_and_still_runs():
    class Stateless(Packer):
        state_dict = None

    class Unordered(Cursor):
        in_order = False

    class Failing(Cursor):
        def state_dict(self):
            raise OSError("no")

    for pipeline in (
        Pipeline(range(5)).apply(Stateless()),
        Pipeline(Unordered(5)).window(2),
        Pipeline(Failing(5)),
    ):
        with pytest.raises(StokerError, match="cannot resume exactly"):
            pipeline.state_dict()
        assert list(pipeline)


@pytest.mark.parametrize("kind", [list, tuple, UserList])
def test_every_kind_of_sequence_gives_the_items_and_states_of_a_range(kind):
    def build(source):
        return Pipeline(source, seed=0).map(noisy).window(2, step=3, partial=True)

    items, states = run_with_states(build(range(10)))
    assert run_with_states(build(kind(range(10)))) == (items, states)
    for received, state in enumerate(states):
        assert list(resumed(lambda: build(kind(range(10))), state)) == items[received:]


@pytest.mark.parametrize("finishes", [True, False])
def test_set_epoch_inside_a_pass_applies_to_the_next(finishes):
    pipeline = Pipeline(range(3)).map(lambda _: stoker.context().epoch)
    iterator = iter(pipeline)
    next(iterator)
    pipeline.set_epoch(7)
    assert next(iterator) == 0
    if finishes:
        assert list(iterator) == [0]
    assert list(pipeline) == [7, 7, 7]


def test_unbatch_resumes_inside_a_batch_that_rewinds_in_iter():
    class Three:
        def __len__(self):
            return 3

        def __iter__(self):
            self.left = iter(range(3))
            return self

        def __next__(self):
            return next(self.left)

    def build():
        return Pipeline(range(2)).map(lambda _: Three()).unbatch()

    items, states = run_with_states(build())
    assert items == [0, 1, 2] * 2
    for received, state in enumerate(states[: len(items)]):
        assert list(resumed(build, state)) == items[received:]
