"""Rules that turn `Stats` into findings, and into one sentence."""

from __future__ import annotations

import dataclasses
import math

from stoker.diagnostics.counters import LONG_SECONDS, LongSamples
from stoker.diagnostics.findings import QUEUEING, SATURATED, SPARE_CORES, WAITING, Finding, format_seconds
from stoker.diagnostics.stats import Stats, share, stage_name

_BLOCKED = 0.6
_OUTLIER_RATIO = 20
_OUTLIERS_COUNT, _OUTLIERS_TIME = 0.1, 0.2  # at most this share of the samples, at least this of the time
_CHEAP_BATCH_SECONDS = 3e-4  # about what it costs to receive one from a worker
_SMALL_COPY_SECONDS = 5e-4  # a host that competes for the GIL takes up to this to issue a batch's copies
# The fields of `Circumstances` that are logged, so that the report's remedies suit the loader.
LOGGED_OPTIONS = (
    "is_stream",
    "is_bound",
    "is_seeded",
    "has_generator",
    "is_persistent",
    "is_auto",
    "can_be_auto",
    "prefetches_next_epoch",
    "can_prefetch_next_epoch",
    "concurrency",
)


@dataclasses.dataclass(frozen=True)
class Circumstances:
    """What a loader's remedy depends on, besides its `Stats`.

    The methods word remedies for `stats()` and the report alike. They name no option that the loader would
    refuse, that would do nothing, or that is already on, and give "" if none is left.
    """

    long_samples: LongSamples = dataclasses.field(default_factory=LongSamples)
    concurrency: int = 1
    has_threads: bool = False
    is_persistent: bool = False
    is_stream: bool = False
    is_bound: bool = False  # each batch has to go to one particular worker
    cores: float = math.inf  # that the workers share, if they are on this host
    is_auto: bool = False  # num_workers="auto"
    can_be_auto: bool = False
    is_seeded: bool = False
    prefetches_next_epoch: bool = False
    can_prefetch_next_epoch: bool = False  # it would have an effect, once a seed is given
    has_generator: bool = False  # beside which `seed` is refused

    def log_columns(self) -> dict[str, float]:
        """Its part of the trainer's row in the monitor's log."""
        cores = {"cores": self.cores} if math.isfinite(self.cores) else {}
        return {name: int(getattr(self, name)) for name in LOGGED_OPTIONS} | cores

    def some_workers(self) -> str:
        return 'num_workers="auto"' if self.can_be_auto else "num_workers"

    def more_workers(self) -> str:
        if self.is_auto:
            return ""
        return 'add workers (num_workers="auto" finds how many)' if self.can_be_auto else "add workers"

    def overlapping(self) -> str:
        """How to have more reads under way at once."""
        raised = ["concurrency"] * (not self.is_stream) + ["num_workers"] * (not self.is_auto)
        auto = ' (or set num_workers="auto")' if self.can_be_auto and not self.is_auto else ""
        return f"raise {' or '.join(raised)}{auto}" if raised else ""

    def remedy_for_io(self) -> str:
        if overlapping := self.overlapping():
            return f"{overlapping.capitalize()} to overlap more reads, or use faster storage."
        return "Use faster storage."

    def unbinding(self) -> str:
        """How to keep one slow batch from holding up the other workers."""
        if not self.is_bound:
            return ""
        # A dataset that cannot have "auto" has a state, which binds its batches with a seed too.
        helps = self.can_be_auto and not self.is_seeded
        return f"set {self._seed()} or in_order=False" if helps else "set in_order=False"

    def earlier_start(self) -> str:
        """The options that shorten the wait for an epoch's first batch."""
        if self.prefetches_next_epoch:
            return ""
        options = [] if self.is_persistent else ["persistent_workers=True"]
        if self.can_prefetch_next_epoch:
            seed = "" if self.is_seeded or self.is_auto else f" with {self._seed()}"
            options.append(f"prefetch_next_epoch=True{seed}")
        return ", or ".join(options)

    def _seed(self) -> str:
        return "seed= (in place of generator=)" if self.has_generator else "seed="


def explained(stats: Stats, loader: Circumstances | None = None) -> Stats:
    """With the findings that follow from its numbers, and the bottleneck. A pipeline has no `loader`."""
    if not stats.batches:
        return stats
    # The host does not wait for a device, so a slow device stage may show only on the trainer's stream.
    if (stalled := share(stats.device_wait_seconds, stats.loop_seconds)) >= max(WAITING, stats.wait_fraction):
        cause = _stage_at_fault(stats) if loader is None else _device_at_fault(stats)
        sentence = f"The trainer's stream on the device waits for {stalled:.0%} of the loop, {cause}."
        return dataclasses.replace(stats, bottleneck=sentence)
    waiting = f"{stats.wait_fraction:.0%} of its loop"
    if stats.wait_fraction < WAITING:
        sentence = f"The trainer is the bottleneck: it waits for data for only {waiting}."
        return dataclasses.replace(stats, bottleneck=sentence)
    findings = stats.findings
    if loader is None:
        cause = _stage_at_fault(stats)
    elif _waits_for_device(stats):
        cause = _device_at_fault(stats)
    elif found := slow_samples(stats, loader):
        findings += (found,)
        slow = next((slow for slow in stats.slowest if not slow.is_first), stats.slowest[0])
        what = "pauses of the stream, as at" if loader.is_stream else "a few slow samples, such as"
        cause = f"held up by {what} {slow.name}"
    elif found := waiting_on_io(stats, loader):
        findings += (found,)
        cause = f"because fetching samples waits on I/O: {loader.overlapping() or 'use faster storage'}"
    else:
        cause = _step_at_fault(stats, loader)
    sentence = f"The trainer waits for {waiting}, {cause}."
    return dataclasses.replace(stats, findings=findings, bottleneck=sentence)


