"""A dead worker is replaced, and the trainer sees the bits of an unbroken run."""

import gc
import os
import re
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.utils.data import Subset

import stoker
from stoker.transport.channel import Channel
from support import faults
from support.faults import ALWAYS, BAD, BATCH, LENGTH, Fault, Faulty, FaultyBatches
from support.matrix import sampled


class Counting(FaultyBatches):
    """Stateful: each sample shows how many came before it."""

    seen = 0

    def __getitem__(self, index):
        self.seen += 1
        sample = super().__getitem__(index)
        return {**sample, "data": sample["data"] + self.seen}

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def cheap(*injected):
    return Faulty(*injected, noise=False)


def slow(*injected):
    return Faulty(*injected, seconds=0.001)


def subset(*injected):
    return Subset(Faulty(*injected), range(LENGTH))


def subset_of_batches(*injected):
    return Subset(FaultyBatches(*injected), range(LENGTH))


@sampled(
    make=[Faulty, FaultyBatches, Counting, faults.FaultyStream, faults.StatefulFaultyStream],
    seed=[None, 3],
    persistent_workers=[False, True],
    pairs=True,
)
def test_same_bits(tmp_path, make, seed, persistent_workers):
    faults.check_same_bits(tmp_path, make, seed=seed, persistent_workers=persistent_workers)


@pytest.mark.parametrize(
    "options",
    [
        {"in_order": False, "seed": 1, "shuffle": True},
        {"device": "cpu", "shuffle": True},
        {"make": cheap, "concurrency": 4},
        {"make": faults.StatefulFaultyStream, "snapshot_every_n_steps": 3},
    ],
    ids=["free order", "device", "concurrency", "rare snapshots"],
)
def test_same_bits_with(tmp_path, options):
    faults.check_same_bits(tmp_path, **options)


def test_a_death_does_not_change_how_a_bad_sample_of_the_same_batch_is_handled(tmp_path):
    bad = Fault(tmp_path, "raise", times=ALWAYS)
    fatal = Fault(tmp_path, "sigkill", index=BAD - 1, times=2)
    options = {"on_error": "skip", "seed": 1}
    assert faults.run(FaultyBatches(bad, fatal), **options) == faults.run(FaultyBatches(bad), **options)
    assert fatal.strikes == 2


def test_a_stream_that_cannot_be_replayed_raises(tmp_path):
    faults.check_unrepeatable_stream(tmp_path)


