"""Which settings `stoker profile` tries, in what order, and for how long."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from stoker.cli.host import Answer, BadTarget, Host
from stoker.cli.profile.cache_advice import CacheAdvice
from stoker.cli.report.logs import BadLog
from stoker.cli.report.summary import summarise
from stoker.diagnostics.findings import Finding
from stoker.rank_share import rank_share

NO_BATCH = "no batch"
_FOR_PROCESSES = ("multiprocessing_context", "sample_timeout")
FOR_WORKERS = (*_FOR_PROCESSES, "prefetch_factor", "timeout")  # arguments that a loader without any refuses
_PREFETCH = "prefetch_next_epoch"
_FROM_LOGS = ("copy-on-write", "memory-leak", "restarts", "errors")
_LINES_SHARE, _WATCH_SHARE, _LEAST_TRIALS_SHARE = 0.1, 0.2, 0.5  # of the budget
_CACHE_SHARE, _SLOW_CACHE_SHARE = 0.04, 0.2  # the second is for samples too slow for an answer in the first
_SHORTEST_TRIAL = 0.4
_BATCHES_A_TRIAL = 3
_MARGIN = 1.1  # a more demanding setting has to win by this much
_THREADS_MARGIN = 1.3  # and threads, which need a thread-safe dataset, by this much more
_FINALISTS, _FINALS_WORTH = 3, 4  # the best few are tried again, for the time of this many trials
# Without workers, loading adds to every step. That is right only if it adds next to nothing,
# or if workers take longer even with a step, as long as the loading or longer, to hide behind.
_NEGLIGIBLE_SECONDS, _STEP_SECONDS = 5e-4, 0.02
_MOST_WORKERS = 32
_CONCURRENCY = (16, 64)
_BRIEF_JOB_SECONDS = 10.0


@dataclasses.dataclass(frozen=True)
class Facts:
    """What the user's loader is, which decides the settings that it allows."""

    arguments: dict[str, str]  # those that every trial keeps, as source code
    workers: int | None  # of the user's loader
    is_stream: bool
    is_plain: bool  # map-style and without a state, so any thread or worker may load any sample
    is_auto: bool = False
    has_set_epoch: bool = False
    is_read_in_chunks: bool = False

    def call(self, setting: Setting) -> str:
        arguments = ", ".join(f"{name}={code}" for name, code in self._arguments_for(setting).items())
        return f"stoker.DataLoader(dataset, {arguments})"

    def options(self, setting: Setting) -> dict[str, str]:
        """Those that suit the call but that no trial can judge, as source code, and what each does."""
        given, options = self._arguments_for(setting), {}
        if self._allows_auto(setting) and not self.is_auto:
            options['num_workers="auto"'] = (
                "fits the count to the training step as it runs, and implies a seed"
            )
        if self._allows_auto(setting) and not self.has_set_epoch and _PREFETCH not in given:
            seed = "" if _has_seed(given) else ", seed=0"
            instead = " (the seed replaces generator=)" if seed and "generator" in given else ""
            options[f"{_PREFETCH}=True{seed}"] = (
                f"starts on each epoch before the trainer asks for it{instead}"
            )
        return options

    def _allows_auto(self, setting: Setting) -> bool:
        return (
            (self.is_plain or self.is_read_in_chunks)
            and setting.workers > 0
            and setting.executor == "process"
        )

    def _arguments_for(self, setting: Setting) -> dict[str, str]:
        dropped = () if setting.workers else FOR_WORKERS
        given = {name: code for name, code in self.arguments.items() if name not in dropped}
        given |= {name: repr(value).replace("'", '"') for name, value in setting.arguments().items()}
        if self.is_auto and self._allows_auto(setting):
            given["num_workers"] = '"auto"'
        if not (setting.workers and _has_seed(given)):
            given.pop(_PREFETCH, None)
        return given


def _has_seed(arguments: dict[str, str]) -> bool:
    return "seed" in arguments or arguments["num_workers"] == '"auto"'


