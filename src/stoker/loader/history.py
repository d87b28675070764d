"""Where a loader stands: its latest pass, or a state that waits for the next `next()`."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from stoker.errors import StateMismatch, StokerError
from stoker.fetch import hugging_face
from stoker.fetch.failure import with_message
from stoker.loader.config import Config
from stoker.loader.epochs import Epochs, shown_epoch
from stoker.loader.fitting import fit
from stoker.loader.seeds import Seeds
from stoker.order import checkpoint, generators
from stoker.order.checkpoint import Checkpoint
from stoker.order.lanes import Lane, Snapshot
from stoker.order.ledger import Ledger, Mark
from stoker.order.sampled import SampledBatches
from stoker.order.stored import Frozen, freeze

logger = logging.getLogger("stoker")


@dataclass
class Record:
    """One pass. It holds no worker, so keeping it for `state_dict()` keeps none alive."""

    config: Config
    opening: Checkpoint
    ledger: Ledger
    sampled: SampledBatches | None
    seen_epoch: tuple[int | None, int | None] = (None, None)  # as set when the last batch was received
    settled_lanes: tuple[Lane, ...] | None = None  # after what was in flight when the trainer left

    @property
    def lanes(self) -> tuple[Lane, ...]:
        return self.settled_lanes or self.ledger.mark.lanes


@dataclass
class History:
    epochs: Epochs = field(default_factory=Epochs)
    record: Record | None = None
    pending: Checkpoint | None = None
    strict: bool = True  # of the pending state
    drawn: Seeds | None = None  # for an iterator that has not opened its pass yet
    has_unsaved_state: bool = False
    has_warned_of_replay: bool = False

    @property
    def mark(self) -> Mark:
        return self.pending.mark if self.pending else self.record.ledger.mark if self.record else Mark()

    def epoch_as_set(self, config: Config) -> tuple[int | None, int | None]:
        return config.source.epoch, self.epochs.asked

    def resumes(self, config: Config) -> bool:
        """The pending state is inside the epoch that comes next."""
        pending = self.pending
        if pending is None or not pending.is_open:
            return False
        is_same_epoch = self.epochs.named(config.source) in (None, pending.epoch)
        return is_same_epoch and pending.dataset_epoch in (None, shown_epoch(config.dataset))

    def state(
        self, configure: Callable[[], Config], lag: int, *, as_finished: bool = False
    ) -> dict[str, Any]:
        """With `as_finished`, the pass counts as over although the trainer has not seen its end."""
        if self.has_unsaved_state:
            raise StokerError(
                "The dataset that LazyDataset builds has a state, which the trainer could not know. "
                "Use its class as the factory, or leave out length=."
            )
        record = self.record if self.pending is None and self.drawn is None else None
        if record is None and lag:
            raise ValueError(f"lag={lag} reaches too far back: no batch of this pass has been received")
        if record and (lag or self._is_inside(record)) and not as_finished:
            config = record.config
            reading = record.sampled and record.sampled.reading()
            saved = replace(record.opening, mark=record.ledger.ago(lag), reading=reading)
            saved.generators = _private_states(config)
        else:
            config = configure()
            is_resuming = self.resumes(config) and not as_finished
            saved = self.pending if self.pending and is_resuming else self.between_epochs(config)
        if config.avoids_own_state and not self.has_warned_of_replay:
            self.has_warned_of_replay = True
            warnings.warn(
                "The state of a shuffled Hugging Face stream leaves out its shuffle buffer, so Stoker does not "
                "use it: a resume replays the epoch so far. Pass snapshot_every_n_steps=None to say so.",
                stacklevel=3,
            )
        return checkpoint.to_state(saved, config.rank)

    def between_epochs(self, config: Config) -> Checkpoint:
        """The point from which the next pass starts."""
        source, epochs = config.source, self.epochs
        seeds = self.drawn or self.kept_seeds(config)
        mark = self.mark
        return Checkpoint(
            config.data(),
            config.dealt(),
            config.place(),
            epoch=epochs.upcoming(source),
            pinned=any(shuffle.pinned for shuffle in source.seeded_shuffles),
            asked_epoch=epochs.asked,
            dataset_epoch=shown_epoch(config.dataset),
            last_epoch=epochs.last,
            mark=Mark(lanes=self._carried_lanes(config), errors=mark.errors, transform=mark.transform),
            base_seed=seeds.base,
            shared_seed=seeds.shared,
            sampler_states=source.states(),
            generators=_private_states(config),
            is_portable=config.is_portable,
        )

    def kept_seeds(self, config: Config) -> Seeds:
        """What the next pass does not have to draw."""
        pending = self.pending
        if pending and (not pending.is_open or self.resumes(config)):
            return Seeds(pending.base_seed, pending.shared_seed)
        last = pending or (self.record and self.record.opening)
        return Seeds(last.base_seed) if last and config.persistent else Seeds()

    def forget_workers(self) -> None:
        """The persistent workers were let go, so as in torch the next ones are seeded anew."""
        self.record = None

    def read(self, state: Mapping[str, Any], config: Config, *, strict: bool) -> Checkpoint | None:
        """Check a state, changing nothing. None if it is of no use."""
        try:
            saved = checkpoint.from_state(state, config.rank, lambda kind, text: with_message(kind, text, {}))
            fitted, problems = fit(saved, config)
        except StateMismatch as problem:
            fitted, problems = None, [problem]
        if problems and strict:
            raise StateMismatch("\n".join(map(str, problems)))
        if problems:
            outcome = "The resume will not be exact." if fitted else "Nothing was loaded."
            warnings.warn("\n".join([*map(str, problems), outcome]), stacklevel=3)
        return fitted

    def load(self, saved: Checkpoint, config: Config, *, strict: bool) -> None:
        present = config.source.states() if saved.sampler_states else None
        try:
            config.source.load_states(saved.sampler_states)
        except Exception:
            config.source.load_states(present)
            raise
        self.epochs.restore(saved, config.source, config.dataset)
        for generator, state in zip(config.source.generators, saved.generators, strict=False):
            generators.set_torch_state(generator, state)
        self.pending, self.strict, self.record, self.drawn = saved, strict, None, None
        replayed = sum(lane.count for lane in saved.mark.lanes if not lane.snapshot.state and not lane.ended)
        if replayed:
            logger.warning(
                "Resuming by loading %d batches again and discarding them, as the stream has no saved state.",
                replayed,
            )

    def _is_inside(self, record: Record) -> bool:
        return not record.ledger.finished and record.seen_epoch == self.epoch_as_set(record.config)

    def _carried_lanes(self, config: Config) -> tuple[Lane, ...]:
        """What the next pass inherits: the state of a dataset, and of workers, that outlive a pass."""
        pending = self.pending
        loaded = pending.mark.lanes if pending else ()
        if pending and loaded and not pending.is_open:
            return loaded
        is_trainers_own = config.is_stateful and config.shared_dataset is not None
        if is_trainers_own and not loaded:
            return (Lane(Snapshot(state=_live_state(config))),)
        if not (is_trainers_own or config.persistent):
            return ()
        keeps_state = not hugging_face.is_stream(config.dataset)  # each pass of those starts anew
        lanes = self.record.lanes if self.record else loaded
        return tuple(lane.carried_over(keeps_state=keeps_state) for lane in lanes)


def _live_state(config: Config) -> Frozen | None:
    dataset = config.shared_dataset
    if hugging_face.is_stream(dataset) or (config.is_stream and config.snapshot_every is None):
        return None
    return freeze({"dataset": dataset.state_dict()})


def _private_states(config: Config) -> list[bytes]:
    return [generators.torch_state(generator) for generator in config.source.generators]