def slow_samples(stats: Stats, loader: Circumstances) -> Finding | None:
    """Any long run has some hiccups, so it is their share of the time that counts."""
    total = stats.fetch_seconds * loader.concurrency
    for least, count, seconds in loader.long_samples.tails():
        if count > _OUTLIERS_COUNT * stats.samples or seconds < _OUTLIERS_TIME * total:
            continue
        usual = max(0.0, total - seconds) / (stats.samples - count)
        if least < _OUTLIER_RATIO * usual:
            continue
        named = [slow for slow in stats.slowest if not slow.is_first and slow.seconds >= LONG_SECONDS]
        examples = "".join(f" {slow.name} took {format_seconds(slow.seconds)};" for slow in named[:3])
        return Finding(
            "slow-samples",
            "The stream pauses at a few samples" if loader.is_stream else "A few samples are slow",
            f"They take {min(seconds / total, 1):.0%} of the time in the dataset:{examples} "
            f"the others average {format_seconds(usual)}.",
            _remedy_for_slow_samples(loader),
        )
    return None


def _remedy_for_slow_samples(loader: Circumstances) -> str:
    if loader.is_stream:
        raised = "prefetch_factor" if loader.is_auto else "num_workers or prefetch_factor"
        return (
            "Opening a file, filling a shuffle buffer or a batched map does that. "
            f"Raise {raised}, so that other batches are ready meanwhile."
        )
    if overlap := loader.unbinding() or loader.more_workers():
        return f"Repair or cache them, or {overlap} so that other batches are loaded meanwhile."
    return "Repair or cache them."


def waiting_on_io(stats: Stats, loader: Circumstances) -> Finding | None:
    loading = stats.fetch_seconds + stats.collate_seconds + stats.transform_seconds
    if stats.blocked_fraction < _BLOCKED or stats.fetch_seconds < loading / 2 or _workers_rest(stats):
        return None
    return Finding(
        "waiting-on-io",
        "Loading waits on I/O",
        f"For {stats.blocked_fraction:.0%} of the time in the dataset, nothing was being computed.",
        loader.remedy_for_io(),
    )


def _workers_rest(stats: Stats) -> bool:
    return bool(stats.worker_busy) and max(stats.worker_busy) < SATURATED / 2


def _waits_for_device(stats: Stats) -> bool:
    loading = stats.fetch_seconds + stats.collate_seconds + stats.transform_seconds + stats.transfer_seconds
    return stats.device_seconds > max(loading / max(1, len(stats.worker_busy)), stats.wait_seconds / 2)


def _device_at_fault(stats: Stats) -> str:
    if stats.device_copy_seconds > stats.device_seconds / 2:
        if (each := stats.device_copy_seconds / stats.batches) < _SMALL_COPY_SECONDS:
            return (
                f"mostly for the device stage's copies, though they take only {format_seconds(each)} a "
                "batch, much of it a fixed cost: use larger batches or fewer tensors, or copy in your loop"
            )
        return "mostly for the device stage's copies: send fewer bytes, such as uint8 in place of floats"
    return "mostly for the device stage's transform: make device_transform cheaper"


def _step_at_fault(stats: Stats, loader: Circumstances) -> str:
    steps = {
        "fetching samples from the dataset": stats.fetch_seconds,
        "collating": stats.collate_seconds,
        "batch_transform": stats.transform_seconds,
        "sending batches to the trainer": stats.transfer_seconds,
    }
    step, total, busy = max(steps, key=steps.__getitem__), sum(steps.values()), stats.worker_busy
    if not busy:
        if (each := stats.wait_seconds / stats.batches) < _CHEAP_BATCH_SECONDS:
            return f"though only {format_seconds(each)} a batch, which workers would not save"
        return f"mostly for {step}, with no workers: set {loader.some_workers()}"
    if _waits_at_the_start(stats):
        remedy = f": over several epochs, set {options}" if (options := loader.earlier_start()) else ""
        return f"mostly for the first batch of a pass{remedy}"
    if loader.is_stream and (idle := sum(each < max(busy) / 5 for each in busy)):
        return f"and the stream leaves {idle} of {len(busy)} workers with little to do: give it more shards"
    if _workers_rest(stats):
        return "though the workers are mostly idle: the time goes to the sampler or to receiving batches"
    if loader.has_threads:
        remedy = 'make it cheaper, or use executor="process" if it holds the GIL'
    elif stats.queued_fraction > QUEUEING:
        remedy = "make it cheaper or find more cores, since they already queue for one"
    elif sum(busy) * (1 - stats.blocked_fraction) > loader.cores - SPARE_CORES:
        remedy = f"make it cheaper or find more cores, since they already use this rank's {loader.cores:.3g}"
    elif more := loader.more_workers():
        remedy = f"{more} or make it cheaper"
    else:
        remedy = 'make it cheaper, since num_workers="auto" adds workers only while they help and fit'
    return f"because the workers spend {steps[step] / (total or 1):.0%} of their time on {step}: {remedy}"


def _waits_at_the_start(stats: Stats) -> bool:
    later = stats.wait_seconds - stats.start_seconds
    keeps_up = later < WAITING * (stats.loop_seconds - stats.start_seconds)
    return stats.start_seconds > later and (keeps_up or _workers_rest(stats))


def _stage_at_fault(stats: Stats) -> str:
    number, stage = max(enumerate(stats.stages), key=lambda pair: pair[1].busy)
    if stage.busy < stats.wait_fraction / 4:
        return "though no stage is busy: the time goes to starting workers and to passing items on"
    return f"mostly for {stage_name(number, stage.name)}, which is busy for {stage.busy:.0%} of it"
