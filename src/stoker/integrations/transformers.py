"""`StokerTrainerMixin`, for the Trainer of transformers."""

from __future__ import annotations

from stoker.integrations import require

require("transformers", extra="transformers")
require("accelerate", extra="transformers")

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any

from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import IterableDataset, RandomSampler
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from stoker._compat import accelerate as accelerate_private
from stoker._compat import datasets as hugging_face
from stoker._compat import transformers as compat
from stoker.checks import is_read_in_chunks, warn_user
from stoker.integrations import accelerate, loaders
from stoker.integrations import transformers_streams as streams
from stoker.integrations.accelerate_loader import DispatchedLoader, PreparedLoader
from stoker.integrations.transformers_run import TrainerRun
from stoker.integrations.transformers_start import Shape
from stoker.loader import drawn_seed, internals
from stoker.loader.data_loader import DataLoader
from stoker.loader.options import AutoWorkers
from stoker.sampling.bucket_sampler import BucketSampler
from stoker.sampling.samplers import SeededShuffle
from stoker.sampling.source import IndexSource

__all__ = ["StokerTrainerMixin"]

_FROM_TRAINER = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "persistent_workers",
    "in_order",
)
_ALLOWED = (*loaders.OPTIONS, "batch_sampler", "generator", "num_workers", "timeout")
_FOR_EVALUATION = ("num_workers", "timeout", "executor", "max_buffer_bytes", "on_error", "max_errors")


