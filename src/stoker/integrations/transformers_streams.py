"""A `stoker.Stream` as the training or evaluation data of the Trainer of transformers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from accelerate.utils import find_batch_size, recursively_apply
from transformers import DataCollatorWithPadding

from stoker._compat import accelerate as compat
from stoker.integrations import accelerate
from stoker.integrations.accelerate_loader import PreparedLoader
from stoker.integrations.accelerate_metrics import gather_for_metrics
from stoker.loader import internals
from stoker.loader.data_loader import DataLoader


def loader_options(trainer: Any, stream: Any, wrapper: Any) -> dict[str, Any]:
    """How the Trainer's loader would batch the stream, which is also told its share."""
    accelerate.follow_sharding(stream, wrapper)
    collate = wrapper.collate_fn
    if type(trainer.data_collator) is DataCollatorWithPadding:  # the default, given a tokenizer
        collate = partial(_collate_unmasked, collate)
    return {"batch_size": wrapper.batch_size, "drop_last": wrapper.drop_last, "collate_fn": collate}


def check_training(trainer: Any, stream: Any, options: Mapping[str, Any]) -> None:
    accelerate.warn_of_data_seed(stream, trainer.accelerator)
    if stream.schedule is None and stream.shard()[1] > 1 and options.get("uneven") in (None, "keep"):
        raise ValueError(
            "The ranks get different numbers of batches from a Stream without weights, so the first to end "
            'would leave the others waiting. Pass stoker_options={"uneven": "drop"} to the Trainer.'
        )


def evaluation_loader(trainer: Any, stream: Any, wrapper: Any, options: dict[str, Any]) -> PreparedLoader:
    """A new one for each evaluation, so that all get the same samples."""
    if stream.schedule and stream.num_samples is None:
        raise ValueError(
            "A Stream with weights is endless, so its evaluation would never end: give it num_samples"
        )
    if stream is trainer.train_dataset:  # whose epoch has to stay
        stream = copy.copy(stream)
    options |= loader_options(trainer, stream, wrapper) | {"uneven": None if stream.schedule else "pad"}
    loader = DataLoader(stream, prefetch_factor=trainer.args.dataloader_prefetch_factor, **options)
    prepared = accelerate.take_over(trainer.accelerator, wrapper, loader)
    compat.registered_loaders(trainer.accelerator).remove(prepared)
    internals.join_ranks(prepared.base_dataloader, trainer.args.world_size)
    return prepared


def evaluate(trainer: Any, loader: PreparedLoader, loop: Callable[[], Any]) -> Any:
    """Run the Trainer's evaluation loop so that it counts each sample once, and no padding batch."""
    args, accelerator, own_samples, counted = trainer.args, trainer.accelerator, 0, None

    def gather(data: Any) -> Any:
        nonlocal own_samples, counted
        rows = find_batch_size(loader.held_batch)
        if counted != loader.batches_done and not loader.padding_flag.held:
            own_samples, counted = own_samples + rows, loader.batches_done
        data = recursively_apply(partial(_for_each_row, rows, args.eval_batch_size), data)
        return gather_for_metrics(accelerator, data)

    before = trainer.gather_function, args.average_tokens_across_devices
    # Or the tokens of another rank's padding batch would be in the divisor of this rank's loss.
    trainer.gather_function, args.average_tokens_across_devices = gather, False
    try:
        output = loop()
    finally:
        trainer.gather_function, args.average_tokens_across_devices = before
        loader.base_dataloader.close()
    samples = int(accelerator.gather(torch.tensor([own_samples], device=args.device)).sum())
    return output._replace(num_samples=samples or output.num_samples)


def _for_each_row(rows: int, batch_size: int, tensor: torch.Tensor) -> torch.Tensor:
    """The Trainer repeats a batch's loss `batch_size` times, however many samples it has."""
    return tensor[:1].repeat(rows) if tensor.shape == (batch_size,) != (rows,) else tensor


def _collate_unmasked(collate: Callable[[Any], Any], samples: Any) -> Any:
    """Packed rows get no `attention_mask`, with which a model would attend across their documents."""
    batch = collate(samples)
    is_packed = all("position_ids" in each and "attention_mask" not in each for each in samples)
    if is_packed and "attention_mask" in batch and torch.as_tensor(batch["attention_mask"]).all():
        del batch["attention_mask"]
    return batch
