"""The likely cause of a difference, from what two processes saw when they loaded a little."""

from __future__ import annotations

import dataclasses
from typing import Any

from stoker.diagnostics.findings import Finding

Checksums = dict[str, tuple[str, str]]  # by path: "generator", "number" or "data", and a checksum

_USE_CONTEXT = "Draw from stoker.context().rng, and pass seed= to the loader."


@dataclasses.dataclass
class Evidence:
    """What one process saw when it loaded a few batches, and how the user's objects changed."""

    before: Checksums
    is_threaded: bool
    order: str = ""  # a checksum of the first indices
    batches: list[Any] = dataclasses.field(default_factory=list)
    draws_globally: bool = False
    after: Checksums = dataclasses.field(default_factory=dict)

    def changed(self, kind: str) -> str | None:
        """The first path of this kind whose value loading changed."""
        changed = {path: now for path, now in self.after.items() if now != self.before.get(path, now)}
        return next((path for path, now in changed.items() if now[0] == kind), None)


def likely_cause(ours: Evidence | None, theirs: Evidence | None, *, repeats: bool) -> Finding:
    if ours is None or theirs is None:
        return _unknown(repeats)
    if cause := threads_that_draw(ours):
        return cause
    if ours.order != theirs.order:
        return Finding(
            "sampler",
            "the sampler does not repeat",
            "It gave other indices in another process.",
            "Seed the sampler's own generator, or use shuffle=True with seed=.",
        )
    moved, differs = _moved_by_loading(ours), _between(ours, theirs)
    cause = moved if repeats else (differs or moved)
    return cause or _unknown(repeats)


def threads_that_draw(found: Evidence) -> Finding | None:
    shared = (
        "random, numpy.random or torch's generator" if found.draws_globally else found.changed("generator")
    )
    if not (found.is_threaded and shared):
        return None
    return Finding(
        "threads",
        "threads draw from a shared generator",
        f"Loading uses {shared}, and threads reach it in an order that depends on timing.",
        'Draw from stoker.context().rng, or use executor="process" and concurrency=1.',
    )


def changed_after_delivery(field: str) -> Finding:
    return Finding(
        "mutation",
        "a later mutation",
        f"{field} changed when the next batch was loaded: it shares memory with the dataset or collator.",
        "Return a copy instead of a buffer that is used again.",
    )


def _moved_by_loading(found: Evidence) -> Finding | None:
    save = "save it in the dataset's state_dict and load_state_dict"
    if path := found.changed("number"):
        evidence = f"Loading changes {path}, so a sample depends on what was loaded before it."
        return Finding("counter", "a shared counter", evidence, f"Compute it from the index, or {save}.")
    if path := found.changed("data"):
        evidence = f"Loading writes to {path}, so a sample depends on what was loaded before it."
        return Finding("mutation", "a later mutation", evidence, f"Copy before changing in place, or {save}.")
    return None


def _between(ours: Evidence, theirs: Evidence) -> Finding | None:
    if ours.batches == theirs.batches:
        return None
    differing = [path for path, value in ours.before.items() if theirs.before.get(path) != value]
    if path := min(differing, key=lambda path: ours.before[path][0] == "number", default=None):
        if ours.before[path][0] == "generator":
            remedy = "Give it a seed. For a map-style dataset, seed= on the loader does that."
            return Finding("private-generator", "a private generator", f"{path} has no seed.", remedy)
        return Finding(
            "construction",
            "the dataset is built differently each time",
            f"{path} differs between two processes before anything is loaded.",
            "Sort what comes from a set or from a folder's listing, and seed what is drawn.",
        )
    return Finding(
        "outside",
        "a private generator without a seed, or another source outside Stoker's reach",
        "With the global generators seeded alike, the same indices gave other samples in another process.",
        "Look for an unseeded default_rng() or Random(), the clock, hash() of a string, or changing files. "
        + _USE_CONTEXT,
    )


def _unknown(repeats: bool) -> Finding:
    if repeats:
        return Finding(
            "unsaved-state",
            "state that the checkpoint does not hold",
            "A run repeats from its start, so something that loading changes is not restored.",
            "Look for counters, caches and iterators in the dataset, the sampler and the transforms.",
        )
    return Finding(
        "unknown",
        "something that depends on timing or on the process",
        "No counter or mutation was found in the dataset.",
        "Look at worker_init_fn, at what workers share, and at a pipeline's seed and in_order.",
    )
