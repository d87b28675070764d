"""Rules that turn what the trainer and its workers used into causes and remedies.

Each rule is a plain function that returns a Finding, or None if the fault is absent or cannot be judged.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from stoker.cli.report.usage import COPIED_BYTES, LEAKED_BYTES, SHORT_LIFE_SECONDS, Demand, Loop, Usage
from stoker.diagnostics.bottleneck import Circumstances
from stoker.diagnostics.findings import (
    QUEUEING,
    SATURATED,
    SPARE_CORES,
    WAITING,
    Finding,
    format_bytes,
    one_core,
)

MIN_LOOP_SECONDS = 1.0  # a shorter loop is mostly start-up
_IDLE = 0.5  # a worker that wants a core for less than this share of the loop is mostly blocked
_EPOCHS_TO_TELL = 3
# Where the log does not give the loader's options, a remedy says when it applies.
_IF_AUTO = ' For a map-style dataset without a state, on processes or Ray, num_workers="auto" sets the count.'
_IF_PREFETCH = (
    "prefetch_next_epoch=True, which needs seed= and a map-style dataset without a state or a set_epoch"
)


class Load(NamedTuple):
    """The mean over all worker-seconds of some part of the loop. NaN if there were none."""

    running: float  # a worker's share of that time on a core
    queued: float
    workers: float

    @property
    def wanted(self) -> float:
        return self.running + self.queued

    @property
    def cores(self) -> float:
        return self.running * self.workers


class Run:
    """One loader's trainer and workers, with what several rules ask about them."""

    def __init__(self, loop: Loop, trainer: Usage, workers: Sequence[Usage]) -> None:
        self.loop, self.trainer, self.workers = loop, trainer, workers
        self.options = loop.options or Circumstances()
        is_judged = loop.seconds >= MIN_LOOP_SECONDS
        self.waiting = min(loop.wait_seconds / loop.seconds, 1.0) if is_judged else 0.0
        # The first worker is never retired, so its lives are the epochs, unless it died.
        lowest = min((worker.log.worker or 0 for worker in workers), default=0)
        firsts = [worker for worker in workers if worker.log.worker == lowest]
        renewals = sum(each.lives for each in firsts) - loop.restarts
        self.has_new_workers_each_epoch = renewals > 1
        is_brief = sum(each.brief_seconds for each in firsts) >= sum(each.seconds for each in firsts) / 2
        self.has_brief_epochs = is_brief and renewals >= _EPOCHS_TO_TELL
        later = loop.wait_seconds - loop.start_seconds
        keeps_up = later < WAITING * (loop.seconds - loop.start_seconds)
        self.waits_at_the_start = bool(workers) and loop.start_seconds > later and keeps_up
        # The waits at the starts of brief epochs only look steady.
        self.is_steady = loop.waits_steadily and not (self.has_brief_epochs or self.waits_at_the_start)
        self.load_while_waiting = _load(workers or [trainer], while_waiting=True)
        self.load = self.load_while_waiting if self.is_steady and workers else _load(workers or [trainer])

    @property
    def shares_the_gil(self) -> bool:
        return self.has_threads and self.load.workers > 1.5 and SATURATED <= self.load.cores <= 1.25

    @property
    def has_threads(self) -> bool:
        return any(worker.is_thread for worker in self.workers)

    @property
    def is_on_ray(self) -> bool:
        has_no_share = self.loop.options is not None and math.isnan(self.loop.cores) and not self.has_threads
        return has_no_share or any(worker.log.host != self.trainer.log.host for worker in self.workers)

    @property
    def cores(self) -> float:
        """Those that the trainer and its worker processes share: the rank's, or else those allowed."""
        if self.has_threads or self.is_on_ray:
            return math.inf
        allowed = max(each.cpus_allowed for each in (self.trainer, *self.workers)) or math.inf
        return allowed if math.isnan(self.loop.cores) else self.loop.cores

    @property
    def note_on_auto(self) -> str:
        return _IF_AUTO if self.loop.options is None and not self.has_threads else ""


