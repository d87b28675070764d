"""Where a loader stands: its latest pass, or a state that waits for the next `next()`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from stoker.errors import StateMismatch, StokerError
from stoker.fetch import hugging_face
from stoker.fetch.failure import with_message
from stoker.loader import own_dataset
from stoker.loader.config import Config
from stoker.loader.epochs import Epochs
from stoker.loader.fitting import fit
from stoker.loader.plans import IndexPlan, StreamPlan
from stoker.loader.seeds import Seeds
from stoker.order import checkpoint, generators
from stoker.order.checkpoint import Checkpoint
from stoker.order.dataset_epoch import shown_epoch
from stoker.order.lanes import Lane, Snapshot
from stoker.order.ledger import Ledger, Mark
from stoker.order.sampled import SampledBatches
from stoker.order.stored import Frozen
from stoker.order.warn import warn_user

logger = logging.getLogger("stoker")


@dataclass
class Record:
    """One pass. It holds no worker, so keeping it for `state_dict()` keeps none alive."""

    config: Config
    opening: Checkpoint
    ledger: Ledger
    sampled: SampledBatches | None
    plan: IndexPlan | StreamPlan
    seen_epoch: tuple[int | None, int | None] = (None, None)  # as set when the last batch was received
    settled_lanes: tuple[Lane, ...] | None = None  # after what was in flight when the trainer left

    @property
    def lanes(self) -> tuple[Lane, ...]:
        return self.settled_lanes or self.ledger.mark.lanes

    def checkpoint(self, lag: int) -> Checkpoint:
        config, mark = self.config, self.ledger.ago(lag)
        is_inline = not config.workers and config.device is None
        if (
            is_inline
            and config.is_stateful
            and not lag
            and mark is not self.opening.mark
            and self.plan.is_at_rest
        ):
            mark = mark._replace(lanes=(own_dataset.up_to_date(mark.lanes[0], config),))
        reading, mark = self.sampled.reading(mark) if self.sampled else (None, mark)
        private = _private_states(config)
        return replace(self.opening, mark=mark, reading=reading, generators=private, template=self.template)

    @cached_property
    def template(self) -> Frozen | None:
        """Asked for only by a trainer that saves, and once a pass, since it may be large."""
        return self.opening.template or own_dataset.template_state(self.config)


@dataclass
class History:
    epochs: Epochs = field(default_factory=Epochs)
    record: Record | None = None
    pending: Checkpoint | None = None
    strict: bool = True  # of the pending state
    drawn: Seeds | None = None  # for an iterator that has not opened its pass yet
    loaded_samplers: tuple[Frozen, ...] = ()  # every state that the latest load gives the samplers
    samplers_hide_load: bool = False  # they show a loaded state only once they are iterated
    dataset_shows_load: bool = False  # the one that is read in this process
    has_unsaved_state: bool = False
    has_warned_of_replay: bool = False

    @property
    def mark(self) -> Mark:
        return self.pending.mark if self.pending else self.record.ledger.mark if self.record else Mark()

    @property
    def resumed_at_end(self) -> bool:
        """The latest pass loaded a stream's state and had nothing left to read, so the next one meets it."""
        return bool(self.record and any(lane.snapshot.drained for lane in self.record.opening.mark.lanes))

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
            config, saved = record.config, record.checkpoint(lag)
        else:
            config = configure()
            is_resuming = self.resumes(config) and not as_finished
            saved = self.pending if self.pending and is_resuming else self.between_epochs(config)
            if saved is not self.pending:
                saved.template = own_dataset.template_state(config)
        if config.avoids_own_state and not self.has_warned_of_replay:
            self.has_warned_of_replay = True
            warn_user(
                "The state of a shuffled Hugging Face stream leaves out its shuffle buffer, so Stoker does "
                "not use it: a resume replays the epoch so far. Pass snapshot_every_n_steps=None to say so."
            )
        return checkpoint.to_state(saved, config.rank)

    def between_epochs(self, config: Config) -> Checkpoint:
        """The point from which the next pass starts."""
        source, epochs = config.source, self.epochs
        seeds = self.drawn or self.kept_seeds(config)
        mark = self.mark
        hidden = self.pending.sampler_states if self.pending and self.samplers_hide_load else None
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
            sampler_states=hidden or source.states(),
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

    def follow(self, record: Record) -> None:
        """Of several open passes, the state describes the one that the trainer last took from."""
        self.record, self.drawn = record, None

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
            warn_user("\n".join([*map(str, problems), outcome]))
        return fitted

    def load(self, saved: Checkpoint, config: Config, *, strict: bool) -> None:
        with self.epochs.kept_ahead(saved, config.source, config.dataset):
            self._load_objects(saved, config)
        self.epochs.restore(saved, config.source, config.dataset)
        for generator, state in zip(config.source.generators, saved.generators, strict=False):
            generators.set_torch_state(generator, state)
        self.pending, self.strict, self.record, self.drawn = saved, strict, None, None
        stateless = [lane for lane in saved.mark.lanes if not lane.snapshot.state and not lane.ended]
        replayed = sum(lane.count - lane.snapshot.count for lane in stateless)
        if replayed:
            logger.warning(
                "Resuming by loading %d batches again and discarding them, as the stream has no saved state.",
                replayed,
            )

    def _load_objects(self, saved: Checkpoint, config: Config) -> None:
        source, states, anchor = config.source, saved.sampler_states, saved.mark.anchor
        present = source.states() if states else None
        try:
            source.load_states(states)
            self.dataset_shows_load = own_dataset.restore(saved, config)
        except Exception:
            source.load_states(present)
            raise
        self.samplers_hide_load = states is not None and source.states() == present != states
        loaded = (states, saved.reading and saved.reading.opening[1], anchor and anchor.state)
        self.loaded_samplers = tuple(state for state in loaded if state)

    def _is_inside(self, record: Record) -> bool:
        return not record.ledger.finished and record.seen_epoch == self.epoch_as_set(record.config)

    def _carried_lanes(self, config: Config) -> tuple[Lane, ...]:
        """What the next pass inherits: the state of a dataset, and of workers, that outlive a pass."""
        pending = self.pending
        loaded = pending.mark.lanes if pending else ()
        is_trainers_own = own_dataset.is_read_here(config)
        if is_trainers_own and (self.dataset_shows_load or not (loaded or self.resumed_at_end)):
            return (Lane(Snapshot(state=own_dataset.live_state(config))),)
        if pending and loaded and not pending.is_open:
            return loaded
        if not (is_trainers_own or config.persistent):
            return ()
        keeps_state = not hugging_face.is_stream(config.dataset)  # each pass of those starts anew
        lanes = self.record.lanes if self.record else loaded
        return tuple(lane.carried_over(keeps_state=keeps_state) for lane in lanes)


def _private_states(config: Config) -> list[bytes]:
    return [generators.torch_state(generator) for generator in config.source.generators]