class StokerTrainerMixin(compat.TrainerHooks):
    """A base to put before `Trainer`, which loads the training data with Stoker and resumes it exactly.

    The batch size, workers, sampler and collator still come from the Trainer.

    Args:
        stoker_options: Keyword arguments for `stoker.DataLoader`: Stoker's own, `generator`, `timeout`,
            `num_workers` for "auto", and `batch_sampler` for a `BucketSampler`. It may be a class attribute
            instead. Other arguments go to the Trainer.

    Attributes:
        stoker_loader: The loader of the latest `train()`, for its `stats()` and `errors`.

    Example:
        class MyTrainer(StokerTrainerMixin, Trainer):
            pass

        trainer = MyTrainer(model, arguments, train_dataset=dataset, stoker_options={"seed": 0})
        trainer.train(resume_from_checkpoint="run/checkpoint-500")
    """

    stoker_options: Mapping[str, Any] = MappingProxyType({})
    stoker_loader: PreparedLoader | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if Trainer in order and order.index(Trainer) < order.index(StokerTrainerMixin):
            raise TypeError(f"StokerTrainerMixin must come before Trainer among the bases of {cls.__name__}")

    def __init__(self, *args: Any, stoker_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        if stoker_options is not None:
            self.stoker_options = stoker_options
        if unknown := sorted(set(self.stoker_options) - set(_ALLOWED)):
            raise ValueError(
                f"stoker_options cannot hold {', '.join(unknown)}. It takes {', '.join(_ALLOWED)}; "
                "the batch size and the like come from TrainingArguments."
            )
        if not isinstance(self.stoker_options.get("batch_sampler"), BucketSampler | None):
            raise TypeError(
                "The batch_sampler of stoker_options must be a stoker.BucketSampler. For another, override "
                "get_train_dataloader, and return stoker.integrations.accelerate.prepare(self.accelerator, "
                "loader) from it."
            )
        compat.check_names()
        accelerate_private.check_names()
        super().__init__(*args, **kwargs)
        self._stoker_checkpoint: Any = None
        self._stoker_run: TrainerRun | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._stoker_checkpoint = resume_from_checkpoint
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._stoker_stop()

    def get_train_dataloader(self) -> Any:
        """The Trainer's own, with its columns, sampler and sharding, on Stoker's engine."""
        is_stream, buckets = is_read_in_chunks(self.train_dataset), self.stoker_options.get("batch_sampler")
        has_own_share = is_stream or (
            bool(self.stoker_options.get("uneven")) and loaders.is_own_share(self.train_dataset)
        )
        if buckets is not None:
            _check_suits_buckets(self.train_dataset, self.args)
        with accelerate.dispatch_off(self.accelerator, has_own_share or buckets is not None):
            wrapper: Any = super().get_train_dataloader()
        if isinstance(wrapper, PreparedLoader):
            return wrapper
        dataset: Any = self.train_dataset if has_own_share else wrapper.dataset
        options = {name: getattr(wrapper, name) for name in _FROM_TRAINER} | dict(self.stoker_options)
        if is_stream:
            options |= streams.loader_options(self, dataset, wrapper)
            streams.check_training(self, dataset, options)
        elif isinstance(wrapper.dataset, IterableDataset):
            options |= {"batch_size": wrapper.batch_size, "drop_last": wrapper.drop_last}
            if "snapshot_every_n_steps" not in options and hugging_face.has_shuffle_buffer(wrapper.dataset):
                options["snapshot_every_n_steps"] = None  # the loader would say so too, but not where it goes
                warn_user(
                    "The state of a shuffled Hugging Face stream leaves out its shuffle buffer, so a resume "
                    'replays the epoch. Pass stoker_options={"snapshot_every_n_steps": None} to say so.'
                )
        else:
            if options.get("seed") is None and options["num_workers"] == "auto":
                # A call outside train(), as for a look at a batch, may come on the first rank alone.
                occasion = "transformers" if self.is_in_train else "transformers, idle"
                drawn = drawn_seed.draw(options["generator"])
                options["seed"] = drawn_seed.of_first_rank(drawn, wrapper.dataset, occasion)
            if buckets is not None:
                accelerate.follow_sharding(buckets, wrapper)
                accelerate.warn_of_data_seed(buckets, self.accelerator)
            else:
                _check_not_bucketed(wrapper.batch_sampler)
                if options.get("seed") is not None:
                    _shuffle_by_seed(wrapper.batch_sampler, options["seed"])
                options["batch_sampler"] = wrapper.batch_sampler
        loader = DataLoader(dataset, prefetch_factor=self.args.dataloader_prefetch_factor, **options)
        return accelerate.take_over(self.accelerator, wrapper, loader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """The Trainer's own, unless the data is a `stoker.Stream`."""
        dataset: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(eval_dataset, str) and isinstance(self.eval_dataset, Mapping):
            dataset = self.eval_dataset[eval_dataset]
        return self._stoker_evaluation_loader(dataset, partial(super().get_eval_dataloader, eval_dataset))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """The Trainer's own, unless the data is a `stoker.Stream`."""
        return self._stoker_evaluation_loader(
            test_dataset, partial(super().get_test_dataloader, test_dataset)
        )

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        loop = partial(super().evaluation_loop, dataloader, *args, **kwargs)
        is_ours = isinstance(dataloader, PreparedLoader)
        is_ragged = is_ours and loaders.self_sharding(dataloader.base_dataloader) is not None
        return streams.evaluate(self, dataloader, loop) if is_ragged else loop()

    def num_examples(self, dataloader: Any) -> int:
        """Over all ranks. The length of a `stoker.Stream` is that of one rank's share."""
        dataset: Any = getattr(dataloader, "dataset", None)
        ranks: int = dataset.shard()[1] if is_read_in_chunks(dataset) else 1
        return ranks * super().num_examples(dataloader)

    def _stoker_evaluation_loader(self, dataset: Any, make_own: Callable[[], Any]) -> Any:
        if not is_read_in_chunks(dataset):
            return make_own()
        with accelerate.dispatch_off(self.accelerator, True):
            wrapper = make_own()
        if isinstance(wrapper, PreparedLoader):
            return wrapper
        options = {name: getattr(wrapper, name) for name in _FROM_TRAINER}
        options |= {name: value for name, value in self.stoker_options.items() if name in _FOR_EVALUATION}
        return streams.evaluation_loader(self, dataset, wrapper, options)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """The Trainer counts optimizer steps as if the checkpoint had this run's batch size and ranks."""
        self._stoker_stop()  # auto_find_batch_size starts again with another loader
        loader = self.stoker_loader = dataloader if isinstance(dataloader, PreparedLoader) else None
        self._stoker_run = None
        _check_loader(loader, self.stoker_options)
        if loader is not None:
            internals.join_ranks(loader.base_dataloader, args.world_size)
        values: Any = super().set_initial_training_values(args, dataloader)
        if loader is None:
            return values
        epochs, updates, *others, batches, max_steps = values
        shape = Shape(
            compat.train_batch_size(self) * args.world_size, updates, batches, self.get_sp_size() > 1
        )
        checkpoint = self._stoker_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(args.output_dir)  # type: ignore[no-untyped-call]
        run = self._stoker_run = TrainerRun(self, loader, shape, checkpoint or None)
        self.add_callback(run)
        extra = run.start.extra_steps if run.start else 0
        if extra and args.max_steps > 0:
            epochs = math.ceil((max_steps - extra) / updates)
        elif extra:
            max_steps += extra
        return epochs, updates, *others, batches, max_steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The Trainer's own skips batches with a loader of torch's."""
        if self._stoker_run is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        self._stoker_run.position_was_read()
        return dataloader

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        run = self._stoker_run
        fetched = super().get_batch_samples(
            run.before_fetch(epoch_iterator) if run else epoch_iterator, *args, **kwargs
        )
        if run and not fetched[0]:
            run.no_step_follows()
        elif run:
            run.show_padding()
        return fetched

    def _stoker_start(self) -> tuple[int, int] | None:
        start = self._stoker_run.start if self._stoker_run else None
        return (start.epoch, start.batches) if start else None

    def _stoker_saving(self, folder: str) -> AbstractContextManager[None]:
        return self._stoker_run.saving(folder) if self._stoker_run else nullcontext()

    def _stoker_stop(self) -> None:
        if self._stoker_run in self.callback_handler.callbacks:
            self.remove_callback(self._stoker_run)  # type: ignore[arg-type]
        if self.stoker_loader is not None:
            self.stoker_loader.base_dataloader.close()


def _check_loader(loader: PreparedLoader | None, options: Mapping[str, Any]) -> None:
    """What an override of `get_train_dataloader` returned."""
    dropped = [
        name
        for name, value in options.items()
        if loader is None
        or (_applies(name, loader) and _as_given(getattr(loader.base_dataloader, name)) != value)
    ]
    if dropped:
        raise ValueError(
            f"get_train_dataloader was overridden, and its loader lacks {', '.join(dropped)} of "
            "stoker_options. Pass them to a stoker.DataLoader there, and return "
            "stoker.integrations.accelerate.prepare(self.accelerator, loader)."
        )
    if loader is None:
        warn_user(
            "get_train_dataloader was overridden, so Stoker neither loads the data nor resumes it. "
            "Return stoker.integrations.accelerate.prepare(self.accelerator, loader) from it."
        )


def _applies(option: str, loader: PreparedLoader) -> bool:
    is_dispatched = isinstance(loader, DispatchedLoader)
    return loader.reads and not (is_dispatched and option in ("uneven", "process_group"))


def _as_given(option: Any) -> Any:
    return "auto" if isinstance(option, AutoWorkers) else option


def _check_suits_buckets(dataset: Any, args: Any) -> None:
    if isinstance(dataset, IterableDataset):
        raise ValueError("A BucketSampler needs a map-style dataset, and train_dataset is iterable")
    if args.auto_find_batch_size:
        raise ValueError(
            "auto_find_batch_size lowers a batch size, which a BucketSampler does not have. Leave it out, "
            "and resume with a smaller budget if memory runs out."
        )
    if args.train_sampling_strategy == "batch_rebalance":  # which also hides the ranks from Accelerate
        raise ValueError('A BucketSampler makes the batches itself: leave out "batch_rebalance"')


def _check_not_bucketed(batch_sampler: Any) -> None:
    if IndexSource(None, batch_sampler, None).find(BucketSampler) is not None:
        raise ValueError(
            "The Trainer would batch and shard the batches of a BucketSampler again. "
            'Pass it as stoker_options={"batch_sampler": sampler}.'
        )


def _shuffle_by_seed(batch_sampler: Any, seed: int) -> None:
    batches = getattr(batch_sampler, "batch_sampler", batch_sampler)  # inside Accelerate's sharding
    sampler: Any = getattr(batches, "sampler", None)
    is_shuffle = type(sampler) in (RandomSampler, SeedableRandomSampler) and not sampler.replacement
    if is_shuffle and len(sampler) == len(sampler.data_source):
        batches.sampler = SeededShuffle(sampler.data_source, seed)
        batches.sampler.torch_seed = getattr(sampler, "initial_seed", None)