def diagnose(loop: Loop | None, trainer: Usage | None, workers: Sequence[Usage]) -> list[Finding]:
    """Every finding about one loader. A worker that moved to another host has a `Usage` for each."""
    everyone = [*workers] if trainer is None else [*workers, trainer]
    processes = [worker for worker in workers if not worker.is_thread] or everyone[len(workers) :]
    confined = confined_to_one_core(everyone)
    options = loop.options if loop else None
    found = [confined, copy_on_write(processes), memory_leak(processes, options)]
    if loop is not None and trainer is not None:
        run = Run(loop, trainer, workers)
        found += [restarts(run), bad_samples(run)]
        if run.waiting >= WAITING:
            saturated = workers_saturated(run) if workers and not confined else None
            found = [trainer_waits(run), waiting_on_io(run), saturated, *found]
    return [finding for finding in found if finding is not None]


def trainer_waits(run: Run) -> Finding:
    evidence = f"The trainer waited for batches during {run.waiting:.0%} of its loop."
    slow_samples = "for slow samples in loader.stats().slowest."
    if not run.workers:
        remedy = f"Set {run.options.some_workers()}, so that batches are loaded while the trainer computes."
        remedy += run.note_on_auto
    elif run.is_steady:
        remedy = "Run `stoker profile` on the dataset: it finds the slow lines and the best settings."
    elif run.has_brief_epochs or run.waits_at_the_start:
        if run.has_brief_epochs:
            evidence += f" Its workers were started again and again, each for under {SHORT_LIFE_SECONDS:g} s."
        else:
            evidence += " Most of that was for the first batch of a pass."
        remedy = f"Set {options}." if (options := _earlier_start(run)) else "Make the passes longer."
    else:
        evidence += " The waits came in bursts."
        if run.loop.options is None and not run.has_new_workers_each_epoch:
            evidence += " The workers were persistent, or there was only one epoch."
        is_ruled_out = run.loop.start_seconds < run.loop.wait_seconds / 4
        if not is_ruled_out and (options := _earlier_start(run)):
            remedy = f"If the bursts open each epoch, set {options}. Otherwise look {slow_samples}"
        else:
            remedy = f"Look {slow_samples}"
    return Finding("trainer-waits", "The trainer waits for data", evidence, remedy)


def waiting_on_io(run: Run) -> Finding | None:
    # Workers also rest when they are ahead. That is ruled out only while the trainer is waiting for them.
    limit = _IDLE if run.is_steady and run.workers else _IDLE * run.waiting
    if not run.load.wanted < limit or run.load_while_waiting.wanted >= _IDLE or run.shares_the_gil:
        return None
    if run.waits_at_the_start:
        return None  # after a pass's first batch the workers keep up
    if run.waiting > 0.5 and run.loop.busy_cores > SATURATED:
        return None  # the trainer spends its wait computing, so the workers are not what holds it up
    if run.loop.options is None:
        remedy = "Overlap reads with more workers or, on a map-style dataset, concurrency=16; "
        remedy += f"or use faster storage.{run.note_on_auto}"
        unbinding = "set seed= or in_order=False"
    else:
        remedy, unbinding = run.options.remedy_for_io(), run.options.unbinding()
    if unbinding:
        remedy += f" If only a few samples are slow (see loader.stats().slowest), {unbinding}."
    who = "the workers" if run.workers else "its process"
    evidence = f"Although the trainer waited, {who} computed for only {run.load.running:.0%} of the loop."
    return Finding("waiting-on-io", "Loading waits on I/O", evidence, remedy)


def workers_saturated(run: Run) -> Finding | None:
    load, used = run.load, run.load.cores + run.loop.busy_cores
    evidence = f"The workers computed for {min(load.running, 1):.0%} of the loop"
    cheaper = "make each sample cheaper, or move augmentation to device_transform."
    ray = "" if run.is_on_ray else 'use executor="ray", '
    no_cores = f"More workers here will not help. Give the job more cores, {ray}{cheaper}"
    if run.shares_the_gil:
        evidence += ", which adds up to about one core: the threads take turns at the GIL."
        remedy = 'Use executor="process".'
    elif not load.wanted >= SATURATED:
        return None
    elif load.queued > QUEUEING:
        evidence += f", and queued for a core for {min(load.queued, 1):.0%}."
        remedy = no_cores
    elif abs(used - run.cores) < SPARE_CORES:  # far more shows that they do not share those cores
        evidence += f". With the trainer they used {min(used, run.cores):.1f} of {run.cores:.3g} cores."
        remedy = no_cores
    elif run.options.is_auto:
        evidence += ', and num_workers="auto" added no more.'
        remedy = f"Give the job more cores or memory, {cheaper}"
    else:
        evidence += "."
        auto = ' or set it to "auto"' if run.options.can_be_auto else ""
        remedy = f"Raise num_workers{auto} if there are cores to spare, {cheaper}{run.note_on_auto}"
    return Finding("workers-saturated", "The workers are saturated", evidence, remedy)


