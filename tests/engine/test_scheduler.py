"""The scheduler and its supervisor, driven through a scripted executor on a clock that the tests move."""

import types

import pytest

from stoker import WorkerDied
from stoker.diagnostics.counters import WorkerCounters
from stoker.engine import scheduler as scheduling
from stoker.engine.budget import Limits
from stoker.engine.protocol import Reply, Result, Task
from stoker.engine.supervisor import WaitTimedOut
from support.scripted import ScriptedExecutor, at_random, everyone_works


class Squares:
    """The plan, the job and the runner of a pass over `range(size)`."""

    def __init__(self, size, pinned_to=0):
        self.size, self.pinned_to, self.taken = size, pinned_to, 0
        self.is_pinned, self.exhausted = bool(pinned_to), False

    def take(self, most):
        numbers = range(self.taken, min(self.size, self.taken + most))
        self.taken, self.exhausted = numbers.stop, numbers.stop == self.size
        return [Task(n, n % self.pinned_to if self.pinned_to else None) for n in numbers]

    def describe(self, task, activity, deaths):
        return f"number {task.payload}"

    def run(self, payload, deaths):
        return Result(payload**2)

    def open(self, env):
        return self

    pass_config = arrived = retry = start_pass = expect = lambda *_: None


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(scheduling, "time", clock)
    return clock


def started(plan, script, workers=2, **limits):
    executor = ScriptedExecutor(plan, workers, script)
    scheduler = scheduling.Scheduler(executor, plan, Limits(**limits), WorkerCounters())
    scheduler.start_pass(plan)
    return scheduler, executor


def values(scheduler):
    return [result.value if result.error is None else result.error for result in iter(scheduler.next, None)]


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("in_order", [True, False])
def test_any_schedule_gives_each_result_once(pinned, in_order):
    for seed in range(40):
        plan, limits = Squares(150, 3 * pinned), {"max_bytes": [None, 1, 4 << 20][seed % 3]}
        found = values(started(plan, at_random(seed), 3, in_order=in_order, max_retries=99, **limits)[0])
        assert (found if in_order else sorted(found)) == [n**2 for n in range(150)], seed


def test_a_pinned_task_goes_only_to_its_worker():
    scheduler, executor = started(Squares(100, 3), at_random(0), 3, max_retries=99)
    values(scheduler)
    assert all(n % 3 == worker for worker, request in executor.requests for n in request.payloads)


@pytest.mark.parametrize(
    ("limits", "most"),
    [({"max_bytes": 10 << 20}, 10), ({"max_bytes": 1}, 2), ({"per_worker": 3}, 6), ({}, 128)],
)
def test_what_is_read_ahead_stays_within_the_limits(limits, most):
    plan = Squares(400, 2)
    scheduler, _ = started(plan, lambda executor, _: everyone_works(executor, nbytes=1 << 20), **limits)
    ahead = [plan.taken - received for received, _ in enumerate(iter(scheduler.next, None), 1)]
    assert most // 2 <= max(ahead) <= most


@pytest.mark.parametrize(("seconds", "least", "most"), [(1e-5, 20, 128), (1.0, 1, 1)])
def test_only_cheap_tasks_travel_together(seconds, least, most):
    scheduler, executor = started(Squares(2000, 2), lambda each, _: everyone_works(each, seconds=seconds))
    values(scheduler)
    assert least <= 2000 / len(executor.requests) <= most


def test_in_free_order_a_stuck_worker_holds_up_only_its_own_tasks():
    def script(executor, timeout):
        executor.work(1 if 1 in executor.busy() else 0, seconds=1.0)

    found = values(started(Squares(50), script, in_order=False)[0])
    assert found.index(0) >= 48


def test_a_late_reply_to_an_abandoned_pass_is_dropped():
    scheduler, executor = started(Squares(50), everyone_works)
    worker, request = executor.requests[0]
    scheduler.start_pass(Squares(3))
    executor.events.append(Reply(worker, request.generation, [Result("stale", seq=request.seqs[0])]))
    assert values(scheduler) == [0, 1, 4]


def test_a_task_that_kills_every_worker_fails_alone():
    def script(executor, timeout):
        first = next(message for message in executor.inboxes[0] if hasattr(message, "payloads"))
        if first.payloads[0] == 2:
            executor.begin_task(0)
            executor.die(0)
        else:
            executor.work(0, seconds=1.0)

    found = values(started(Squares(4), script, 1, max_retries=2)[0])
    assert isinstance(error := found.pop(2), WorkerDied)
    assert "number 2" in str(error)
    assert "try 3" in str(error)
    assert found == [0, 1, 9]


def test_a_worker_that_dies_at_every_start_ends_the_pass():
    scheduler, executor = started(Squares(4), lambda executor, _: executor.die(0), 1, max_retries=2)
    with pytest.raises(WorkerDied, match="3 times in a row"):
        scheduler.next()
    assert executor.is_closed


def test_a_time_out_loses_nothing(clock):
    def script(executor, timeout):
        clock.now += timeout

    scheduler, executor = started(Squares(3), script, timeout=5)
    with pytest.raises(WaitTimedOut, match="after 5 seconds"):
        scheduler.next()
    assert clock.now == 1005
    executor.script = everyone_works
    assert values(scheduler) == [0, 1, 4]


def test_ctrl_c_while_waiting_loses_nothing():
    def script(executor, timeout):
        executor.script = everyone_works
        raise KeyboardInterrupt

    scheduler, _ = started(Squares(3), script)
    with pytest.raises(KeyboardInterrupt):
        scheduler.next()
    assert scheduler.was_waiting
    assert values(scheduler) == [0, 1, 4]


def test_close_from_a_signal_handler_takes_effect_on_the_way_out():
    answers = []
    scheduler, executor = started(
        Squares(3), lambda *_: answers.append((scheduler.close(1), executor.is_closed))
    )
    assert scheduler.next() is None
    assert (answers, executor.is_closed, scheduler.close(0)) == ([(False, False)], True, True)


def stuck_for(clock, steps):
    """A script in which the one worker stays in its first task while the clock takes these steps."""

    def script(executor, timeout):
        if executor.killed or not steps:
            everyone_works(executor)
        else:
            clock.now += steps.pop(0) or timeout

    return script


def test_a_worker_is_killed_soon_after_sample_timeout(clock):
    scheduler, executor = started(Squares(2), stuck_for(clock, [0] * 100), 1, sample_timeout=8)
    executor.begin_task(0)
    assert values(scheduler) == [0, 1]
    assert executor.killed == [0]
    assert 1008 <= clock.now <= 1010


def test_time_for_which_the_job_was_suspended_is_no_samples(clock):
    scheduler, executor = started(Squares(2), stuck_for(clock, [0, 0, 3600, 0, 0]), 1, sample_timeout=8)
    executor.begin_task(0)
    assert values(scheduler) == [0, 1]
    assert executor.killed == []


@pytest.mark.parametrize("has_died", [True, False])
def test_only_redone_work_that_stands_still_is_given_up(clock, has_died):
    def script(executor, timeout):
        if clock.now > 5000:
            everyone_works(executor)
            return
        if executor.activity(0).seq < 0:
            executor.begin_task(0)
        clock.now += timeout or 5000

    scheduler, executor = started(Squares(1), script, 1)
    if not has_died:
        assert values(scheduler) == [0]
        return
    executor.begin_task(0)
    executor.die(0)
    with pytest.raises(WorkerDied, match="It died.*held a multiprocessing lock"):
        scheduler.next()
    assert clock.now < 1080
