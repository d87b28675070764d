"""Rules that turn samples of the trainer and its workers into causes and remedies.

Each rule is a plain function that returns a Finding, or None if the fault is absent or cannot be judged.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

WAITING = 0.1  # share of the loop from which the trainer's waiting is a fault
MIN_LOOP_SECONDS = 1.0  # a shorter loop is mostly start-up
IDLE = 0.5  # a worker that wants a core for less than this share of the loop is mostly blocked
SATURATED = 0.75
QUEUEING = 0.25  # a worker that waits for a core for more of its time shows that there is none to spare
SHORT_LIFE_SECONDS = 5.0
COPIED_BYTES = 128 * 2**20  # Python's own objects account for less than this in a forked worker
LEAKED_BYTES = 64 * 2**20  # between the second quarter of a life and the last
OWN_CPU_COLUMNS = ("cpu_user", "cpu_system")
CPU_COLUMNS = (*OWN_CPU_COLUMNS, "cpu_children_user", "cpu_children_system")


@dataclasses.dataclass(frozen=True)
class Finding:
    """A problem that was diagnosed: what it is, what shows it, and what to do."""

    kind: str
    title: str
    evidence: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.title}. {self.evidence} {self.remedy}"


@dataclasses.dataclass(frozen=True)
class Series:
    """The samples of one process or thread in order of time, by the log's column names. NaN is unknown."""

    name: str
    columns: Mapping[str, Floats]
    host: str = ""
    is_thread: bool = False

    def known(self, *names: str) -> list[Floats]:
        """These columns, over the rows that have all of them."""
        rows = np.logical_and.reduce([np.isfinite(self.columns[name]) for name in names])
        return [self.columns[name][rows] for name in names]

    def growth(self, *names: str) -> float:
        """How much these counters rose in all."""
        return sum(float(values[-1] - values[0]) for name in names if len(values := self.known(name)[0]))


def diagnose(trainer: Series | None, workers: Sequence[Series]) -> list[Finding]:
    """Every finding about one loader. A worker that was replaced has several series of the same name."""
    everyone = [*workers] if trainer is None else [*workers, trainer]
    processes = [worker for worker in workers if not worker.is_thread] or everyone[len(workers) :]
    confined = confined_to_one_core(everyone)
    found = [confined, copy_on_write(processes), memory_leak(processes)]
    if trainer is not None:
        found += [restarts(trainer), bad_samples(trainer)]
        loop = trainer.growth("loop_seconds")
        waiting = min(trainer.growth("wait_seconds") / loop, 1.0) if loop >= MIN_LOOP_SECONDS else 0.0
        if waiting >= WAITING:
            saturated = workers_saturated(trainer, workers) if workers and not confined else None
            causes = [waiting_on_io(trainer, workers, waiting), saturated]
            found = [trainer_waits(trainer, workers, waiting), *causes, *found]
    return [finding for finding in found if finding is not None]


def trainer_waits(trainer: Series, workers: Sequence[Series], waiting: float) -> Finding:
    evidence = f"The trainer waited for batches during {waiting:.0%} of its loop."
    if not workers:
        remedy = "Set num_workers, so that batches are loaded while the trainer computes."
    elif _are_short_lived(trainer, workers):
        evidence += f" Its workers were started again and again, each for under {SHORT_LIFE_SECONDS:g} s."
        remedy = "Set persistent_workers=True."
    elif _waits_steadily(trainer):
        remedy = "Run `stoker profile` on the dataset: it finds the slow lines and the best settings."
    else:
        evidence += " The waits came in bursts."
        remedy = (
            "If the bursts open each epoch, set persistent_workers=True. "
            "Otherwise look for slow samples in loader.stats().slowest."
        )
    return Finding("trainer-waits", "The trainer waits for data", evidence, remedy)