def confined_to_one_core(everyone: Sequence[Usage]) -> Finding | None:
    """Several processes that may only run on the same core. A core for each is deliberate, and fine."""
    tenants: dict[tuple[str, int], list[str]] = defaultdict(list)
    for each in everyone:
        if each.only_core is not None:
            tenants[each.log.host, each.only_core].append(each.name)
    crowded = [(core, names) for (_, core), names in tenants.items() if len(set(names)) > 1]
    if not crowded:
        return None
    core_number, names = max(crowded, key=lambda pair: len(pair[1]))
    return one_core(_listed(names), core_number)


def copy_on_write(processes: Sequence[Usage]) -> Finding | None:
    copied = [(each.copied_bytes, each.name) for each in processes if each.copied_bytes >= COPIED_BYTES]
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


def memory_leak(processes: Sequence[Usage], options: Circumstances | None) -> Finding | None:
    """A life that was retired early may still have been warming up, to where a longer one levelled off."""
    sound = max(filter(None, (each.longest_without_leak for each in processes)), default=None)
    leaks = [
        (life.leaked_bytes_a_second, each.name)
        for each in processes
        for life in each.leaks
        if not sound or life.seconds > sound.seconds / 2 or life.peak_bytes > sound.peak_bytes + LEAKED_BYTES
    ]
    if not leaks:
        return None
    remedy = "Look for a cache or list that grows with each sample, and for files or decoders left open."
    if processes[0].log.worker is not None and (options is None or options.is_persistent):
        also = " and prefetch_next_epoch=False" if options and options.prefetches_next_epoch else ""
        remedy += f" Until then, set persistent_workers=False{also} for fresh worker processes each epoch."
    return Finding(
        "memory-leak",
        "Memory keeps growing, as in a leak",
        f"The memory of {_listed([name for _, name in leaks])} grew by up to "
        f"{format_bytes(max(leaks)[0] * 3600)} an hour, and did not level off.",
        remedy,
    )


def restarts(run: Run) -> Finding | None:
    if not run.loop.restarts:
        return None
    lower = "max_buffer_bytes" if run.options.is_auto else "num_workers or max_buffer_bytes"
    return Finding(
        "restarts",
        "Workers were restarted",
        f"Workers died or got stuck, and were replaced, {_times(run.loop.restarts)}.",
        'The warnings of the "stoker" logger name each cause. SIGKILL is usually the out-of-memory killer: '
        f"see the memory plots, and lower {lower}.",
    )


def bad_samples(run: Run) -> Finding | None:
    if not run.loop.errors:
        return None
    return Finding(
        "errors",
        "Samples failed to load",
        f"Loading failed {_times(run.loop.errors)}.",
        "loader.errors lists the samples that were skipped or replaced. Repair or remove them.",
    )


def _earlier_start(run: Run) -> str:
    if run.loop.options is not None:
        return run.options.earlier_start()
    return f"persistent_workers=True, or {_IF_PREFETCH}" if run.has_new_workers_each_epoch else _IF_PREFETCH


def _load(processes: Sequence[Usage], *, while_waiting: bool = False) -> Load:
    by_number: dict[int | None, list[Demand]] = defaultdict(list)
    for each in processes:
        by_number[each.log.worker].append(each.demand_while_waiting if while_waiting else each.demand)
    demands = [Demand.total(hosts) for hosts in by_number.values()]
    alive, running, queued = Demand.total(demands)
    if alive <= 0:
        return Load(math.nan, math.nan, math.nan)
    return Load(running / alive, queued / alive, alive / max(demand.alive for demand in demands))


def _listed(names: Sequence[str]) -> str:
    *first, last = dict.fromkeys(names)
    if len(first) > 3:
        return f"{', '.join(first[:3])} and {len(first) - 2} others"
    return f"{', '.join(first)} and {last}" if first else last


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"
