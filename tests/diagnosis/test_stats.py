"""`stats()` of loaders and pipelines."""

import dataclasses
import json
import pickle
import threading
import time

import numpy as np
import pytest
import torch
from diagnosis_datasets import Computes, Numbers, Sleeps, Stream
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.diagnostics.bottleneck import Circumstances, explained
from stoker.diagnostics.counters import ConsumerCounters, Slow, Slowest
from stoker.diagnostics.stats import Stats
from stoker.fetch import probe
from support import faults

EXECUTORS = [{}, {"num_workers": 2}, {"num_workers": 2, "executor": "thread"}, {"concurrency": 4}]


def stats_after(dataset, batch_size=4, epochs=1, step=0.0, **options):
    with stoker.DataLoader(dataset, batch_size, **options) as loader:
        for _ in range(epochs):
            for _ in loader:
                time.sleep(step)
        return loader.stats()


def pause(batch):
    time.sleep(0.01)
    return batch


def kinds(stats):
    return [finding.kind for finding in stats.findings]


def test_before_the_first_batch():
    stats = stoker.DataLoader(Numbers()).stats()
    assert (stats.batches, stats.wait_fraction, stats.slowest) == (0, 0, ())
    assert set(stats.as_dict().values()) == {0}
    assert "Nothing" in str(stats)


@pytest.mark.parametrize("options", EXECUTORS, ids=str)
def test_counts_and_the_slowest_samples(options):
    stats = stats_after(Sleeps(30, slow={21: 0.3, 13: 0.15}), epochs=2, shuffle=True, **options)
    assert (stats.batches, stats.samples, stats.errors, stats.restarts) == (16, 60, 0, 0)
    assert [slow.index for slow in stats.slowest[:2]] == [21, 13]
    assert stats.slowest[0].seconds >= 0.3
    assert stats.fetch_seconds >= 0.6
    assert stats.samples_per_second == pytest.approx(60 / stats.loop_seconds)
    assert len(stats.worker_busy) == options.get("num_workers", 0)
    assert (stats.transfer_seconds > 0) == (options == {"num_workers": 2})
    assert "index 21" in str(stats)
    assert pickle.loads(pickle.dumps(stats)) == stats


def test_the_flat_dict_has_only_numbers():
    flat = stats_after(Numbers(), num_workers=2).as_dict("data/")
    assert {"data/wait_fraction", "data/wait_p99", "data/worker1_busy", "data/restarts"} <= set(flat)
    assert {type(value) for value in json.loads(json.dumps(flat, allow_nan=False)).values()} == {int, float}


def test_a_slow_trainer_is_the_bottleneck():
    stats = stats_after(Numbers(), step=0.1)
    assert stats.wait_fraction < 0.1
    assert stats.bottleneck.startswith("The trainer is the bottleneck")


def test_time_between_passes_is_not_part_of_the_loop():
    loader = stoker.DataLoader(Numbers(), 4)
    list(loader)
    time.sleep(0.5)
    list(loader)
    assert loader.stats().loop_seconds < 0.5


@pytest.mark.parametrize(
    ("options", "field", "words"),
    [
        ({"collate_fn": pause}, "collate_seconds", "collating"),
        ({"batch_transform": pause}, "transform_seconds", "batch_transform"),
        ({"device": "cpu", "device_transform": pause}, "device_seconds", "device stage"),
    ],
)
def test_the_slow_step_is_named(options, field, words):
    stats = stats_after(Numbers(80), **options)
    assert getattr(stats, field) >= 0.2
    assert words in stats.bottleneck


def test_a_rare_slow_sample_among_cheap_ones_shows_with_its_batch(monkeypatch):
    monkeypatch.setattr(probe, "TIMED_SECONDS", 1.0)  # so that they are cheap on a loaded machine too
    worst = stats_after(Sleeps(400, slow={333: 0.3}), 10).slowest[0]
    assert (worst.is_batch, worst.index) == (True, tuple(range(330, 340)))
    assert "timed as a batch" in str(worst)


def test_cheap_samples_stop_being_timed_and_are_timed_again_after_a_slow_one():
    stats = stats_after(Sleeps(60_000, slow={50_000: 0.4, 51_234: 0.3}), 100)
    assert stats.slowest[0].index in (50_000, tuple(range(50_000, 50_100)))
    assert stats.slowest[1].index == 51_234


def test_whole_batch_fetches_are_timed_as_batches():
    class Whole(Sleeps):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    assert stats_after(Whole(16, slow={9: 0.2})).slowest[0].index == (8, 9, 10, 11)
    assert all(slow.is_batch for slow in stats_after(torch.utils.data.TensorDataset(torch.ones(8))).slowest)