def waiting_on_io(trainer: Series, workers: Sequence[Series], waiting: float) -> Finding | None:
    running, queued = _core_demand(trainer, workers or [trainer])
    # Workers also rest when they are ahead. That is ruled out only while the trainer is waiting for them.
    is_steady = workers and _waits_steadily(trainer) and not _are_short_lived(trainer, workers)
    limit = IDLE if is_steady else IDLE * waiting
    if not running + queued < limit or _share_the_gil(workers, running):
        return None
    if waiting > 0.5 and trainer.growth(*OWN_CPU_COLUMNS) > SATURATED * trainer.growth("time"):
        return None  # the trainer spends its wait computing, so the workers are not what holds it up
    who = "the workers" if workers else "its process"
    return Finding(
        "waiting-on-io",
        "Loading waits on I/O",
        f"Although the trainer waited, {who} computed for only {running:.0%} of the loop.",
        "Overlap reads with more workers or, on a map-style dataset, concurrency=16; or use faster storage. "
        "If only a few samples are slow (see loader.stats().slowest), set seed or in_order=False.",
    )


def workers_saturated(trainer: Series, workers: Sequence[Series]) -> Finding | None:
    running, queued = _core_demand(trainer, workers)
    evidence = f"The workers computed for {min(running, 1):.0%} of the loop"
    cheaper = "make each sample cheaper, or move augmentation to device_transform."
    if _share_the_gil(workers, running):
        evidence += ", which adds up to about one core: the threads take turns at the GIL."
        remedy = 'Use executor="process".'
    elif not running + queued >= SATURATED:
        return None
    elif queued > QUEUEING:
        evidence += f", and queued for a core for {min(queued, 1):.0%}."
        remedy = f'More workers here will not help. Give the job more cores, use executor="ray", {cheaper}'
    else:
        evidence += "."
        remedy = f"Raise num_workers if there are cores to spare, {cheaper}"
    return Finding("workers-saturated", "The workers are saturated", evidence, remedy)


def confined_to_one_core(everyone: Sequence[Series]) -> Finding | None:
    """Several processes that may only run on the same core. A core for each is deliberate, and fine."""
    tenants: dict[tuple[str, int], list[str]] = {}
    for series in everyone:
        allowed, on_host, core = series.known("cpus_allowed", "cpus_on_host", "cpu_num")
        confined = (allowed == 1) & (on_host > 1)
        if confined.any() and confined.mean() >= 0.5:
            tenants.setdefault((series.host, int(core[confined][-1])), []).append(series.name)
    crowded = [(core, names) for (_, core), names in tenants.items() if len(set(names)) > 1]
    if not crowded:
        return None
    core_number, names = max(crowded, key=lambda pair: len(pair[1]))
    return one_core(_listed(names), core_number)


def one_core(who: str, core: int) -> Finding:
    return Finding(
        "one-core",
        "Workers are confined to one core",
        f"CPU affinity keeps {who} on core {core}.",
        "Workers inherit the trainer's affinity. Look for taskset, the scheduler's CPU binding "
        "(--cpus-per-task), OMP_PROC_BIND and KMP_AFFINITY, or call os.sched_setaffinity in worker_init_fn.",
    )


def copy_on_write(workers: Sequence[Series]) -> Finding | None:
    """Private memory grows while resident memory does not: shared pages are being copied."""
    copied = [(size, worker.name) for worker in workers if (size := _copied_bytes(worker)) >= COPIED_BYTES]
    if not copied:
        return None
    return Finding(
        "copy-on-write",
        "Memory grows through copy-on-write",
        f"In {_listed([name for _, name in copied])}, up to {format_bytes(max(copied)[0])} that was shared "
        "with the trainer became a private copy.",
        "Reading a Python object writes its reference count, which copies its page. Keep the dataset's "
        "large lists in a stoker.SharedList, and its numbers in numpy arrays or tensors.",
    )


def memory_leak(workers: Sequence[Series]) -> Finding | None:
    """Memory whose floor keeps rising to the end, unlike a warm-up, a buffer or a mapped file."""
    leaks = [(rate, worker.name) for worker in workers if (rate := _leaked_bytes_a_second(worker))]
    if not leaks:
        return None
    return Finding(
        "memory-leak",
        "Memory keeps growing, as in a leak",
        f"The memory of {_listed([name for _, name in leaks])} grew by up to "
        f"{format_bytes(max(leaks)[0] * 3600)} an hour, and did not level off.",
        "Look for a cache or list that grows with each sample, and for files or decoders left open. "
        "Until then, persistent_workers=False gives worker processes a fresh start each epoch.",
    )


