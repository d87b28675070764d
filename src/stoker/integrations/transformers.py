"""`StokerTrainerMixin`, for the Trainer of transformers."""

from __future__ import annotations

from stoker.device import rng
from stoker.integrations import require

require("transformers", extra="transformers")
require("accelerate", extra="transformers")

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import IterableDataset, RandomSampler
from transformers import Trainer, TrainerCallback

from stoker._compat import datasets as hugging_face
from stoker._compat import transformers as compat
from stoker.checks import warn_user
from stoker.global_rng import RngStates
from stoker.integrations import accelerate, checkpoints, loaders
from stoker.integrations.accelerate_loader import PreparedLoader
from stoker.loader.data_loader import DataLoader
from stoker.sampling.samplers import SeededShuffle

__all__ = ["StokerTrainerMixin"]

_KEY = "transformers"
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
_ALLOWED = (*loaders.OPTIONS, "generator", "timeout")


class _EpochWatch(TrainerCallback):
    """A callback that tells whether a checkpoint comes after what the Trainer does at an epoch's end."""

    has_ended = False

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.has_ended = False

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.has_ended = True


class StokerTrainerMixin(compat.TrainerHooks):
    """A base to put before `Trainer`, which loads the training data with Stoker and resumes it exactly.

    The batch size, workers, sampler and collator still come from the Trainer.

    Args:
        stoker_options: Keyword arguments for `stoker.DataLoader`: Stoker's own, `generator` and `timeout`.
            It may be a class attribute instead. All other arguments go to the Trainer.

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
                "batch size, workers and the like come from TrainingArguments."
            )
        super().__init__(*args, **kwargs)
        self._epoch_watch = _EpochWatch()
        self._stoker_state: dict[str, Any] | None = None  # from reading a checkpoint until its epoch starts
        # A training step's number, with the loader's state and the RNG state from before its fetch.
        self._step_start: tuple[int, dict[str, Any], RngStates] | None = None
        self.add_callback(self._epoch_watch)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            if self.stoker_loader is not None:
                self.stoker_loader.base_dataloader.close()

    def get_train_dataloader(self) -> Any:
        """The Trainer's own, with its columns, sampler and sharding, on Stoker's engine."""
        wrapper: Any = super().get_train_dataloader()
        if isinstance(wrapper, PreparedLoader):
            return wrapper
        options = {name: getattr(wrapper, name) for name in _FROM_TRAINER} | dict(self.stoker_options)
        if isinstance(wrapper.dataset, IterableDataset):
            options |= {"batch_size": wrapper.batch_size, "drop_last": wrapper.drop_last}
            if "snapshot_every_n_steps" not in options and hugging_face.has_shuffle_buffer(wrapper.dataset):
                options["snapshot_every_n_steps"] = None  # the loader would say so too, but not where it goes
                warn_user(
                    "The state of a shuffled Hugging Face stream leaves out its shuffle buffer, so a resume "
                    'replays the epoch. Pass stoker_options={"snapshot_every_n_steps": None} to say so.'
                )
        else:
            if options.get("seed") is not None:
                _shuffle_by_seed(wrapper.batch_sampler, options["seed"])
            options["batch_sampler"] = wrapper.batch_sampler
        loader = DataLoader(wrapper.dataset, prefetch_factor=self.args.dataloader_prefetch_factor, **options)
        return accelerate.take_over(self.accelerator, wrapper, loader)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if self.stoker_loader is not None:  # auto_find_batch_size starts again with another
            self.stoker_loader.base_dataloader.close()
        self.stoker_loader = dataloader if isinstance(dataloader, PreparedLoader) else None
        if self.stoker_loader is None:
            warn_user(
                "get_train_dataloader was overridden, so Stoker neither loads the data nor resumes it. "
                "Return stoker.integrations.accelerate.prepare(self.accelerator, loader) from it."
            )
        return super().set_initial_training_values(args, dataloader)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """`enable_jit_checkpoint` may save in the middle of the step, which a resume then does again."""
        if not self.args.enable_jit_checkpoint or self.stoker_loader is None:
            return super().get_batch_samples(*args, **kwargs)
        state, rng_states = self._loader_state(self.stoker_loader), rng.capture(self.args.device)
        batches, items = super().get_batch_samples(*args, **kwargs)
        self._step_start = (self.state.global_step, state, rng_states) if batches else None
        return batches, items

    @contextmanager
    def _stoker_saving(self, folder: str) -> Iterator[None]:
        device, rank = self.args.device, self.args.process_index
        step, state, rng_states = self._step_start or (None, {}, {})
        if step == self.state.global_step:
            present = rng.capture(device)
            rng.restore(rng_states, device)
            yield
            rng.restore(present, device)
            accelerate.save(state, folder, 0, rank)
            return
        yield
        if self.stoker_loader is not None:
            accelerate.save(self._loader_state(self.stoker_loader), folder, 0, rank)

    def _loader_state(self, loader: PreparedLoader) -> dict[str, Any]:
        # Filling a step can take the Trainer past the end of a stream, and a callback can end an epoch.
        is_past_end, has_ended = loader.last_event == "end", self._epoch_watch.has_ended
        epoch = loader.epoch - is_past_end
        is_over = is_past_end or loader.position.is_at_end
        is_over |= has_ended and not self.control.should_training_stop
        state = loader.state_after(epoch) if is_over else loader.state_dict()
        state[_KEY] = {
            "epoch": epoch,
            "steps": loader.batches_done,
            "is_over": is_over,
            "epoch_has_ended": is_over and has_ended,
            "samples_a_step": self._samples_a_step(),
            "evaluations": compat.kept_evaluations(self),
        }
        return state

    def _stoker_start(self, guess: tuple[int, int], checkpoint: str | None) -> tuple[int, int]:
        """The Trainer guesses epoch 0 for all data without a length."""
        self._stoker_state, self._step_start = None, None
        if checkpoint is None or self.stoker_loader is None:
            return guess
        if self.args.ignore_data_skip:
            checkpoints.warn_inexact("ignore_data_skip=True starts the epoch again. Stoker does not need it.")
            return guess
        state = self._stoker_state = accelerate.read(checkpoint, 0, self.args.process_index)
        if state is None:
            checkpoints.warn_of_no_state("StokerTrainerMixin")
            return guess
        saved = state[_KEY]
        if saved["epoch_has_ended"]:
            return saved["epoch"] + 1, 0
        steps = saved["steps"] * saved["samples_a_step"] // self._samples_a_step()
        if saved["is_over"]:
            return saved["epoch"], max(steps, 1)  # the Trainer would take 0 for an epoch without data
        return saved["epoch"], steps - steps % self.args.gradient_accumulation_steps

    def _stoker_before_epoch(self) -> bool:
        state, self._stoker_state = self._stoker_state, None
        if state is None or self.stoker_loader is None:
            return False
        self.stoker_loader.load_state_dict(state)
        # Persistent workers draw their seed from the trainer's RNG only when they start.
        for name in state[_KEY]["evaluations"]:
            compat.start_evaluation_workers(self, name)
        return True  # the first batches may draw from the RNG state

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The Trainer's own skips batches with a loader of torch's."""
        if isinstance(dataloader, PreparedLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _samples_a_step(self) -> int:
        return compat.train_batch_size(self) * int(self.args.world_size)


def _shuffle_by_seed(batch_sampler: Any, seed: int) -> None:
    batches = getattr(batch_sampler, "batch_sampler", batch_sampler)  # inside Accelerate's sharding
    sampler: Any = getattr(batches, "sampler", None)
    is_shuffle = type(sampler) in (RandomSampler, SeedableRandomSampler) and not sampler.replacement
    if is_shuffle and len(sampler) == len(sampler.data_source):
        batches.sampler = SeededShuffle(sampler.data_source, seed)