def test_a_stream_counts_positions_in_each_worker():
    stream = Stream(Sleeps(64, slow={21: 0.2}).__getitem__, is_sharded=True)
    stats = stats_after(stream, num_workers=2)
    assert (stats.samples, stats.slowest[0].index, stats.slowest[0].place) == (64, 10, "worker 1's stream")


def test_odd_indices_stay_text():
    stats = stats_after({"a\x1b[2J": 1, "b": 2}, None, sampler=["a\x1b[2J", "b"])
    assert {slow.index for slow in stats.slowest} == {"a\x1b[2J", "b"}
    assert "\x1b" not in str(stats)


def test_errors_are_counted_and_are_not_samples():
    stats = stats_after({0: 0, 1: 1, 3: 3}, 2, sampler=range(4), on_error="skip")
    assert (stats.samples, stats.errors) == (3, 1)
    loader = stoker.DataLoader({0: 0}, sampler=[5])
    with pytest.raises(KeyError):
        list(loader)
    assert (loader.stats().batches, loader.stats().samples, loader.stats().errors) == (0, 0, 1)


def test_it_may_be_called_from_another_thread_at_any_time():
    loader, done, seen = stoker.DataLoader(Numbers(3000), num_workers=2), threading.Event(), []

    def read():
        while not done.wait(0.001):
            seen.append(loader.stats())
        seen.append(loader.stats())

    reader = threading.Thread(target=read)
    with loader:
        batches = iter(loader)
        reader.start()
        list(batches)
    done.set()
    reader.join()
    assert seen[-1].batches == 3000
    assert all(0 <= stats.wait_fraction <= 1 for stats in seen)


@pytest.mark.parametrize("options", EXECUTORS[:3], ids=str)
def test_waiting_on_io_is_told_from_computing(options):
    waits = stats_after(Sleeps(96, 0.01), **options)
    assert kinds(waits) == ["waiting-on-io"]
    assert "I/O" in waits.bottleneck
    assert kinds(stats_after(Computes(96), **options)) == []


def test_a_few_slow_samples_are_told_from_a_slow_start():
    stats = stats_after(Sleeps(200, slow={77: 0.4}), num_workers=2)
    assert kinds(stats) == ["slow-samples"]
    assert "index 77" in stats.bottleneck
    assert "seed=" in stats.findings[0].remedy
    assert "seed=" not in judged([0.5] * 8000).findings[0].remedy
    assert "slow-samples" not in kinds(stats_after(Sleeps(200, slow={0: 0.4})))


def test_every_long_sample_counts_and_not_only_the_ten_slowest():
    slow = dict.fromkeys(range(100, 2000, 30), 0.06) | dict.fromkeys(range(10, 20), 0.07)
    stats = stats_after(Sleeps(2000, slow=slow), num_workers=8, executor="thread")
    (finding,) = stats.findings
    assert int(finding.evidence.split("%")[0].split()[-1]) > 50  # the ten slowest are 15%


def test_samples_that_overlap_are_not_outliers():
    assert kinds(stats_after(Sleeps(512, 0.06), 64, concurrency=64)) == ["waiting-on-io"]


def judged(long=(), loader=None, **numbers):
    """An hour in which two busy workers keep the trainer waiting for half of the time."""
    consumer = ConsumerCounters()
    consumer.batches, consumer.wait_seconds, consumer.loop_seconds = 20_000, 1800.0, 3600.0
    circumstances = Circumstances(**loader or {})
    for seconds in long:
        circumstances.long_samples.add(seconds, 1)
    slowest = tuple(Slow(*pair) for pair in enumerate(sorted(long, reverse=True)[:10]))
    stats = Stats.of(consumer, 1_000_000, fetch_seconds=7000.0, worker_busy=(0.97, 0.97), slowest=slowest)
    return explained(dataclasses.replace(stats, **numbers), circumstances)


