"""Where the Trainer of transformers goes on from a checkpoint, whether or not Stoker's mixin wrote it."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.utils import gather_object
from torch.utils.data import IterableDataset
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from stoker.checks import is_read_in_chunks
from stoker.errors import StateMismatch
from stoker.integrations import accelerate_files as files
from stoker.integrations import checkpoints, loaders
from stoker.integrations.accelerate_loader import PreparedLoader
from stoker.loader import internals
from stoker.sampling.bucket_sampler import BucketSampler

KEY = "transformers"  # in a loader's state

WAY_OUT = "pass ignore_data_skip=True"
_OTHER_SHAPE = (
    "its unfinished epoch had another batch size or number of ranks, or the checkpoint does not show them. "
    "Finish that epoch as it was begun."
)


class Shape(NamedTuple):
    """How a run cuts up an epoch."""

    samples_a_step: int  # in one batch of each rank
    updates: int  # optimizer steps
    batches: int
    is_split: bool  # DeepSpeed's sequence parallelism makes several batches out of each of the loader's


class Start(NamedTuple):
    """Where a resumed run starts."""

    epoch: int
    batches: int  # of that epoch, as the Trainer is to count them
    state: dict[str, Any] | None = None  # the loader's
    extra_steps: int = 0  # the optimizer steps so far, less those that this run would have taken for the data
    skipped: int = 0  # batches to load and discard first


def find_start(loader: PreparedLoader, checkpoint: str, shape: Shape, args: Any) -> Start | None:
    """None if no exact resume is possible and `ignore_data_skip` allows the epoch to start again."""
    saved = TrainerState.load_from_json(str(Path(checkpoint, TRAINER_STATE_NAME)))
    state = files.read_state(checkpoint, 0, args.process_index)
    if state is None:
        return None if args.ignore_data_skip else _after_stock_trainer(loader, checkpoint, saved, shape, args)
    own, accumulation = state[KEY], args.gradient_accumulation_steps
    for problem in own.get("problems", ()):
        checkpoints.refuse(problem, WAY_OUT, strict=not args.ignore_data_skip)
    if args.ignore_data_skip and not _fits(loader, state):
        return None
    saved_shape = own["samples_a_step"], own.get("updates_an_epoch", shape.updates)
    is_reshaped = has_length(loader) and saved_shape != (shape.samples_a_step, shape.updates)
    is_reshaped |= loader.reads and internals.had_other_budget(loader.base_dataloader, state)
    epoch, done = own["epoch"], own["steps"]
    if own["epoch_has_ended"]:
        epoch, done = epoch + 1, 0
    elif is_reshaped and shape.is_split:
        checkpoints.refuse(_OTHER_SHAPE, WAY_OUT, strict=not args.ignore_data_skip)
    elif is_reshaped:
        done = state["accelerate"]["steps"] = _batches_done(loader, state, shape)
    elif not has_length(loader):  # with less accumulation, the Trainer would end the epoch too early
        done = min(done, saved.global_step * accumulation)
    extra = own.get("extra_steps", 0)
    if is_reshaped:
        updates_left = math.ceil((shape.batches - done) / accumulation)
        extra = saved.global_step + updates_left - (epoch + 1) * shape.updates
    if own["is_over"] and not own["epoch_has_ended"]:
        return Start(epoch, max(done, 1), state, extra)  # the Trainer would take 0 for an epoch without data
    return Start(epoch, done - done % accumulation, state, extra)


def _fits(loader: PreparedLoader, state: dict[str, Any]) -> bool:
    """On all ranks. The loader is left as it was."""
    before = loader.state_dict()
    try:
        loader.load_state_dict(state)
        fits = True
    except StateMismatch:
        fits = False
    if not all(gather_object([fits])):
        loader.load_state_dict(before)
        return False
    return True


def _batches_done(loader: PreparedLoader, state: dict[str, Any], shape: Shape) -> int:
    """In this run's batches: all but those that the loader has left. Only the first rank may know."""
    if state[KEY]["is_over"]:
        return shape.batches
    loader.load_state_dict(state)
    left = gather_object([internals.batches_left(loader.base_dataloader)])[0]
    return int(
        state[KEY]["steps"] if left is None else shape.batches - math.ceil(left / loader.batches_a_step)
    )


def _after_stock_trainer(
    loader: PreparedLoader, checkpoint: str, saved: TrainerState, shape: Shape, args: Any
) -> Start:
    """The rest of its epoch comes in the order that it had. A stream is replayed, as the Trainer does."""
    accumulation, is_sized = args.gradient_accumulation_steps, has_length(loader)
    epoch, share = divmod(saved.epoch or 0, 1)
    counted = share * (shape.batches if is_sized else saved.max_steps * accumulation)
    epoch, done = int(epoch), round(counted)
    extra = saved.global_step - epoch * shape.updates - done // accumulation if is_sized else 0
    is_same_size = saved.train_batch_size * args.world_size == shape.samples_a_step
    is_same_size &= not isinstance(loaders.self_sharding(loader.base_dataloader), BucketSampler)
    if share and not (is_same_size and abs(counted - done) < 1e-3 and _had_ranks(checkpoint, args)):
        checkpoints.refuse(_OTHER_SHAPE, WAY_OUT, strict=True)
    start = Start(epoch, done - done % accumulation, None, extra)
    dataset, has_one_reader = (
        loader.base_dataloader.dataset,
        max(args.world_size, args.dataloader_num_workers) == 1,
    )
    if is_read_in_chunks(dataset) and done and not has_one_reader:  # each of torch's workers had a share
        checkpoints.refuse(checkpoints.UNKNOWN_ORDER, WAY_OUT, strict=True)
    if isinstance(dataset, IterableDataset) and not shape.is_split:
        return start._replace(skipped=done)
    if (shape.is_split and done) or not loader.seek(epoch, done):
        checkpoints.refuse(checkpoints.UNKNOWN_ORDER, WAY_OUT, strict=True)
    return start


def _had_ranks(checkpoint: str, args: Any) -> bool:
    """Whether as many ranks saved it as there are now. Each has left a file, at least on its own host."""
    if args.world_size == 1:
        return Path(checkpoint, "rng_state.pth").exists()
    own, beyond = (
        Path(checkpoint, f"rng_state_{rank}.pth") for rank in (args.process_index, args.world_size)
    )
    return own.exists() and not beyond.exists()
