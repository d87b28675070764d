"""What Stoker needs of the Trainer of transformers beyond its documented names."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object


class TrainerHooks(Trainer):
    """A base to put before `Trainer`, which turns its private methods into three hooks.

    The hooks' names have a prefix, since users' subclasses share their namespace.
    """

    _is_rng_state_loaded = False

    def _stoker_start(self, guess: tuple[int, int], checkpoint: str | None) -> tuple[int, int]:
        """The epoch that `train()` starts in, and its batches so far. `guess` is the Trainer's answer."""
        raise NotImplementedError

    def _stoker_before_epoch(self) -> bool:
        """Return True to have the checkpoint's RNG state loaded now, and not after the first fetch."""
        raise NotImplementedError

    def _stoker_saving(self, folder: str) -> AbstractContextManager[None]:
        """Around the saving of the RNG state: on every rank, and before older checkpoints are deleted."""
        raise NotImplementedError

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        self._is_rng_state_loaded = False
        guess = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        return self._stoker_start(guess, resume_from_checkpoint)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._stoker_before_epoch():
            self._load_rng_state(kwargs["resume_from_checkpoint"])
            self._is_rng_state_loaded = True
        super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._is_rng_state_loaded:
            super()._load_rng_state(checkpoint)

    def _save_rng_state(self, output_dir: str) -> None:
        with self._stoker_saving(output_dir):
            super()._save_rng_state(output_dir)


def train_batch_size(trainer: Trainer) -> int:
    """Of one rank, and as `auto_find_batch_size` has left it."""
    return int(trainer._train_batch_size)


def kept_evaluations(trainer: Trainer) -> list[str]:
    """The names of the evaluation loaders that the Trainer keeps for their persistent workers."""
    return list(getattr(trainer, "_eval_dataloaders", ()))


def start_evaluation_workers(trainer: Trainer, name: str) -> None:
    wrapper: Any = trainer.get_eval_dataloader(None if name == "eval" else name)
    iter(wrapper.base_dataloader)
