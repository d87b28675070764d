"""`StokerTrainerMixin`, for the Trainer of transformers."""

from __future__ import annotations

from stoker.integrations.versions import require

require("transformers", extra="transformers")
require("accelerate", extra="transformers")

import warnings
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import IterableDataset, RandomSampler
from transformers import Trainer, TrainerCallback

from stoker.fetch import hugging_face
from stoker.integrations import accelerate, checkpoints, loaders
from stoker.integrations.accelerate_loader import PreparedLoader
from stoker.loader.data_loader import DataLoader
from stoker.order.samplers import SeededShuffle

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object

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


class _StepStart(NamedTuple):
    step: int
    state: dict[str, Any]
    generators: dict[str, Any]


class _EpochWatch(TrainerCallback):
    """Whether a checkpoint comes before or after what the Trainer does at an epoch's end."""

    epoch = 0
    has_ended = False

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.has_ended = False

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.has_ended = True


class StokerTrainerMixin(_Base):
    """Loads the training data with Stoker, and resumes it exactly: `class My(StokerTrainerMixin, Trainer)`.

    `stoker_options`, as an argument or a class attribute, holds keyword arguments for `stoker.DataLoader`.
    """

    stoker_options: Mapping[str, Any] = MappingProxyType({})
    stoker_loader: PreparedLoader | None = None  # of the latest train()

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
        self._has_restored_generators = False
        self._step_start: _StepStart | None = None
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
                warnings.warn(
                    "The state of a shuffled Hugging Face stream leaves out its shuffle buffer, so a resume "
                    'replays the epoch. Pass stoker_options={"snapshot_every_n_steps": None} to say so.',
                    stacklevel=2,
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
            warnings.warn(
                "get_train_dataloader was overridden, so Stoker neither loads the data nor resumes it. "
                "Return stoker.integrations.accelerate.prepare(self.accelerator, loader) from it.",
                stacklevel=2,
            )
        return super().set_initial_training_values(args, dataloader)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """`enable_jit_checkpoint` may save in the middle of the step, which a resume then does again."""
        if not self.args.enable_jit_checkpoint or self.stoker_loader is None:
            return super().get_batch_samples(*args, **kwargs)
        state, noise = self._position(self.stoker_loader), checkpoints.capture_generators(self.args.device)
        batches, items = super().get_batch_samples(*args, **kwargs)
        self._step_start = _StepStart(self.state.global_step, state, noise) if batches else None
        return batches, items

    def _save_rng_state(self, output_dir: str) -> None:
        """Every rank calls this for each checkpoint that can be resumed, before older ones are deleted."""
        start, device = self._step_start, self.args.device
        if start is not None and start.step == self.state.global_step:
            present = checkpoints.capture_generators(device)
            checkpoints.set_generators(start.generators, device)
            super()._save_rng_state(output_dir)
            checkpoints.set_generators(present, device)
            accelerate.save(start.state, output_dir, 0, self.args.process_index)
            return
        super()._save_rng_state(output_dir)
        if self.stoker_loader is not None:
            accelerate.save(self._position(self.stoker_loader), output_dir, 0, self.args.process_index)

    def _position(self, loader: PreparedLoader) -> dict[str, Any]:
        watch, progress = self._epoch_watch, loader.progress
        # Filling a step can take the Trainer past the end of a stream, and a callback can end an epoch.
        is_over = progress.is_at_end or loader.epoch > watch.epoch
        is_over |= watch.has_ended and not self.control.should_training_stop
        state = loader.state_after(watch.epoch) if is_over else loader.state_dict()
        state[_KEY] = {
            "epoch": watch.epoch,
            "steps": progress.steps,
            "is_over": is_over,
            "epoch_has_ended": is_over and watch.has_ended,
            "samples_a_step": self._samples_a_step(),
            "evaluations": list(getattr(self, "_eval_dataloaders", ())),
        }
        return state

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        """The epoch and its batches so far. The Trainer guesses epoch 0 for all data without a length."""
        guess = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        self._stoker_state, self._has_restored_generators, self._step_start = None, False, None
        if resume_from_checkpoint is None or self.stoker_loader is None:
            return guess
        if self.args.ignore_data_skip:
            checkpoints.warn_inexact("ignore_data_skip=True starts the epoch again. Stoker does not need it.")
            return guess
        state = self._stoker_state = accelerate.read(resume_from_checkpoint, 0, self.args.process_index)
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

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        self._epoch_watch.epoch = kwargs["epoch"]
        state, self._stoker_state = self._stoker_state, None
        if state is not None and self.stoker_loader is not None:
            self.stoker_loader.load_state_dict(state)
            for key in state[_KEY]["evaluations"]:
                # Persistent workers draw their seed from the trainer's generator only when they start.
                evaluation: Any = self.get_eval_dataloader(None if key == "eval" else key)
                iter(evaluation.base_dataloader)
            # The Trainer does this after it has fetched the first batches, which may draw from them.
            self._load_rng_state(kwargs["resume_from_checkpoint"])
            self._has_restored_generators = True
        super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._has_restored_generators:
            super()._load_rng_state(checkpoint)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The Trainer's own skips batches with a loader of torch's."""
        if isinstance(dataloader, PreparedLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _samples_a_step(self) -> int:
        return int(self._train_batch_size * self.args.world_size)


def _shuffle_by_seed(batch_sampler: Any, seed: int) -> None:
    batches = getattr(batch_sampler, "batch_sampler", batch_sampler)  # inside Accelerate's sharding
    sampler: Any = getattr(batches, "sampler", None)
    is_shuffle = type(sampler) in (RandomSampler, SeedableRandomSampler) and not sampler.replacement
    if is_shuffle and len(sampler) == len(sampler.data_source):
        batches.sampler = SeededShuffle(sampler.data_source, seed)
