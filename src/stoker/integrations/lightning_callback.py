"""The callback for Lightning's Trainer, apart from the base class, which differs between its two packages.

It imports the rest of Stoker only once it meets a loader or a checkpoint of Stoker's.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from stoker._compat import lightning as compat
from stoker.integrations import require_lightning

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from stoker.integrations.lightning_resume import Resume
    from stoker.integrations.lightning_save import Saver

KEY = "stoker"  # in a checkpoint


def is_stokers(loader: object) -> bool:
    """Whether it is a `stoker.DataLoader`, without importing that."""
    return isinstance(loader, getattr(sys.modules.get("stoker.loader.data_loader"), "DataLoader", ()))


def is_pipeline(loader: object) -> bool:
    return isinstance(loader, getattr(sys.modules.get("stoker.pipeline.api"), "Pipeline", ()))


class CallbackBase:
    """Passes Lightning's events on to a `Saver` and a `Resume`."""

    package: str
    is_automatic = False  # added by the entry point, so it gives way to one of the user's

    def __init__(self, *, strict: bool = True) -> None:
        if not self.is_automatic:
            self._check_lightning()
        self.strict = strict
        self._forget_runs()

    def __getstate__(self) -> dict[str, Any]:
        return {"strict": self.strict}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.strict = state["strict"]
        self._forget_runs()

    def _forget_runs(self) -> None:
        self._is_active = False
        self._prepared: weakref.WeakSet[Any] = weakref.WeakSet()
        self._saver: Saver | None = None  # of the latest fit, if it has a loader of Stoker's
        self._resume: Resume | None = None  # from loading a checkpoint until training goes on
        self._counters: dict[str, Any] | None = None  # of a checkpoint that was written without the callback

    def _check_lightning(self) -> None:
        require_lightning(self.package)
        compat.check_names(self.package)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._forget_runs()
        callbacks = [each for each in vars(trainer)["callbacks"] if isinstance(each, CallbackBase)]
        self._is_active = self is min(callbacks, key=lambda each: each.is_automatic, default=self)
        if self._is_active:
            compat.wrap_loader_preparation(trainer, partial(self._prepare, trainer))

    def _prepare(self, trainer: Trainer, given: Any, prepare: Callable[[], Any], stage: str | None) -> Any:
        if is_stokers(given) or is_pipeline(given):
            self._join(trainer)
        if not is_stokers(given):
            return prepare()
        from stoker.integrations import loaders

        is_ready = loaders.is_sharded(given.sampler) and stage != "predict"
        loader = given if is_ready else loaders.repaired(prepare(), given)
        self._prepared.add(loader)
        return loader

    def _join(self, trainer: Trainer) -> None:
        """The run has turned out to use Stoker."""
        self._check_lightning()
        if self._saver is None and trainer.state.fn == "fit":
            from stoker.integrations.lightning_save import Saver

            self._saver = Saver(trainer, self.package)
            compat.call_before(trainer, "start", partial(self._before_start, trainer))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # The Tuner loads checkpoints too, before or during training, and puts the loops back by itself.
        is_training = self._saver is not None and self._saver.has_started
        if not self._is_active or trainer.state.fn != "fit" or is_training:
            return
        if KEY in checkpoint:
            self._join(trainer)
        counters = compat.counters_in(checkpoint)
        if counters and KEY in checkpoint:
            from stoker.integrations.lightning_resume import Resume

            self._resume = Resume(trainer, counters, checkpoint[KEY], strict=self.strict)
        elif counters:
            self._counters = counters

    def _before_start(self, trainer: Trainer) -> None:
        from stoker.integrations.lightning_marks import has_training_loader
        from stoker.integrations.lightning_resume import Resume

        counters, self._counters = self._counters, None
        if counters and has_training_loader(trainer):
            self._resume = Resume(trainer, counters, None, strict=self.strict)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if (
            self._is_active
            and self._saver is None
            and any(map(is_stokers, _leaves(trainer.train_dataloader)))
        ):
            self._check_lightning()  # `setup` could not see the loaders, for lack of a name
        resume, self._resume = self._resume, None
        if self._saver:
            self._saver.start()
            if resume:
                resume.restore(self._saver.marks)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        if self._saver:
            self._saver.marks.update_starts(optimizer)

    def on_train_batch_end(self, *_: Any) -> None:
        if self._saver:
            self._saver.step_ends()

    def on_validation_end(self, *_: Any) -> None:
        if self._saver:
            self._saver.marks.validation_ends()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._saver and self._saver.has_started:
            checkpoint[KEY] = self._saver.save(checkpoint)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._saver:
            self._saver.stop()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")  # Lightning does not after an exception

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if self._saver:
            self._saver.stop()
        if self._is_active:
            compat.remove_hooks(trainer)
        for loader in list(self._prepared):
            loader.close()


def _leaves(loaders: Any) -> list[Any]:
    if isinstance(loaders, (dict, list, tuple)):
        inner = loaders.values() if isinstance(loaders, dict) else loaders
        return [leaf for each in inner for leaf in _leaves(each)]
    return [loaders]