def test_a_poison_sample_ends_a_stream_and_is_named(tmp_path):
    found = faults.run(faults.FaultyStream(Fault(tmp_path, "exit", times=ALWAYS)))
    assert faults.indices_of(found) == list(range(BAD // BATCH * BATCH))
    assert isinstance(found[-1], stoker.WorkerDied)
    assert f"index {BAD} of its stream" in str(found[-1])


@pytest.mark.fork
def test_death_half_way_through_a_message(tmp_path, monkeypatch):
    fault, flush = Fault(tmp_path, "sigkill", "writing", index=3), Channel.flush
    replies = iter(range(1000))

    def flush_in_halves(channel, *, block=False):
        if block and channel._outbox and not channel._outbox[0][1]:  # only a worker blocks
            data, _ = channel._outbox.popleft()
            channel.socket.sendall(data[: len(data) // 2])
            fault.reach("writing", next(replies))
            channel._outbox.appendleft((data[len(data) // 2 :], []))
        flush(channel, block=block)

    expected = faults.run(Faulty(width=4096), prefetch_factor=1)
    monkeypatch.setattr(Channel, "flush", flush_in_halves)
    assert faults.run(Faulty(fault, width=4096), prefetch_factor=1) == expected
    assert fault.strikes == 1


def mappings():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("memfd:stoker")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_blocks_come_back_and_delivered_batches_stay_valid(tmp_path):
    shape = {"length": 200, "width": 20_000}
    expected = [batch["data"].clone() for batch in faults.loader(Faulty(**shape))]
    deaths = [Fault(tmp_path, "sigkill", index=index) for index in range(18, 200, 16)]  # in mid-batch
    before, held, counts = mappings(), [], []
    with faults.loader(Faulty(*deaths, **shape), prefetch_factor=2) as loader:
        for number, batch in enumerate(loader):
            assert torch.equal(batch["data"], expected[number])
            if number < 6:
                held.append(batch["data"])
            if number in (12, 48):
                counts.append(mappings())
    assert all(fault.strikes for fault in deaths)
    assert counts[1] <= counts[0] + 3  # nine more workers have died in between
    assert all(map(torch.equal, held, expected))
    held[0] += 1
    del held, batch
    assert mappings() <= before


@pytest.mark.parametrize("retries", [0, 1, 3])
def test_work_is_redone_max_retries_times(tmp_path, retries):
    survived, fatal = (Fault(tmp_path, kind, times=retries + n) for n, kind in enumerate(["exit", "sigkill"]))
    assert faults.run(Faulty(survived), max_retries=retries) == faults.run(Faulty())
    found = faults.run(Faulty(fatal), max_retries=retries)
    assert list(faults.errors_in(found)) == [BAD // BATCH]
    assert f"max_retries={retries}" in str(found[BAD // BATCH])


@sampled(
    make=[cheap, slow, subset, FaultyBatches, subset_of_batches, Counting],
    max_retries=[1, 3],
    seed=[None, 1],
    num_workers=[1, 2],
)
def test_poison_is_named_with_the_signal_and_the_memory(tmp_path, make, max_retries, seed, num_workers):
    options = {"max_retries": max_retries, "seed": seed, "num_workers": num_workers}
    fault, message = faults.check_poison(tmp_path, make=make, **options)
    assert fault.strikes == max_retries + 1
    assert re.match(r"DataLoader worker \(pid \d+\) is killed by signal: .*SIGKILL", message)
    assert int(re.search(r"last memory reading was (\d+) MiB", message)[1]) > 0


def test_poison_among_concurrent_samples(tmp_path):
    faults.check_poison(tmp_path, make=slow, concurrency=8)


def test_a_crash_shows_the_users_frames_alone(tmp_path):
    def from_deep(depth):  # a forked worker's stack goes on into the trainer's
        return from_deep(depth - 1) if depth else faults.check_poison(tmp_path, "segfault", max_retries=1)

    _, message = from_deep(100)
    assert re.findall(r", in (\w+)", message) == ["string_at", "strike", "reach", "reach", "__getitem__"]


@sampled(
    make=[cheap, slow, subset, FaultyBatches],
    on_error=["skip", "replace"],
    max_retries=[0, 2],
    concurrency=[1, 8],
    pairs=True,
)
def test_poison_is_a_bad_sample(tmp_path, make, on_error, max_retries, concurrency):
    options = {"max_retries": max_retries, "concurrency": concurrency}
    faults.check_poison_is_a_bad_sample(tmp_path, on_error, make=make, **options)


class ShufflesAtOnce(faults.FaultyStream):
    def __iter__(self):
        share = self.share()
        return (self.samples[share[place]] for place in torch.randperm(len(share)))


@sampled(seed=[None, 1], persistent=[False, True])
def test_same_bits_from_a_stream_that_draws_as_it_is_opened(tmp_path, seed, persistent):
    faults.check_same_bits(tmp_path, ShufflesAtOnce, seed=seed, persistent_workers=persistent)


def test_the_search_for_poison_stops_at_max_errors(tmp_path):
    poison = [Fault(tmp_path, "exit", index=index, times=ALWAYS) for index in range(LENGTH)]
    found = faults.run(Faulty(*poison), batch_size=LENGTH, on_error="skip", max_errors=1, max_retries=1)
    assert [type(error) for error in found] == [stoker.WorkerDied]
    assert [fault.strikes for fault in poison[:4]] == [2, 2, 2, 0]


def test_several_poison_samples_in_a_batch_and_among_the_substitutes(tmp_path):
    poison = [Fault(tmp_path, "exit", index=index, times=ALWAYS) for index in (0, 1, 2)]
    with faults.loader(Faulty(*poison, length=4), on_error="replace", max_retries=1) as loader:
        assert faults.indices_of(faults.outcomes(loader)) == [3, 3, 3, 3]
        assert [bad.index for bad in loader.errors] == [0, 1, 2]


def test_on_error_does_not_cover_a_collator_that_kills(tmp_path):
    dataset = Faulty(Fault(tmp_path, "exit", "collate", times=ALWAYS))
    found = faults.run(dataset, collate_fn=dataset.collate, on_error="skip", max_retries=1)
    assert "collating the batch of indices [20, 21, 22, 23]" in str(found[BAD // BATCH])


def test_sys_exit_in_a_dataset_is_a_death():
    class Exits(Faulty):
        def __getitem__(self, index):
            return sys.exit(7) if index == BAD else super().__getitem__(index)

    error = faults.run(Exits(), max_retries=1)[BAD // BATCH]
    assert f"exit code 7. It was fetching index {BAD}." in str(error)


def test_a_worker_that_can_never_start(tmp_path):
    assert "exit code 3" in faults.check_never_starts(tmp_path)


def test_an_error_at_the_start_is_not_retried(tmp_path):
    dataset = Faulty(Fault(tmp_path, "raise", "start", times=ALWAYS))
    with faults.loader(dataset, worker_init_fn=dataset.start) as loader, pytest.raises(faults.Injected):
        next(iter(loader))
    assert dataset.faults[0].strikes == 1


@pytest.mark.parametrize("seed", [None, 1])
def test_workers_killed_between_epochs(seed):
    def epochs(kill):
        dataset = Faulty()
        options = {"num_workers": 2, "persistent_workers": True, "seed": seed, "max_retries": 1}
        with faults.loader(
            dataset, batch_transform=lambda batch: {**batch, "pid": os.getpid()}, **options
        ) as loader:
            for _ in range(4):
                batches = list(loader)
                yield list(map(faults.plain, batches))
                for pid in {batch["pid"] for batch in batches} if kill else ():
                    os.kill(pid, 9)

    assert list(epochs(kill=True)) == list(epochs(kill=False))


@pytest.mark.fork
def test_replacement_while_another_thread_holds_the_datasets_lock(tmp_path):
    lock, holding, done = threading.Lock(), threading.Event(), threading.Event()

    class Locking(Faulty):
        def __getitem__(self, index):
            with lock:
                return super().__getitem__(index)

    def hold():
        with lock:
            holding.set()
            done.wait()

    expected, holder = faults.run(Faulty()), threading.Thread(target=hold)
    with faults.loader(Locking(Fault(tmp_path, "sigkill")), prefetch_factor=1, timeout=30) as loader:
        batches = iter(loader)
        first = faults.plain(next(batches))
        holder.start()
        holding.wait()
        try:
            assert [first, *map(faults.plain, batches)] == expected
        finally:
            done.set()
            holder.join()


@pytest.mark.parametrize("method", ["fork", pytest.param("forkserver", marks=pytest.mark.full)])
def test_a_replacement_has_the_dataset_as_it_first_was(tmp_path, method):
    dataset = Faulty(Fault(tmp_path, "sigkill"))
    with faults.loader(dataset, prefetch_factor=1, multiprocessing_context=method) as loader:
        batches = iter(loader)
        first = faults.plain(next(batches))
        dataset.width = 5
        assert [first, *map(faults.plain, batches)] == faults.run(Faulty())


@sampled(kind=["exit", "segfault", "sigkill"], in_order=[True, False])
def test_a_pipelines_process_map(tmp_path, kind, in_order):
    def items(dataset):
        pipeline = stoker.Pipeline(range(LENGTH), seed=2)
        mapped = pipeline.map(dataset.__getitem__, num_workers=2, executor="process", in_order=in_order)
        found = [(item["index"], item["data"].tolist()) for item in mapped]
        mapped.close()
        return found if in_order else sorted(found)

    fault = Fault(tmp_path, kind, times=2)
    assert items(Faulty(fault)) == items(Faulty())
    assert fault.strikes == 2


def test_poison_in_a_pipeline_is_raised_after_the_items_before_it(tmp_path):
    dataset, received = Faulty(Fault(tmp_path, "sigkill", times=ALWAYS)), []
    mapped = stoker.Pipeline(range(LENGTH)).map(dataset.__getitem__, num_workers=2, executor="process")
    with pytest.raises(stoker.WorkerDied, match=f"SIGKILL.*item {BAD}"):
        received.extend(item["index"] for item in mapped)
    mapped.close()
    assert received == list(range(BAD))
