"""Whether several workers duplicate a stream's samples, found by reading it with one worker and with two.

Unlike the comparison that every loader makes, this also finds copies that differ by their augmentation.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import islice
from typing import Any

from torch.utils.data import get_worker_info

from stoker.cli.fields import fields_of
from stoker.cli.subject import Emit, Subject
from stoker.diagnostics.clues import unsharded_stream
from stoker.loader.data_loader import DataLoader

_MOST_SAMPLES = 25_000
_LEAST_SAMPLES = 3
_MOST_FIELDS = 64
_KEPT = ("worker_init_fn", "multiprocessing_context", "seed")


def find(subject: Subject, emit: Emit, batch_size: int) -> None:
    """Emits the finding, if there is one. The subject is an iterable dataset."""
    if not hasattr(subject, "dataset"):  # verify's hosts leave the factory to each job
        subject.build()
    alone = len(_read(subject, batch_size, 1, _MOST_SAMPLES))
    if not _LEAST_SAMPLES <= alone < _MOST_SAMPLES:
        return
    samples = _read(subject, batch_size, 2, 2 * alone + 1)
    if len(samples) != 2 * alone:
        return
    # Workers that generate or resample their data give twice as much too, but other samples.
    values: defaultdict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    for worker, fields in samples:
        for path, checksum in fields.items():
            values[path][worker].add(checksum)
    for path, (first, second) in values.items():
        if first == second and len(first) == alone:
            counts = f"One worker gives {alone:,} samples, and two give {2 * alone:,}"
            emit(unsharded_stream(f"{counts}, both with the same values of `{path}`."))
            return


def _read(subject: Subject, batch_size: int, workers: int, most: int) -> list[tuple[int, dict[str, str]]]:
    given = {name: value for name, value in subject.arguments(batch_size).items() if name in _KEPT}
    options = {"num_workers": workers, "collate_fn": _checksums, "snapshot_every_n_steps": None, **given}
    with DataLoader(subject.dataset, None, **options) as loader:
        return list(islice(loader, most))


def _checksums(sample: Any) -> tuple[int, dict[str, str]]:
    info, fields = get_worker_info(), islice(fields_of(sample, "sample").items(), _MOST_FIELDS)
    return info.id if info else 0, {path: checksum for path, (checksum, _) in fields}
