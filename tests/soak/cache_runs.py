"""A training run with a cache, in a process of its own, which can be made to die or stop inside a write."""

import faulthandler
import logging
import multiprocessing
import os
import random
import resource
import signal
import traceback
import zlib
from dataclasses import dataclass

import numpy as np
import psutil
import torch

import stoker

LENGTH, BATCH, EPOCHS = 96, 4, 3
WIDTHS = (3, 200, 3000, 20_000)


@dataclass
class Decode:
    """Two salts give entries of the same sizes under the same indices, with other values."""

    salt: int

    def __call__(self, index):
        values = np.random.default_rng([self.salt, index]).random(WIDTHS[index % len(WIDTHS)], np.float32)
        return {"index": index, "data": torch.from_numpy(values)}


@dataclass
class Samples:
    decode: object

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        sample = self.decode(index)
        sample["data"] += random.random()  # in place, which must not reach the entry
        return sample


@dataclass(frozen=True)
class Job:
    salt: int
    seed: int | None
    workers: int
    persistent: bool

    def batches(self, cache=None):
        """A fingerprint of each batch of each epoch."""
        torch.manual_seed(0)
        random.seed(0)
        decode = Decode(self.salt)
        with stoker.DataLoader(
            Samples(cache.function(decode) if cache else decode),
            BATCH,
            shuffle=True,
            collate_fn=list,
            seed=self.seed,
            num_workers=self.workers,
            persistent_workers=self.persistent and self.workers > 0,
            max_retries=1000,  # no sample is poison, however often chance strikes it
        ) as loader:
            for _ in range(EPOCHS):
                for batch in loader:
                    yield [(each["index"], zlib.crc32(each["data"].numpy().tobytes())) for each in batch]


@dataclass(frozen=True)
class Strike:
    """A signal that a writer sends itself, or its whole run, after a `share` of one write's bytes."""

    signal: signal.Signals
    is_for_run: bool
    share: float


class Run:
    """Sends ("batch", fingerprint) and waits for an answer at each step, and ends with "done" or "error".

    `strikes` are by the number of the write, counted over the run's processes. Each is announced first.
    """

    def __init__(self, job, cache_options, strikes=None, most_file_bytes=None):
        self.job, self.steps = job, 0
        self.connection, theirs = multiprocessing.Pipe()
        if (pid := os.fork()) == 0:
            try:
                os.setpgid(0, 0)
                multiprocessing.current_process().authkey = os.urandom(32)  # a job of its own
                faulthandler.register(signal.SIGUSR2)
                if most_file_bytes:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (most_file_bytes, most_file_bytes))
                arm(strikes or {}, theirs)
                train(job, cache_options, theirs)
            except BaseException:
                theirs.send(("error", traceback.format_exc()))
            finally:
                os._exit(0)
        self.pid = pid
        os.setpgid(pid, pid)
        theirs.close()

    def show_hang(self):
        """Have each process print its stacks, and return their states."""
        trainer = psutil.Process(self.pid)
        states = [each.status() for each in (trainer, *trainer.children(recursive=True))]
        os.killpg(self.pid, signal.SIGUSR2)
        self.connection.poll(1)  # time to print
        return f"{self.job} at step {self.steps}, with processes {states}"

    def end(self):
        """The run is reaped only here, so until now its number cannot have gone to a stranger."""
        os.killpg(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        self.connection.close()


def train(job, cache_options, connection):
    class Complaints(logging.Handler):
        def emit(self, record):
            if "comes out differently" in record.getMessage():  # a check hid a wrong value from the oracle
                connection.send(("error", record.getMessage()))

    logging.getLogger("stoker").handlers = [Complaints()]
    with stoker.Cache(**cache_options) as cache:
        for batch in job.batches(cache):
            connection.send(("batch", batch))
            connection.recv()
        stats = cache.stats()
    connection.send(("done", stats))


def arm(strikes, connection):
    writes, write = multiprocessing.RawValue("q"), os.pwritev

    def pwritev(fd, buffers, offset):
        writes.value += 1
        if strike := strikes.get(writes.value):
            data = b"".join(buffers)
            write(fd, [data[: int(len(data) * strike.share)]], offset)
            connection.send(("strike", (strike, os.getpid())))
            os.kill(0 if strike.is_for_run else os.getpid(), strike.signal)
        return write(fd, buffers, offset)

    os.pwritev = pwritev
