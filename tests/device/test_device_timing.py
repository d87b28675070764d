"""`stats()` goes by the device's clock. The host's clock here is that of the trainer's stream."""

import types

import pytest
import torch
from simulated_device import DEVICE

import stoker
from stoker.device.stage import DeviceStage

COUNT = 10
BATCHES = list(torch.ones(COUNT, 2))


@pytest.fixture
def train(simulated, monkeypatch):
    """A loop whose step takes so many seconds on the device, and whose host then waits for the step."""
    clock = types.SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    for module in ("loader.data_loader", "loader.iterator", "loader.statistics", "pipeline.runner"):
        monkeypatch.setattr(f"stoker.{module}.time", clock)
    monkeypatch.setattr("stoker.pipeline.stage.perf_counter", lambda: 0.0)

    def train(batches, step):
        with batches:
            for _ in batches:
                simulated.busy(step)
                simulated.default_stream.run()
                clock.now = simulated.default_stream.clock
        return batches.stats()

    return train


def taking(simulated, seconds):
    return lambda batch: simulated.busy(seconds) or batch


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_transform_is_named(simulated, train, workers):
    options = {"num_workers": workers, "device": DEVICE, "device_transform": taking(simulated, 4)}
    stats = train(stoker.DataLoader(BATCHES, None, **options), step=1)
    counted = COUNT - 1  # the last batch had not ended when it was received
    assert (stats.wait_seconds, stats.device_seconds, stats.device_copy_seconds) == (0, 4 * counted, 0)
    assert stats.device_wait_seconds == 3 * counted + 1
    assert stats.bottleneck.startswith("The trainer's stream on the device waits for 68% of the loop")
    assert "make device_transform cheaper" in stats.bottleneck


def test_a_slow_copy_is_named(simulated, train, monkeypatch):
    upload = simulated.upload
    monkeypatch.setattr(simulated, "upload", lambda tensor: upload(taking(simulated, 4)(tensor)))
    stats = train(stoker.DataLoader(BATCHES, None, device=DEVICE), step=1)
    assert stats.device_seconds == stats.device_copy_seconds == 4 * (COUNT - 1)
    assert "send fewer bytes" in stats.bottleneck


def test_a_transform_that_the_step_hides_is_not_blamed(simulated, train):
    stats = train(
        stoker.DataLoader(BATCHES, None, device=DEVICE, device_transform=taking(simulated, 3)), step=4
    )
    assert (stats.device_seconds, stats.device_wait_seconds) == (3 * (COUNT - 1), 3)
    assert stats.bottleneck.startswith("The trainer is the bottleneck")


@pytest.mark.parametrize("name", ["to", "map_batches"])
def test_a_pipeline_names_its_slow_stage(simulated, train, name):
    slow, source = taking(simulated, 4), stoker.Pipeline(BATCHES).map(torch.neg)
    stats = train(source.to(DEVICE, slow) if name == "to" else source.map_batches(slow, 1, DEVICE), step=1)
    assert stats.stages[2].busy_seconds == 4 * (COUNT - 1)
    assert stats.bottleneck.startswith("The trainer's stream on the device waits")
    assert f"stage 2 ({name})" in stats.bottleneck


def test_timing_waits_for_nothing(simulated):
    stage = DeviceStage(DEVICE, taking(simulated, 4), depth=COUNT)
    for batch in BATCHES[1:]:
        stage.receive(stage.send(batch))
    assert (simulated.host_waits, simulated.side_stream.done, stage.counters.seconds) == ([], 0, 0)
    simulated.default_stream.run()
    stage.receive(stage.send(BATCHES[0]))
    assert stage.counters.seconds == 4 * (COUNT - 1)
