"""The soak test's rounds for `stoker.Cache`. A fault may cost a miss, but no wrong value, error or hang.

The oracle is the same loader without a cache. After the faults, the cache must fill and serve again.
"""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import psutil
from cache_damage import damage, fill_disk, mount_small_disk
from cache_runs import EPOCHS, LENGTH, Job, Run, Strike

KINDS = (
    "killed writers in memory",
    "killed writers",
    "damaged files",
    "full disk",
    "stopped writer",
    "everything",
)
FAULTS = ("killed workers", "killed runs", "stopped writers", "damaged files", "full disks")
HANG_SECONDS = 60
PR_SET_CHILD_SUBREAPER = 36


class Failure(Exception):
    """The cache broke a promise."""


class Round:
    """Two runs on one folder, or one in memory, and the faults of one kind."""

    def __init__(self, kind, draws, root):
        self.kind, self.draws, self.counts = kind, draws, Counter()
        self.folder, self.ballast = root / "cache", root / "ballast"
        self.is_shared = "memory" not in kind
        self.options = {"folder": self.folder if self.is_shared else None, "max_bytes": 1 << 30}
        self.runs, self.expected = [], {}
        self.stopped = None  # a run, and the process in it
        self.is_mounted = self.has("full disk") and mount_small_disk(root, draws.choice([1, 3, 8]) << 20)

    def has(self, fault):
        return fault in self.kind or self.kind == "everything"

    def play(self):
        draws = self.draws
        salts = (0, draws.choice([0, 1]))[: 1 + self.is_shared]
        workers = (0, 1, 2, 2) if self.is_shared else (2,)
        jobs = [
            Job(salt, draws.choice([None, 0, 1]), draws.choice(workers), draws.random() < 0.5)
            for salt in salts
        ]
        self.expected = {job: list(job.batches()) for job in jobs}
        if self.is_mounted and draws.random() < 0.3:
            self.fill_or_free()
        for number, job in enumerate(jobs):
            self.start(job, self.strikes(may_stop=number == 0))
        while self.runs:
            self.step(is_calm=False)
        self.counts["shared folders"] += self.is_shared
        if self.is_shared:
            self.check_recovery(jobs[0])

    def strikes(self, *, may_stop):
        draws, strikes = self.draws, {}

        def add(signal_number, is_for_run, writes):
            share = draws.choice([0, draws.random(), 1])
            strikes[draws.randint(1, writes)] = Strike(signal_number, is_for_run, share)

        for _ in range(draws.randint(3, 12) * self.has("killed writers")):
            add(signal.SIGKILL, self.is_shared and draws.random() < 0.2, 3 * LENGTH)
        if may_stop and (self.has("stopped writer") or not self.is_shared):
            add(signal.SIGSTOP, draws.random() < 0.5, LENGTH // 4)
        return strikes

    def start(self, job, strikes):
        is_limited = self.has("full disk") and not self.is_mounted
        self.counts["full disks"] += is_limited
        limit = self.draws.randrange(200_000, 2_000_000) if is_limited else None
        self.runs.append(Run(job, self.options, strikes, limit))

    def step(self, *, is_calm):
        """Handle one message. A stopped run stays so until the other has ended, which must not need it."""
        if self.stopped and self.runs == [self.stopped[0]]:
            self.release()
        ready = self.wait_for_messages()
        run = self.draws.choice([run for run in self.runs if run.connection in ready])
        try:
            topic, content = run.connection.recv()
        except (EOFError, ConnectionError):
            raise Failure(f"{run.job} died") from None
        if topic == "error":
            raise Failure(f"{run.job}: {content}")
        if topic == "strike":
            self.note_strike(run, *content)
        elif topic == "batch":
            self.check_batch(run, content)
            if not is_calm:
                self.cause_fault(run)
        else:
            self.finish(run, content)
            return content
        return None

    def wait_for_messages(self):
        for _ in range(HANG_SECONDS):
            if ready := wait([run.connection for run in self.runs], 1):
                return ready
            # A worker that was being forked while its run was stopped and continued is born stopped.
            for run in self.runs if self.stopped is None else ():
                os.killpg(run.pid, signal.SIGCONT)
        raise Failure(f"a hang: {[run.show_hang() for run in self.runs]}")

    def check_batch(self, run, batch):
        if batch != (wanted := self.expected[run.job][run.steps]):
            raise Failure(f"{run.job}, step {run.steps}: expected {wanted}, got {batch}")
        run.steps += 1
        self.counts["batches"] += 1
        with contextlib.suppress(ConnectionError):  # a strike, whose message comes next
            run.connection.send(None)

    def cause_fault(self, run):
        draws = self.draws
        if self.has("damaged files") and draws.random() < 0.15:
            self.counts["damaged files"] += damage(self.folder, draws)
        if self.is_mounted and draws.random() < 0.06:
            self.fill_or_free()
        if self.has("killed writers") and self.is_shared and draws.random() < 0.005:
            self.restart(run)

    def fill_or_free(self):
        if self.ballast.exists():
            self.ballast.unlink()
        else:
            fill_disk(self.ballast)
            self.counts["full disks"] += 1

    def note_strike(self, run, strike, pid):
        if strike.signal == signal.SIGSTOP:
            self.stopped = (run, psutil.Process(pid))
            self.counts["stopped writers"] += 1
        elif strike.is_for_run or pid == run.pid:
            self.restart(run)
        else:
            self.counts["killed workers"] += 1

    def release(self):
        run, process = self.stopped
        self.stopped, deadline = None, time.monotonic() + HANG_SECONDS
        with contextlib.suppress(psutil.NoSuchProcess):  # a worker may be ended at the end of its pass
            while process.status() not in ("stopped", "zombie") and time.monotonic() < deadline:
                os.sched_yield()  # the message comes just before the signal
            if process.pid != run.pid and self.draws.random() < 0.5:
                process.kill()
        os.killpg(run.pid, signal.SIGCONT)

    def restart(self, run):
        self.remove(run)
        self.counts["killed runs"] += 1
        self.start(run.job, self.strikes(may_stop=False) if self.draws.random() < 0.7 else {})

    def finish(self, run, stats):
        self.remove(run)
        if run.steps != len(self.expected[run.job]):
            raise Failure(f"{run.job} ended after {run.steps} batches")
        self.counts.update(hits=stats.hits, misses=stats.misses)

    def remove(self, run):
        self.runs.remove(run)
        run.end()
        if self.stopped and self.stopped[0] is run:
            self.stopped = None

    def check_recovery(self, job):
        """No lock has stayed, and no damage keeps an entry from being stored again."""
        self.ballast.unlink(missing_ok=True)
        self.runs.append(Run(job, self.options))
        while (stats := self.step(is_calm=True)) is None:
            pass
        has_room = not self.is_mounted or psutil.disk_usage(self.folder).free > 1 << 17
        if has_room and stats.hits < (EPOCHS - 1) * LENGTH:
            raise Failure(f"{job} did not recover: {stats}")


def run_cache_round(kind, draws):
    """The counts, or a Failure. The round has a process of its own, for its mount and its runs' orphans."""
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory(prefix="stoker-soak-") as root, ours, theirs:
        if (pid := os.fork()) == 0:
            try:
                theirs.send(play_and_clean_up(kind, draws, Path(root)))
            except BaseException:
                theirs.send(traceback.format_exc())
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        outcome = ours.recv() if ours.poll() else "the round died"
    if isinstance(outcome, str):
        raise Failure(outcome)
    return outcome


def play_and_clean_up(kind, draws, root):
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    current = Round(kind, draws, root)
    try:
        current.play()
    finally:
        for run in current.runs:
            run.end()
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
    return current.counts