@pytest.mark.parametrize(
    ("case", "found", "words"),
    [
        ({}, [], "add workers"),
        ({"long": [0.5] * 200}, [], "add workers"),
        ({"long": [0.5] * 8000}, ["slow-samples"], "index 0"),
        ({"long": [0.06] * 10_000 + [2.0] * 1000}, ["slow-samples"], "index 0"),
        ({"long": [0.5] * 200, "blocked_fraction": 0.9}, ["waiting-on-io"], "concurrency"),
        ({"blocked_fraction": 0.9, "loader": {"is_stream": True}}, ["waiting-on-io"], "raise num_workers"),
        ({"long": [0.5] * 8000, "loader": {"is_stream": True}}, ["slow-samples"], "pauses of the stream"),
        ({"queued_fraction": 0.5}, [], "more cores"),
        ({"loader": {"cores": 2}}, [], "this rank's 2"),
        ({"loader": {"cores": 3}}, [], "add workers"),
        ({"loader": {"cores": 2}, "blocked_fraction": 0.5}, [], "add workers"),
        ({"loader": {"has_threads": True}}, [], 'executor="process"'),
        ({"start_seconds": 1700.0}, [], "persistent_workers=True"),
        ({"start_seconds": 1700.0, "loader": {"is_persistent": True}}, [], "first batch of a pass."),
        ({"worker_busy": (0.9, 0.01), "loader": {"is_stream": True}}, [], "1 of 2 workers"),
        ({"worker_busy": (0.1, 0.1)}, [], "mostly idle"),
        ({"worker_busy": ()}, [], "set num_workers"),
        ({"worker_busy": (), "batches": 20_000_000}, [], "workers would not save"),
    ],
)
def test_the_remedy_suits_the_case(case, found, words):
    stats = judged(**case)
    assert kinds(stats) == found
    assert words in stats.bottleneck


def test_the_wait_for_each_first_batch_is_told_apart():
    stats = stats_after(Numbers(), epochs=2, num_workers=1, worker_init_fn=lambda _: time.sleep(0.5))
    assert 1.0 <= stats.start_seconds <= stats.wait_seconds
    assert "persistent_workers=True" in stats.bottleneck


def test_what_is_loaded_ahead_is_counted():
    with stoker.DataLoader(torch.zeros(64, 2**16), 4, num_workers=1) as loader:
        buffered = []
        for _ in loader:
            time.sleep(0.01)
            buffered.append(loader.stats().buffered_bytes)
    assert max(buffered) >= 2**20
    assert loader.stats().buffered_bytes == 0


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.floats(1e-5, 1e4), min_size=1), st.sampled_from([50, 90, 99]))
def test_percentiles_are_within_five_percent(waits, percent):
    counters = ConsumerCounters()
    for seconds in waits:
        counters.waited(0.0, seconds)
    exact = np.percentile(waits, percent, method="inverted_cdf")
    assert counters.wait_percentile(percent) == pytest.approx(exact, rel=0.05)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 20), st.floats(1e-6, 1))))
def test_slowest_has_the_worst_time_of_each_index(timings):
    slowest, worst = Slowest(), {}
    for index, seconds in timings:
        worst[index] = max(seconds, worst.get(index, 0))
        if seconds > slowest.floor:
            slowest.add(Slow(index, seconds))
    assert [slow.seconds for slow in slowest.entries] == sorted(worst.values(), reverse=True)[:10]


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "executor": "process"}], ids=str
)
def test_a_pipeline_names_its_busiest_stage_and_slowest_item(workers):
    slow = Sleeps(20, 0.01, {7: 0.3}).__getitem__
    with stoker.Pipeline(range(20)).map(abs).map(slow, **workers).batch(4).prefetch() as pipeline:
        assert pipeline.stats().batches == 0
        assert len(list(pipeline)) == 5
        stats = pipeline.stats()
    assert [stage.name for stage in stats.stages] == ["source", "map", "map", "batch", "prefetch"]
    assert [stage.items for stage in stats.stages] == [20, 20, 20, 5, 5]
    assert stats.stages[2].busy == max(stage.busy for stage in stats.stages) <= 1
    assert "stage 2 (map)" in stats.bottleneck
    assert (stats.slowest[0].index, stats.slowest[0].place) == (7, "stage 2 (map)")
    assert len(stats.worker_busy) == workers.get("num_workers", 0)
    assert stats.as_dict()["stage2_map_busy"] == stats.stages[2].busy


def test_prefetch_blames_a_slow_source():
    with stoker.prefetch(map(pause, range(20))) as items:
        list(items)
        assert "the source" in items.stats().bottleneck


@pytest.mark.fork
def test_a_persistent_workers_replacement_is_not_taken_for_a_repeated_generator(tmp_path):
    dataset = faults.Faulty(faults.Fault(tmp_path, "exit", index=0))
    (tmp_path / "exit-fetch-0-0").touch()  # as if it had struck, for the first epoch
    with faults.loader(dataset, persistent_workers=True, worker_init_fn=dataset.start) as loader:
        list(loader)
        (tmp_path / "exit-fetch-0-0").unlink()
        list(loader)
        assert loader.stats().restarts == 1
        assert "shared-generator" not in [finding.kind for finding in loader.stats().findings]
