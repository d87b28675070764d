"""No remedy names an option that the loader would refuse, that would do nothing, or that is already on."""

import dataclasses

import pytest

from stoker.diagnostics.bottleneck import Circumstances, explained
from stoker.diagnostics.counters import ConsumerCounters, LongSamples, Slow
from stoker.diagnostics.stats import Stats
from support.monitor_logs import summary_of, write_run

PLAIN = Circumstances(can_be_auto=True, can_prefetch_next_epoch=True, is_bound=True, cores=8)
SEEDED = dataclasses.replace(PLAIN, is_seeded=True, is_bound=False)
AUTO, PREFETCH, PERSIST, SEED = '"auto"', "prefetch_next_epoch=True", "persistent_workers=True", "seed="
MORE = "more workers"
# name: (the loader, all that its remedies should name)
LOADERS = {
    "plain": (PLAIN, {AUTO, PREFETCH, PERSIST, SEED, MORE}),
    "seeded": (SEEDED, {AUTO, PREFETCH, PERSIST, MORE}),
    "persistent": (dataclasses.replace(SEEDED, is_persistent=True), {AUTO, PREFETCH, MORE}),
    "with set_epoch": (dataclasses.replace(SEEDED, can_prefetch_next_epoch=False), {AUTO, PERSIST, MORE}),
    "prefetching": (
        dataclasses.replace(SEEDED, is_persistent=True, prefetches_next_epoch=True),
        {AUTO, MORE},
    ),
    "auto": (dataclasses.replace(SEEDED, is_auto=True), {PREFETCH, PERSIST}),
    "stateful": (Circumstances(is_bound=True, cores=8), {PERSIST, MORE}),
    "stream": (Circumstances(is_stream=True, cores=8), {PERSIST, MORE}),
}


def named(text):
    for said in ('num_workers="auto" adds', 'num_workers="auto" added'):  # these explain, and advise nothing
        text = text.replace(said, "")
    found = {option for option in (AUTO, PREFETCH, PERSIST, SEED) if option in text}
    asks_for_more = any(words in text.lower() for words in ("add workers", "raise num_w", "or num_workers"))
    return found | ({MORE} if asks_for_more else set())


def judged(loader, **numbers):
    consumer = ConsumerCounters()
    consumer.batches, consumer.wait_seconds, consumer.loop_seconds = 20_000, 1800.0, 3600.0
    stats = Stats.of(consumer, 1_000_000, fetch_seconds=7000.0, worker_busy=(0.97, 0.97))
    return explained(dataclasses.replace(stats, **numbers), loader)


@pytest.mark.parametrize("name", LOADERS)
def test_stats(name):
    loader, expected = LOADERS[name]
    long = LongSamples()
    long.add(4000, 8000)
    outcomes = [
        judged(loader),
        judged(loader, blocked_fraction=0.9),
        judged(loader, start_seconds=1700.0),
        judged(dataclasses.replace(loader, long_samples=long), slowest=(Slow(0, 0.5),)),
    ]
    assert len({stats.bottleneck for stats in outcomes}) == 4
    assert named(" ".join(map(str, outcomes))) == expected


@pytest.mark.parametrize("name", LOADERS)
def test_the_report(tmp_path, name):
    loader, expected = LOADERS[name]
    for rank, (running, at_start) in enumerate([(0.95, 0), (0.05, 0), (0.3, 0.39)]):
        write_run(
            tmp_path,
            rank=rank,
            trainer=lambda t, s=at_start: (
                loader.log_columns() | {"wait_seconds": 0.4 * t, "start_seconds": s * t}
            ),
            worker=lambda n, t, running=running: {"cpu_user": running * t, "cpu_system": 0},
        )
    findings = summary_of(tmp_path).findings
    assert [found.kind for found in findings] == [
        "trainer-waits",
        "workers-saturated",
        "waiting-on-io",
        "trainer-waits",
    ]
    assert named(" ".join(found.remedy for found in findings)) == expected
    assert ("concurrency" in findings[2].remedy) == (not loader.is_stream)


def test_a_seed_replaces_a_generator():
    loader = dataclasses.replace(PLAIN, has_generator=True)
    assert "in place of generator=" in judged(loader, start_seconds=1700.0).bottleneck


def test_a_loader_without_workers_is_told_of_auto():
    assert judged(PLAIN, worker_busy=()).bottleneck.endswith('set num_workers="auto".')


@pytest.mark.parametrize(("each", "words"), [(1e-4, "use larger batches"), (5e-3, "send fewer bytes")])
def test_small_copies_are_not_blamed_on_their_size(each, words):
    copying = dict.fromkeys(["device_seconds", "device_copy_seconds", "device_wait_seconds"], 20_000 * each)
    assert words in judged(PLAIN, loop_seconds=60_000 * each, wait_fraction=0.0, **copying).bottleneck
