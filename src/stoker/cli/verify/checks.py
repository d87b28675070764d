"""The runs that `stoker verify` makes, and their comparison."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from stoker.cli.host import Answer, BadTarget, Host
from stoker.cli.verify.causes import changed_after_delivery, likely_cause, threads_that_draw
from stoker.diagnostics.findings import Finding

if TYPE_CHECKING:  # it imports torch, which the command's own process does without
    from stoker.cli.fields import Fields

_COUNTING_SECONDS = 20.0


@dataclasses.dataclass(frozen=True)
class Difference:
    """The first field in which a batch differs from the expected one."""

    epoch: int
    batch: int
    field: str
    expected: str
    got: str


@dataclasses.dataclass
class Step:
    """One batch of a run, reduced to a checksum for each field."""

    epoch: int
    number: int
    fields: Fields
    checkpoint: bytes = b""  # taken after this batch, if a resume from here is to be checked

    def difference(self, fields: Fields) -> Difference | None:
        absent = ("", "nothing")
        for path in {**self.fields, **fields}:
            expected, got = self.fields.get(path, absent), fields.get(path, absent)
            if expected[0] != got[0]:
                later = ", with other values further on" * (expected[1] == got[1])
                return Difference(self.epoch, self.number, path, expected[1], got[1] + later)
        return None


@dataclasses.dataclass
class Run:
    """What one job recorded while it iterated the loader."""

    notes: list[str]
    steps: list[Step] = dataclasses.field(default_factory=list)
    changed_later: Difference | None = None
    findings: list[Finding] = dataclasses.field(default_factory=list)  # each is a kind of duplicate
    is_stream: bool = False
    workers: int = 0


@dataclasses.dataclass(frozen=True)
class Check:
    """The outcome of one of the checks of `stoker verify`."""

    kind: str  # "repeat", "resume", "hold" or "duplicates"
    title: str
    difference: Difference | None = None
    error: str | None = None

    @property
    def ok(self) -> bool:
        return not (self.difference or self.error)


class Verification:
    """The checks of `stoker verify` on one target.

    The first host makes the reference run, and the second all the others.
    """

    def __init__(self, hosts: Sequence[Host], batch_size: int, batches: int, timeout: float) -> None:
        self._hosts, self._batch_size, self._batches, self._timeout = hosts, batch_size, batches, timeout
        self.checks: list[Check] = []
        self.cause: Finding | None = None
        self.reference = Run([])

    def run(self, show: Callable[[str], None]) -> None:
        first, second = self._hosts
        show("Loading and saving checkpoints")
        answer = self._run(first, "unbroken", self._batches, True)
        if answer.value is None:
            self._explain_refusal(answer)
            return
        reference = self.reference = answer.value
        show("Repeating in a new process")
        title = f"repeats {len(reference.steps)} batches in a new process"
        self._compare("repeat", title, reference.steps, self._run(second, "unbroken", self._batches, False))
        for received, last in enumerate(reference.steps, 1):
            if last.checkpoint and self.checks[-1].ok:
                place = f"after batch {last.number} of epoch {last.epoch}"
                show(f"Resuming {place}")
                answer = self._run(second, "resumed", self._batches - received, last)
                self._compare("resume", f"resumes {place}", reference.steps[received:], answer)
        if not self.checks[-1].ok:
            show("Looking for the cause")
            ours, theirs = (self._run(host, "evidence").value for host in self._hosts)
            self.cause = likely_cause(ours, theirs, repeats=self.checks[0].ok)
        self.checks.append(Check("hold", "leaves delivered batches unchanged", reference.changed_later))
        if reference.changed_later and not self.cause:
            self.cause = changed_after_delivery(reference.changed_later.field)
        show("Looking for duplicates")
        self._look_for_duplicates()

    def _explain_refusal(self, answer: Answer) -> None:
        """With `seed`, the loader refuses threads that share a generator. That is a failed check."""
        found = self._run(self._hosts[0], "evidence").value if answer.error.startswith("ValueError") else None
        self.cause = found and threads_that_draw(found)
        if not self.cause:
            raise BadTarget(f"the first run failed: {self._problem(answer)}")
        self.checks.append(Check("repeat", "repeats in a new process", error=answer.error))

    def _look_for_duplicates(self) -> None:
        reference, findings = self.reference, self.reference.findings
        if (
            reference.is_stream
            and reference.workers > 1
            and "unsharded-stream" not in [f.kind for f in findings]
        ):
            seconds = min(self._timeout, _COUNTING_SECONDS)
            if finding := self._hosts[0].run("duplicates.find", seconds, self._batch_size).value:
                findings.append(finding)
        if findings:  # a passed check would claim more than was looked at
            error = " ".join(f"{finding.title}." for finding in findings)
            self.checks.append(
                Check("duplicates", "gives no sample or random augmentation twice", error=error)
            )

    def _compare(self, kind: str, title: str, expected: list[Step], answer: Answer) -> None:
        if answer.value is None:
            self.checks.append(Check(kind, title, error=self._problem(answer)))
        else:
            self.checks.append(Check(kind, title, _first_difference(expected, answer.value.steps)))

    def _run(self, host: Host, job: str, *arguments: Any) -> Answer:
        return host.run(f"verify.jobs.{job}", self._timeout, self._batch_size, *arguments)

    def _problem(self, answer: Answer) -> str:
        return answer.error or f"it took more than {self._timeout:g} s; raise --timeout or lower --batches"


def _first_difference(expected: list[Step], got: list[Step]) -> Difference | None:
    for ours, theirs in zip_longest(expected, got):
        if ours and (not theirs or theirs.epoch > ours.epoch):
            return Difference(ours.epoch, ours.number, "batch", "a batch", "the end of the epoch")
        if not ours or theirs.epoch < ours.epoch:
            return Difference(theirs.epoch, theirs.number, "batch", "the end of the epoch", "a batch")
        if difference := Step.difference(ours, theirs.fields):
            return difference
    return None
