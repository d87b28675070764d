"""What the soak runs: loaders and pipelines whose workers can be made to die at any instruction."""

import multiprocessing
import os
import random
import signal
import zlib
from dataclasses import dataclass

import psutil

import stoker
from stoker.loader.data_loader import state_of
from support import faults
from support.resizing import RandomAutoscaler

WORKERS, MOST_WORKERS, LENGTH = 2, 4, 96
MEAN_LIFE_SECONDS = 0.03
MAPS = ("seeded", "unseeded", "free order", "auto", "auto in free order")
EARLY = ("next epoch", "next epoch in free order", "auto and next epoch")
STREAMS = {"stateless stream": faults.FaultyStream, "stateful stream": faults.StatefulFaultyStream}
KINDS = [
    *((kind, persistent) for kind in (*MAPS, *STREAMS) for persistent in (False, True)),
    *((kind, True) for kind in EARLY),
    ("pipeline", False),
    ("pipeline in free order", False),
]


class Reaper:
    """Kills in two ways: a timer in the worker, which hits it at work, and SIGKILL from the trainer."""

    def __init__(self, seed):
        self._seed, self._armed, self.draws = seed, None, random.Random(seed)
        self._pids = multiprocessing.RawArray("q", MOST_WORKERS)
        self._starts = multiprocessing.RawArray("q", MOST_WORKERS)

    def enlist(self, worker, *, may_time=True):
        if self._armed == os.getpid():
            return
        self._armed = self._pids[worker] = os.getpid()
        self._starts[worker] += 1
        draws = random.Random(f"{self._seed} {worker} {self._starts[worker]}")
        if may_time and draws.random() < 0.8:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, 1e-5 + draws.expovariate(1 / MEAN_LIFE_SECONDS))

    def may_time_pipeline(self):
        """A pipeline takes four deaths on one item for poison, so only a few of its workers get a timer."""
        return sum(self._starts) % 8 < 2

    def kill(self, worker):
        try:
            process = psutil.Process(self._pids[worker])
            if psutil.Process() in process.parents():  # the number may have gone to a stranger
                process.kill()
        except psutil.NoSuchProcess:
            return


@dataclass(frozen=True)
class Case:
    kind: str
    persistent: bool
    seed: int
    width: int  # small samples travel in the message, large ones in shared blocks

    @property
    def in_order(self):
        return "free order" not in self.kind

    def build(self, reaper=None):
        dataset = STREAMS.get(self.kind, faults.Faulty)(length=LENGTH, width=self.width, seconds=2e-4)
        if self.kind.startswith("pipeline"):
            return self._pipeline(dataset, reaper)
        is_seeded = self.seed % 2 if self.kind in STREAMS else self.kind != "unseeded"
        is_auto = reaper and "auto" in self.kind  # the unbroken run has neither option
        loader = faults.loader(
            dataset,
            num_workers="auto" if is_auto else WORKERS,
            prefetch_next_epoch=bool(reaper) and self.kind in EARLY,
            multiprocessing_context="fork",
            seed=self.seed if is_seeded else None,
            shuffle=self.kind not in STREAMS,
            in_order=self.in_order,
            persistent_workers=self.persistent,
            prefetch_factor=(None, 2, 4)[self.seed % 3],
            snapshot_every_n_steps=("auto", 3)[self.seed // 2 % 2],
            worker_init_fn=reaper and reaper.enlist,
            max_retries=1000,  # no sample is poison, however often chance strikes it
        )
        if is_auto:  # an epoch is too short for the real one to change its mind
            state_of(loader)._autoscaler = RandomAutoscaler(reaper.draws.random(), MOST_WORKERS)
        return loader

    def _pipeline(self, dataset, reaper):
        def load(index):
            if reaper:
                reaper.enlist(stoker.context().worker_id, may_time=reaper.may_time_pipeline())
            return dataset[index]

        source = stoker.Pipeline(range(LENGTH), seed=self.seed)
        return source.map(load, num_workers=WORKERS, executor="process", in_order=self.in_order)


def fingerprint(batch):
    indices = batch["index"]
    return indices if isinstance(indices, int) else indices.tolist(), zlib.crc32(
        batch["data"].numpy().tobytes()
    )