@dataclasses.dataclass(frozen=True)
class Setting:
    """One combination of loader arguments to try."""

    workers: int
    library: str = "stoker"
    executor: str = "process"
    concurrency: int = 1
    is_seeded: bool = False  # which lets any worker take any batch

    def arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {"num_workers": self.workers}
        arguments |= {"persistent_workers": True} if self.workers else {}
        arguments |= {"executor": self.executor} if self.executor != "process" else {}
        arguments |= {"concurrency": self.concurrency} if self.concurrency > 1 else {}
        return arguments | ({"seed": 0} if self.is_seeded else {})

    def __str__(self) -> str:
        shown = {name: value for name, value in self.arguments().items() if name != "persistent_workers"}
        return ", ".join(f"{name}={value}" for name, value in shown.items())

    @property
    def is_threaded(self) -> bool:
        return self.concurrency > 1 or self.executor == "thread"

    @property
    def demands(self) -> tuple[Any, ...]:
        """Sorts first what asks least of the dataset and of the machine."""
        return self.is_threaded, self.is_seeded, self.workers == 0, self.workers, self.concurrency


@dataclasses.dataclass(frozen=True)
class Trial:
    """What was measured with one setting."""

    setting: Setting
    seconds: float
    samples_per_second: float = 0.0
    first_batch_seconds: float = 0.0
    batch_seconds: float = 0.0
    is_steady: bool = False  # there were enough batches to leave start-up out of the rate
    problem: str = ""

    def merged(self, again: Trial) -> Trial:
        if not again.samples_per_second or again.problem:
            return self if again.problem.startswith(NO_BATCH) else again
        if not self.is_steady:
            return again
        seconds = self.seconds + again.seconds
        rate = (self.samples_per_second * self.seconds + again.samples_per_second * again.seconds) / seconds
        first = min(self.first_batch_seconds, again.first_batch_seconds)
        each = self.batch_seconds * self.samples_per_second / rate
        return Trial(self.setting, seconds, rate, first, each, is_steady=True)


def recommended(trials: Sequence[Trial]) -> Trial | None:
    """The least demanding of the fastest, preferring one that loads while the trainer computes."""
    best = _least_demanding(trials)
    if best is None or best.setting.workers or best.batch_seconds < _NEGLIGIBLE_SECONDS:
        return best
    ahead = _least_demanding([trial for trial in trials if trial.setting.workers])
    return ahead if ahead and ahead.batch_seconds < 2 * best.batch_seconds + _STEP_SECONDS else best


def _least_demanding(trials: Sequence[Trial]) -> Trial | None:
    rates = {t: t.samples_per_second / (_THREADS_MARGIN if t.setting.is_threaded else 1) for t in trials}
    good = [trial for trial, rate in rates.items() if rate * _MARGIN >= max(rates.values())]
    return min(good, key=lambda trial: trial.setting.demands, default=None)


