"""One training under the Trainer of transformers: its restoring, and its state at each save."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from transformers import TrainerCallback

from stoker import global_rng
from stoker._compat import transformers as compat
from stoker.device import rng
from stoker.global_rng import RngStates
from stoker.integrations import accelerate_files as files
from stoker.integrations import buffers
from stoker.integrations.accelerate_loader import PreparedLoader
from stoker.integrations.gradients import Gradients
from stoker.integrations.transformers_start import KEY, WAY_OUT, Shape, find_start


class _StepStart(NamedTuple):
    """The run before a training step's fetch. `enable_jit_checkpoint` may save inside the step."""

    global_step: int
    state: dict[str, Any]
    rng_states: RngStates
    buffers: buffers.BufferCopy | None
    gradients: Gradients | None


class TrainerRun(TrainerCallback):
    """A callback that follows one training. It comes last, so the others draw before the RNG state is loaded.

    Attributes:
        start: Where it goes on, if it is resumed.
    """

    def __init__(self, trainer: Any, loader: PreparedLoader, shape: Shape, checkpoint: str | None) -> None:
        self._trainer, self._loader, self._shape, self._checkpoint = trainer, loader, shape, checkpoint
        self._ignores_data_skip = trainer.args.ignore_data_skip
        start = self.start = find_start(loader, checkpoint, shape, trainer.args) if checkpoint else None
        self._epoch, self._has_begun, self._has_ended = start.epoch if start else 0, False, False
        self._updates = start.batches // trainer.args.gradient_accumulation_steps if start else 0
        self._skipped = start.skipped if start else 0
        self._split = _SplitBatches(loader) if shape.is_split else None
        self._buffers: buffers.BufferCopier | None = None
        self._step: _StepStart | None = None
        self._are_padding: deque[bool] = deque()  # of the batches that are fetched and not yet trained on

    def on_epoch_begin(self, args: Any, *_: Any, **__: Any) -> None:
        if self._has_begun:
            self._epoch, self._updates, self._has_ended = self._epoch + 1, 0, False
        elif self.start and self.start.state:
            self._restore(self.start.state)
            # Or the Trainer would count from 0. It is put back as soon as the Trainer has read it.
            args.ignore_data_skip &= not self.start.batches
        self._has_begun = True
        self._buffers = buffers.BufferCopier(self._trainer.model) if args.enable_jit_checkpoint else None

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._has_ended = True

    def position_was_read(self) -> None:
        self._trainer.args.ignore_data_skip = self._ignores_data_skip

    def _restore(self, state: dict[str, Any]) -> None:
        trainer, saved, folder = self._trainer, state[KEY], str(self._checkpoint)
        self._loader.load_state_dict(state)
        buffers.restore(trainer.model, saved.get("buffers", {}))
        strict = not trainer.args.ignore_data_skip
        files.load_gradients(trainer.accelerator, [trainer.model], folder, state, WAY_OUT, strict=strict)
        if self._split:
            self._split.loaded = saved.get("split")
        # Persistent workers draw their seed from the trainer's RNG only when they start.
        for name in saved["evaluations"]:
            compat.start_evaluation_workers(trainer, name)
        compat.load_rng_state_now(trainer, folder)  # the first batches may draw from it

    def before_fetch(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Before the batches of an optimizer step. Returns what to take them from."""
        trainer = self._trainer
        if self._split:
            batches = self._split.follow(batches)
        if self._skipped:
            _discard(batches, self._skipped)
            self._skipped = 0
        if self._buffers:
            rng_states, copied = rng.capture(trainer.args.device), self._buffers.copy()
            self._step = _StepStart(
                trainer.state.global_step, self._state(), rng_states, copied, self._carried_gradients()
            )
        self._updates += 1
        self._are_padding.clear()
        return self._noting_padding(batches) if self._loader.base_dataloader.uneven == "pad" else batches

    def _noting_padding(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._are_padding.append(self._loader.padding_flag.held)
            yield batch

    def show_padding(self) -> None:
        """Before each batch's step, since the Trainer fetches all of an optimizer step's batches first."""
        if self._are_padding:
            self._loader.padding_flag.held = self._are_padding.popleft()

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self.show_padding()

    def no_step_follows(self) -> None:
        self._step = None

    @contextmanager
    def saving(self, folder: str) -> Iterator[None]:
        """Around the Trainer's saving of the RNG state. A step that is under way is done again on resume."""
        trainer, args, step = self._trainer, self._trainer.args, self._step
        if step and step.global_step == trainer.state.global_step:
            with rng.preserved(args.device):
                rng.restore(step.rng_states, args.device)
                yield
            state, carried = step.state, step.gradients
            if step.buffers:
                state[KEY] |= {"buffers": step.buffers.state(), "problems": step.buffers.problems()}
        else:
            yield
            state, carried = self._state(), self._carried_gradients()
        state |= files.save_gradients(trainer.accelerator, carried, folder)
        files.save_state(state, folder, 0, args.process_index)

    def _carried_gradients(self) -> Gradients | None:
        """Before 5.27, the Trainer carries those of a stream's last batches into the next epoch."""
        return files.pending_gradients(self._trainer.accelerator, [self._trainer.model])

    def _state(self) -> dict[str, Any]:
        trainer, loader, own = self._trainer, self._loader, {}
        # A callback can end an epoch, and filling a step can take the Trainer past the end of a stream.
        is_over = self._has_ended and not trainer.control.should_training_stop
        if self._split:
            state, own["split"] = self._split.state()
            epoch, steps = self._epoch, self._updates * trainer.args.gradient_accumulation_steps
        else:
            is_past_end = loader.last_event == "end"
            epoch, steps = loader.epoch - is_past_end, loader.batches_done
            is_over |= is_past_end or loader.position.is_at_end
            state = loader.state_after(epoch) if is_over else loader.state_dict()
        state[KEY] = {
            **own,
            "epoch": epoch,
            "steps": steps,
            "is_over": is_over,
            "epoch_has_ended": is_over and self._has_ended,
            "samples_a_step": self._shape.samples_a_step,
            "updates_an_epoch": self._shape.updates,
            "extra_steps": self.start.extra_steps if self.start else 0,
            "evaluations": compat.kept_evaluations(trainer),
        }
        return state


class _SplitBatches:
    """Follows DeepSpeed's adapter for sequence parallelism, which makes several batches out of each one.

    A state is the loader's before its latest batch, with the count of the adapter's batches since.
    """

    def __init__(self, loader: PreparedLoader) -> None:
        self._loader = loader
        self._before: tuple[dict[str, Any], RngStates] | None = None
        self._given = 0
        self.loaded: dict[str, Any] | None = None  # this object's state, until the next fetch

    def follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The same batches, from after those that a loaded state had given."""
        followed, loaded, self.loaded = self._counted(batches), self.loaded, None
        if loaded:
            with global_rng.preserved():
                global_rng.restore(loaded["generators"])
                _discard(followed, loaded["given"])
        return followed

    def state(self) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """The loader's, and this object's."""
        if self._before is None:
            return self._loader.state_dict(), self.loaded
        return dict(self._before[0]), {"given": self._given, "generators": self._before[1]}

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        loader = self._loader
        while True:
            before, place = (loader.state_dict(), global_rng.capture()), (loader.epoch, loader.batches_done)
            try:
                batch = next(batches)
            except StopIteration:
                self._before = None
                return
            if place != (loader.epoch, loader.batches_done):
                self._before, self._given = before, 0
            self._given += 1
            yield batch


def _discard(batches: Iterator[Any], count: int) -> None:
    deque(islice(batches, count), maxlen=0)
