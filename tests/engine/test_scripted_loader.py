"""A whole loader on scripted workers: no schedule of deaths and delays shows in a batch or in a state."""

import pytest

import stoker
from stoker.engine.backend import Backend
from support.resuming import Case, Noisy, RewindingSampler, plain, steps, through_json
from support.scripted import ScriptedExecutor, at_random

SIZE = 41
ORDERS = {
    "shuffle": lambda: {"shuffle": True},
    "list": lambda: {"sampler": list(reversed(range(SIZE)))},
    "stateful": lambda: {"sampler": RewindingSampler(SIZE)},
    "distributed": lambda: {"sampler": stoker.DistributedSampler(range(SIZE), 2, 1)},
}


@pytest.fixture
def schedule(monkeypatch):
    def use(seed):
        script = at_random(seed)
        monkeypatch.setattr(
            Backend, "start", lambda _, job, workers, __: ScriptedExecutor(job, workers, script)
        )

    return use


def build(order, **options):
    return stoker.DataLoader(Noisy(SIZE), 2, seed=3, max_retries=99, **ORDERS[order](), **options)


@pytest.mark.parametrize("order", ORDERS)
def test_batches_and_states_do_not_depend_on_the_schedule(order, schedule):
    expected, histories = list(steps(build(order))), []
    for seed in range(8):
        schedule(seed)
        with build(order, num_workers=3) as loader:
            histories.append([(batch, loader.state_dict()) for batch in steps(loader)])
    assert [batch for batch, _ in histories[0]] == expected
    assert all(history == histories[0] for history in histories)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("in_order", [True, False])
def test_a_resume_after_every_batch_gives_each_once(order, in_order, schedule):
    expected = list(steps(build(order)))
    for seed in range(4):
        schedule(seed)
        state, seen = {}, []
        while len(seen) <= len(expected):
            with build(order, num_workers=3, in_order=in_order) as loader:
                loader.load_state_dict(state)
                assert loader.batches_done == len(seen)
                if (batch := next(iter(loader), None)) is None:
                    break
                seen.append(plain(batch))
                state = through_json(loader.state_dict())
        assert seen == expected if in_order else sorted(seen) == sorted(expected)


def test_a_stream_is_found_again_after_any_death(schedule):
    case = Case("stateful iterator", size=SIZE)
    expected = list(steps(case.loader()))
    for seed, every in enumerate([1, 3, None] * 3):
        schedule(seed)
        with case.with_options(
            num_workers=1, max_retries=99, snapshot_every_n_steps=every
        ).loader() as loader:
            assert list(steps(loader)) == expected
