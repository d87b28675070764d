"""What Stoker needs of the Trainer of transformers beyond its documented names."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from stoker._compat.names import require_names

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object


_NAMES = {
    "trainer:Trainer": "_init_training_state _load_rng_state _save_rng_state _train_batch_size "
    "get_batch_samples get_resumed_dataloader get_sp_size set_initial_training_values"
}


def check_names() -> None:
    require_names("transformers", _NAMES)


class TrainerHooks(Trainer):
    """A base to put before `Trainer`, which turns its private methods into two hooks.

    The hooks' names have a prefix, since users' subclasses share their namespace.
    """

    _is_rng_state_loaded = False

    def _stoker_start(self) -> tuple[int, int] | None:
        """The epoch that `train()` starts in, and its batches so far. None leaves that to the Trainer."""
        raise NotImplementedError

    def _stoker_saving(self, folder: str) -> AbstractContextManager[None]:
        """Around the saving of the RNG state: on every rank, and before older checkpoints are deleted."""
        raise NotImplementedError

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        self._is_rng_state_loaded = False
        guess = super()._init_training_state(*args, **kwargs)
        return self._stoker_start() or guess

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._is_rng_state_loaded:
            super()._load_rng_state(checkpoint)

    def _save_rng_state(self, output_dir: str) -> None:
        with self._stoker_saving(output_dir):
            super()._save_rng_state(output_dir)


def load_rng_state_now(trainer: TrainerHooks, checkpoint: str | None) -> None:
    """And not again after the first fetch, which is when the Trainer does."""
    trainer._load_rng_state(checkpoint)
    trainer._is_rng_state_loaded = True


def train_batch_size(trainer: Trainer) -> int:
    """Of one rank, and as `auto_find_batch_size` has left it."""
    return int(trainer._train_batch_size)


def kept_evaluations(trainer: Trainer) -> list[str]:
    """The names of the evaluation loaders that the Trainer keeps for their persistent workers."""
    return list(getattr(trainer, "_eval_dataloaders", ()))


def start_evaluation_workers(trainer: Trainer, name: str) -> None:
    wrapper: Any = trainer.get_eval_dataloader(None if name == "eval" else name)
    iter(wrapper.base_dataloader)