def restarts(trainer: Series) -> Finding | None:
    if not (count := int(trainer.known("restarts")[0].max(initial=0))):
        return None
    return Finding(
        "restarts",
        "Workers were restarted",
        f"Workers died or got stuck, and were replaced, {_times(count)}.",
        'The warnings of the "stoker" logger name each cause. SIGKILL is usually the out-of-memory killer: '
        "see the memory plots, and lower num_workers or max_buffer_bytes.",
    )


def bad_samples(trainer: Series) -> Finding | None:
    if not (count := int(trainer.known("errors")[0].max(initial=0))):
        return None
    return Finding(
        "errors",
        "Samples failed to load",
        f"Loading failed {_times(count)}.",
        "loader.errors lists the samples that were skipped or replaced. Repair or remove them.",
    )


def format_bytes(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1024)), 4)
    scaled = size / 1024**power
    return f"{scaled:.{int(scaled < 10 and power > 0)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * scale:,.0f} {unit}" if seconds * scale >= 100 else f"{seconds * scale:.3g} {unit}"


def printable(text: str) -> str:
    """One line, with control characters and undecodable bytes spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _waits_steadily(trainer: Series) -> bool:
    waited, looped = (np.diff(values) for values in trainer.known("wait_seconds", "loop_seconds"))
    return bool(looped[waited >= looped * WAITING / 2].sum() >= looped.sum() / 2)


def _are_short_lived(trainer: Series, workers: Sequence[Series]) -> bool:
    """Epochs so brief that the waits at their starts look steady."""
    starts_a_worker = len(workers) / max(1, len({worker.name for worker in workers}))
    if starts_a_worker < 3 or trainer.growth("restarts"):
        return False
    return max(worker.growth("time") for worker in workers) < SHORT_LIFE_SECONDS


def _core_demand(trainer: Series, workers: Sequence[Series]) -> tuple[float, float]:
    """The shares of the trainer's loop that a worker spent on a core and queueing for one, or NaN."""
    clock, loop = trainer.known("time", "loop_seconds")
    seconds = running = queued = 0.0
    for worker in workers:
        times, _ = worker.known("time", "cpu_user")
        if len(times) > 1 and len(clock) > 1:
            # Between epochs and during validation the workers rightly rest, so only the loop counts.
            seconds += float(np.ptp(np.interp(times[[0, -1]], clock, loop)))
            running += worker.growth(*CPU_COLUMNS)
            queued += worker.growth("cpu_queued")
    return (running / seconds, queued / seconds) if seconds else (math.nan, math.nan)


def _share_the_gil(workers: Sequence[Series], running: float) -> bool:
    threads = len({worker.name for worker in workers if worker.is_thread})
    return threads > 1 and SATURATED <= running * threads <= 1.25


def _copied_bytes(worker: Series) -> float:
    resident, private = worker.known("rss_bytes", "private_bytes")
    if len(resident) < 2:
        return 0.0
    if len(resident) > 2:  # by the last sample, those who shared its pages may simply have let go of them
        resident, private = resident[:-1], private[:-1]
    shared = resident - private
    peak = int(shared.argmax())  # shared batches and libraries first add to it
    return float(np.minimum(shared[peak] - shared[peak:], private[peak:] - private[peak]).max())


def _leaked_bytes_a_second(worker: Series) -> float:
    times, memory = worker.known("time", "anonymous_bytes")
    if not len(times):
        times, memory = worker.known("time", "rss_bytes")
    if len(times) < 8:
        return 0.0
    floors = np.array([quarter.min() for quarter in np.array_split(memory, 4)[1:]])
    starts = [quarter[0] for quarter in np.array_split(times, 4)[1:]]
    grown = floors[-1] - floors[0]
    if grown < LEAKED_BYTES or np.diff(floors).min() < grown / 5 or starts[-1] <= starts[0]:
        return 0.0
    return float(grown / (starts[-1] - starts[0]))


def _listed(names: Sequence[str]) -> str:
    *first, last = dict.fromkeys(names)
    if len(first) > 3:
        return f"{', '.join(first[:3])} and {len(first) - 2} others"
    return f"{', '.join(first)} and {last}" if first else last


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"