class Search:
    """The search of `stoker profile` for the fastest setting, within a budget of seconds."""

    def __init__(self, host: Host, batch_size: int, budget: float, show: Callable[[str], None]) -> None:
        self._host, self._batch_size, self._budget, self._show = host, batch_size, budget, show
        answer = self._run("facts", _BRIEF_JOB_SECONDS)
        if answer.value is None:
            raise BadTarget(answer.error or "reading the loader's arguments took too long")
        self.facts: Facts = answer.value
        self.trials: list[Trial] = []
        self.lines: list[dict[str, Any]] = []
        self.findings: list[Finding] = []
        self.cache: CacheAdvice | None = None
        self.untried = 0
        # "dataset" and "batch", if those draw from a generator that threads share.
        self.draws: set[str] = set()
        self._deadline = time.monotonic() + budget
        self._cores = min(rank_share().whole_cores, _MOST_WORKERS)

    def run(self) -> None:
        self._show("Timing the dataset's lines")
        self.lines = self._run("lines", _LINES_SHARE * self._budget).value or []
        if self.facts.is_plain:
            self.draws = self._run("draws", _LINES_SHARE * self._budget).value or set()
        self._diagnose()  # which may overrun on a busy machine
        self._deadline = max(self._deadline, time.monotonic() + _LEAST_TRIALS_SHARE * self._budget)
        if self.facts.is_plain:
            self._try_a_cache()
        least = _SHORTEST_TRIAL
        while waiting := self._waiting():
            if self._left() < min(least, _SHORTEST_TRIAL) and self.trials:
                self.untried = len(waiting)
                return
            seconds = min(max(self._left() / (len(waiting) + _FINALS_WORTH), least), self._left())
            self.trials.append(trial := self._try(waiting[0], seconds))
            if trial.first_batch_seconds:
                least = max(least, min(_BATCHES_A_TRIAL * trial.first_batch_seconds, self._budget / 4))
            elif not self.ranked("stoker") and trial.problem.startswith(NO_BATCH):
                least = 2 * seconds
                if self._left() > seconds:
                    self.trials.pop()  # again, for longer
        self._try_the_best_again(least)

    def ranked(self, library: str) -> list[Trial]:
        """The trials that gave the right data, fastest first."""
        sound = [trial for trial in self.trials if trial.setting.library == library and not trial.problem]
        if self._found("unsharded-stream"):
            sound = [trial for trial in sound if trial.setting.workers <= 1]
        return sorted(sound, key=lambda trial: -trial.samples_per_second)

    def _waiting(self) -> list[Setting]:
        """The most telling first, since the budget may end early."""
        facts, cores = self.facts, self._cores
        usual = 1 if self._found("unsharded-stream") else cores
        can_overlap = facts.is_plain and "dataset" not in self.draws
        overlapped = [Setting(cores, concurrency=count) for count in _CONCURRENCY if can_overlap]
        waits = self._found("waiting-on-io") or self._found("slow-samples")
        likeliest = overlapped[0] if overlapped and self._found("waiting-on-io") else Setting(usual)
        torchs = Setting(usual if facts.workers is None else facts.workers, "torch")
        settings = [likeliest, torchs, Setting(usual), Setting(usual, "torch")]
        is_seeded = facts.is_auto or "seed" in facts.arguments or "generator" in facts.arguments
        if facts.is_plain and not is_seeded and self._found("slow-samples"):
            settings.append(Setting(min(4 * cores, 2 * _MOST_WORKERS), is_seeded=True))
        settings += overlapped if waits else []
        if not {*_FOR_PROCESSES, "worker_init_fn"} & set(facts.arguments):
            settings += [Setting(0), Setting(0, "torch")]
            settings += [Setting(cores, executor="thread")] if facts.is_plain and not self.draws else []
        settings += overlapped[:1]
        counts = [cores, 2 * cores, cores // 2, cores // 4, facts.workers or 0, 4 * cores * waits]
        for count in [1] if self._found("unsharded-stream") else counts:
            if 0 < count <= 2 * _MOST_WORKERS:
                settings += [Setting(count), Setting(count, "torch")]
        tried = {trial.setting for trial in self.trials}
        return [setting for setting in dict.fromkeys(settings) if setting not in tried]

    def _try(self, setting: Setting, seconds: float) -> Trial:
        self._show(f"Trying {setting.library}, {setting}")
        answer = self._run("rate", seconds, setting)
        problem = answer.error or ("" if answer.value else f"{NO_BATCH} in {seconds:.2g} s")
        return dataclasses.replace(Trial(setting, seconds, *(answer.value or ())), problem=problem)

    def _try_the_best_again(self, least: float) -> None:
        """Among many short trials, the winner may only have been lucky."""
        finalists = [*self.ranked("stoker")[: _FINALISTS - 1], *self.ranked("torch")[:1]]
        if finalists and (seconds := self._left() / len(finalists)) >= least:
            for trial in finalists:
                self.trials[self.trials.index(trial)] = trial.merged(self._try(trial.setting, seconds))

    def _diagnose(self) -> None:
        self._show("Looking for faults")
        seconds, workers = _WATCH_SHARE * self._budget, max(2, self.facts.workers or min(self._cores, 8))
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(BadLog):  # it may log nothing
            found, samples = self._run("watch", seconds, workers, folder, seconds).value or ((), 0)
            self.findings += found
            for each in summarise(Path(folder)).findings:
                if each.kind in _FROM_LOGS:
                    self.findings.append(Finding(each.kind, each.title, each.evidence[0], each.remedy))
        if self.facts.is_stream and samples and not self._found("unsharded-stream"):
            finding = self._host.run("duplicates.find", seconds, self._batch_size).value
            self.findings += [finding] if finding else []

    def _try_a_cache(self) -> None:
        self._show("Looking for work that every epoch repeats")
        answer = self._run("cache", _SLOW_CACHE_SHARE * self._budget, _CACHE_SHARE * self._budget)
        if answer.value and answer.value.is_worthwhile and not answer.error:
            self.cache = answer.value

    def _found(self, kind: str) -> bool:
        return any(finding.kind == kind for finding in self.findings)

    def _run(self, job: str, seconds: float, *arguments: Any) -> Answer:
        return self._host.run(f"profile.jobs.{job}", seconds, self._batch_size, *arguments)

    def _left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())
