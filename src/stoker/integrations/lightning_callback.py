"""The callback for Lightning's Trainer, apart from the base class, which differs between its two packages.

It imports the rest of Stoker only once it meets a loader or a checkpoint of Stoker's.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stoker._compat import lightning as compat
from stoker.integrations import require_lightning

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from stoker.integrations.lightning_resume import Resume
    from stoker.integrations.lightning_save import Saver

KEY = "stoker"  # in a checkpoint
_RUN = "_stoker_run"  # an attribute of the trainer


def is_stokers(loader: object) -> bool:
    """Whether it is a `stoker.DataLoader`, without importing that."""
    return isinstance(loader, getattr(sys.modules.get("stoker.loader.data_loader"), "DataLoader", ()))


def is_pipeline(loader: object) -> bool:
    return isinstance(loader, getattr(sys.modules.get("stoker.pipeline.api"), "Pipeline", ()))


class CallbackBase:
    """Passes Lightning's events on to the trainer's `_Run`.

    It keeps nothing of a run itself: Lightning adds it to the user's own list, which trainers may share.
    """

    package: str
    is_automatic = False  # added by the entry point, so it gives way to one of the user's

    def __init__(self, *, strict: bool = True) -> None:
        if not self.is_automatic:
            _check_lightning(self.package)
        self.strict = strict

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        callbacks = [each for each in vars(trainer)["callbacks"] if isinstance(each, CallbackBase)]
        if self is not min(callbacks, key=lambda each: each.is_automatic, default=self):
            return
        if stage == "fit" or not self._run(trainer):
            vars(trainer)[_RUN] = _Run(trainer, self)
        compat.wrap_loader_preparation(trainer, vars(trainer)[_RUN].prepare)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if (run := self._run(trainer)) and trainer.state.fn == "fit":
            run.load(checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if run := self._run(trainer):
            run.start()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        if saver := self._saver(trainer):
            saver.marks.update_starts(optimizer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if saver := self._saver(trainer):
            saver.step_ends()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if saver := self._saver(trainer):
            saver.marks.validation_ends()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if (saver := self._saver(trainer)) and saver.has_started:
            checkpoint[KEY] = saver.save(checkpoint)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if saver := self._saver(trainer):
            saver.stop()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")  # Lightning does not after an exception

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if run := self._run(trainer):
            run.close()

    def _run(self, trainer: Trainer) -> _Run | None:
        run: _Run | None = vars(trainer).get(_RUN)
        return run if run and run.callback is self else None

    def _saver(self, trainer: Trainer) -> Saver | None:
        run = self._run(trainer)
        return run.saver if run else None


class _Run:
    """A trainer's latest `fit`, and the calls that follow it. A pickled trainer has none."""

    def __init__(self, trainer: Trainer, callback: CallbackBase) -> None:
        self._trainer, self.callback = trainer, callback
        self.saver: Saver | None = None  # once `fit` has turned out to use Stoker
        self._prepared: weakref.WeakSet[Any] = weakref.WeakSet()
        self._given: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by rebuilt loader
        self._resume: Resume | None = None  # from loading a checkpoint until training goes on
        self._counters: dict[str, Any] | None = None  # of a checkpoint that was written without the callback

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def prepare(self, given: Any, prepare: Callable[[], Any], stage: str | None) -> Any:
        if is_stokers(given) or is_pipeline(given):
            self._activate()
        if not is_stokers(given):
            return prepare()
        from stoker.integrations import lightning_padding, loaders

        loaders.shard_like(loaders.self_sharding(given), self._trainer.distributed_sampler_kwargs)
        is_ready = (loaders.is_sharded(given.sampler) or loaders.has_own_share(given)) and stage != "predict"
        loader = given if is_ready else loaders.repaired(prepare(), given)
        loaders.share_drawn_seed(loader, self._trainer.world_size)
        lightning_padding.follow(self._trainer, loader, given)
        self._prepared.add(loader)
        if loader is not given:
            self._given[loader] = given
        return loader

    def load(self, checkpoint: dict[str, Any]) -> None:
        # The Tuner loads checkpoints too, before or during training, and puts the loops back by itself.
        if self.saver and self.saver.has_started:
            return
        counters = compat.counters_in(checkpoint)
        if KEY not in checkpoint:
            self._counters = counters or self._counters
            return
        self._activate()
        from stoker.integrations.lightning_resume import Resume

        if counters:
            self._resume = Resume(self._trainer, counters, checkpoint[KEY], strict=self.callback.strict)

    def start(self) -> None:
        if self.saver is None:
            if any(map(is_stokers, _leaves(self._trainer.train_dataloader))):
                _check_lightning(self.callback.package)  # `prepare` was not called, for lack of a name
            return
        resume, self._resume = self._resume, None
        self.saver.start()
        if resume:
            resume.restore(self.saver.marks, self._given)

    def close(self) -> None:
        if self.saver:
            self.saver.stop()
        compat.remove_hooks(self._trainer)
        for loader in list(self._prepared):
            loader.close()

    def _activate(self) -> None:
        _check_lightning(self.callback.package)
        if self.saver is None and self._trainer.state.fn == "fit":
            from stoker.integrations.lightning_save import Saver

            self.saver = Saver(self._trainer, self.callback.package)
            compat.call_before(self._trainer, "reading counters", self._load_foreign)

    def _load_foreign(self) -> None:
        from stoker.integrations.lightning_marks import has_training_loader
        from stoker.integrations.lightning_resume import Resume

        counters, self._counters = self._counters, None
        if counters and has_training_loader(self._trainer):
            self._resume = Resume(self._trainer, counters, None, strict=self.callback.strict)


def _check_lightning(package: str) -> None:
    require_lightning(package)
    compat.check_names(package)


def _leaves(loaders: Any) -> list[Any]:
    if isinstance(loaders, (dict, list, tuple)):
        inner = loaders.values() if isinstance(loaders, dict) else loaders
        return [leaf for each in inner for leaf in _leaves(each)]
    return [loaders]
