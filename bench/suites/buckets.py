"""`BucketSampler` beside Lhotse's and transformers' samplers, and its cost on ten million lengths."""

from __future__ import annotations

import itertools
import json
import time
import tracemalloc
import warnings
from collections.abc import Iterator
from statistics import median

import numpy as np

from bench.contenders import import_library
from bench.harness import Options, Table, in_fresh_process, interleave, progress, times, with_spread

RANKS, BATCH_SIZE = 8, 30
BUDGET = 225.0  # seconds, for about BATCH_SIZE samples a batch

Step = list[list[int]]  # a batch for each rank


def utterances(size: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(np.log(6), 0.6, size).clip(0.5, 35)


def stoker_steps(lengths: np.ndarray, epoch: int) -> list[Step]:
    import stoker

    samplers = [stoker.BucketSampler(lengths, BUDGET, num_replicas=RANKS, rank=rank) for rank in range(RANKS)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    return list(map(list, zip(*samplers, strict=True)))


def lhotse_steps(lengths: np.ndarray, epoch: int, buckets: int) -> list[Step]:
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    warnings.filterwarnings("ignore", "You are using DynamicBucketingSampler with an eagerly read")
    cuts = CutSet.from_cuts(MonoCut(str(index), 0, each, 0) for index, each in enumerate(lengths.tolist()))
    shares = []
    for rank in range(RANKS):
        sampler = DynamicBucketingSampler(
            cuts,
            max_duration=BUDGET,
            num_buckets=buckets,
            shuffle=True,
            buffer_size=max(20_000, 2 * buckets * RANKS * BATCH_SIZE),  # each bucket has to fill a step
            world_size=RANKS,
            rank=rank,
        )
        sampler.set_epoch(epoch)
        # It renames the cuts that it repeats in the last step.
        shares.append([[int(cut.id.partition("_")[0]) for cut in batch] for batch in sampler])
    return list(map(list, zip(*shares, strict=True)))


def transformers_steps(lengths: np.ndarray, epoch: int) -> list[Step]:
    """Its batches have one size, and Accelerate deals them to the ranks in turn."""
    import torch
    from transformers.trainer_pt_utils import LengthGroupedSampler

    generator = torch.Generator().manual_seed(epoch)
    sampler = LengthGroupedSampler(BATCH_SIZE, lengths=lengths.tolist(), generator=generator)
    batches = list(torch.utils.data.BatchSampler(sampler, BATCH_SIZE, drop_last=False))
    return [batches[begin : begin + RANKS] for begin in range(0, len(batches), RANKS)]


SAMPLERS = {
    "Stoker": (stoker_steps,),
    "Lhotse, 30 buckets": (lhotse_steps, 30),
    "Lhotse, 128 buckets": (lhotse_steps, 128),
    "transformers": (transformers_steps,),
}


def repeated_pairs(first: list[list[int]], second: list[list[int]], size: int) -> float:
    batch_of = np.full(size, -1)
    for number, batch in enumerate(second):
        batch_of[batch] = number
    together = np.concatenate([np.unique(batch_of[batch], return_counts=True)[1] for batch in first])
    return (together * (together - 1)).sum() / sum(len(batch) * (len(batch) - 1) for batch in first)


def quality(name: str, size: int) -> dict:
    lengths, (steps_of, *arguments) = utterances(size), SAMPLERS[name]
    steps, following = (steps_of(lengths, epoch, *arguments) for epoch in range(2))
    batches = list(itertools.chain(*steps))
    padded = [np.array([len(batch) * lengths[batch].max() for batch in step]) for step in steps]
    over_mean, sizes = [step.max() / step.mean() - 1 for step in padded], np.concatenate(padded)
    return {
        "sampler": name,
        "padding": f"{1 - sum(lengths[batch].sum() for batch in batches) / sizes.sum():.2%}",
        "samples a batch": sum(map(len, batches)) / len(batches),
        "fill": f"{sizes.mean() / max(BUDGET, sizes.max()):.1%}",
        "slowest rank, mean": f"+{np.mean(over_mean):.1%}",
        "slowest rank, worst": f"+{max(over_mean):.1%}",
        "pairs again": f"{repeated_pairs(batches, list(itertools.chain(*following)), size):.1%}",
    }


def open_loader(lengths: np.ndarray, budget: float, world: int, state: dict):
    import stoker

    sampler = stoker.BucketSampler(lengths, budget, num_replicas=world, rank=0)
    loader = stoker.DataLoader(range(len(lengths)), batch_sampler=sampler, collate_fn=list, seed=0)
    loader.load_state_dict(state)
    return loader


def late_state(size: int) -> dict:
    """At 90% of an epoch whose budget and ranks have changed once already, which makes the largest state."""
    lengths, state = utterances(size), {}
    for budget, world in ((BUDGET, RANKS), (0.9 * BUDGET, 2 * RANKS)):
        loader = open_loader(lengths, budget, world, state)
        for _ in itertools.islice(loader, int(0.45 * len(loader))):
            pass
        state = loader.state_dict()
    return state


def first_batch(size: int, state: dict, is_traced: bool = False) -> float:
    """Seconds from the sampler's construction on, or the most bytes a sample that are allocated meanwhile."""
    import_library("Stoker")
    lengths = utterances(size)
    if is_traced:
        tracemalloc.start()
    start = time.perf_counter()
    next(iter(open_loader(lengths, BUDGET, RANKS, state)))
    return tracemalloc.get_traced_memory()[1] / size if is_traced else time.perf_counter() - start


def whole_epoch(size: int) -> float:
    import stoker

    lengths, make = utterances(size), stoker.BucketSampler
    start = time.perf_counter()
    if sum(map(len, make(lengths, BUDGET))) != size:
        raise RuntimeError("The epoch lacks samples")
    return time.perf_counter() - start


def scale(options: Options) -> Table:
    sizes = (100_000, 1_000_000) if options.quick else (1_000_000, 10_000_000)
    states = {size: in_fresh_process(late_state, size) for size in sizes}
    measures = {
        "seconds to the first batch": lambda size: (first_batch, size, {}),
        "seconds to resume": lambda size: (first_batch, size, states[size]),
        "seconds for all batches on one rank": lambda size: (whole_epoch, size),
        "bytes a sample, to the first batch": lambda size: (first_batch, size, {}, True),
        "bytes a sample, to resume": lambda size: (first_batch, size, states[size], True),
    }
    rows = []
    for name, call in measures.items():
        runs = interleave({size: call(size) for size in sizes}, 1 if "bytes" in name else options.repeats)
        small, large = map(median, runs.values())
        cells = {f"{size:,} lengths": with_spread(runs[size]) for size in sizes}
        rows.append({"measure": name, **cells, "ratio": times(large / small)})
    rows.append(
        {"measure": "state, bytes of JSON", **{f"{n:,} lengths": len(json.dumps(states[n])) for n in sizes}}
    )
    note = (
        "From the sampler's construction. The resume is at 90% of an epoch, and changes the budget and the "
        "world size for the second time. Bytes are the peak that `tracemalloc` sees beyond the given lengths."
    )
    return Table("The cost of a `BucketSampler`", rows, note)


def run(options: Options) -> Iterator[Table]:
    if options.wants("utterances"):
        size, rows = 20_000 if options.quick else 100_000, []
        for name in ["Stoker"] if options.stoker_only else SAMPLERS:
            progress(name)
            rows.append(in_fresh_process(quality, name, size, timeout=600))
        yield Table(
            f"Batches of {size:,} utterances on {RANKS} ranks",
            rows,
            "Log-normal lengths with a median of 6 s and a sigma of 0.6, kept between 0.5 and 35 s, and a "
            f"budget of {BUDGET:g} s. The peers are `DynamicBucketingSampler` and `LengthGroupedSampler`. "
            "Padding is a share of the padded size. Fill is the mean padded size over the budget, or for "
            "transformers, whose batches have one size, over the largest. The slowest rank is a step's "
            "largest padded batch over its mean. The last column is the share of the pairs in one batch that "
            "are in one batch in the next epoch too.",
        )
    if options.wants("scale"):
        yield scale(options)
