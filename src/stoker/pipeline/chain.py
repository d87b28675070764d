"""A source with its stages, and what is done to all of them at once."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

from stoker.diagnostics.bottleneck import explained
from stoker.diagnostics.counters import SLOWEST, ConsumerCounters
from stoker.diagnostics.stats import StageStats, Stats, share, stage_name
from stoker.pipeline.function_state import FunctionState, RngPolicy, take_turns
from stoker.pipeline.relay import Feed, Relay
from stoker.pipeline.source import Source
from stoker.pipeline.source_stage import SourceStage
from stoker.pipeline.stage import Items, PassContext, StageContext, StageCounters, StageSpec
from stoker.pipeline.stages import Batch
from stoker.pipeline.threaded import Prefetcher, ToDevice, across_thread
from stoker.resources import Closable, Deadline, this_process
from stoker.state.pipeline_format import Position, SourcePosition, function_states, layers

_SOURCE_NUMBER = -1  # in the key of `context().rng`


class OpenChain:
    """The stages of one pass, as they run."""

    def __init__(self, source_stage: SourceStage, current: PassContext) -> None:
        self.source_stage = source_stage
        self.items: Items = source_stage  # the last stage
        self.parts = current.parts  # the source's first
        self.parts.append(source_stage)
        self._pid = this_process.pid
        self.is_stopped = False

    def is_usable(self) -> bool:
        """Not once it is stopped, nor in a forked child, which lacks its threads."""
        return not self.is_stopped and (len(self.parts) == 1 or self._pid == this_process.pid)

    @property
    def was_waiting(self) -> bool:
        """After an interrupt: whether it came while nothing was under way on the consumer's thread."""
        return isinstance(self.items, Prefetcher) and bool(self.items.reader and self.items.reader.is_waiting)

    def close(self, timeout: float | None) -> bool:
        self.is_stopped, self.items = True, iter(())
        for part in reversed(self.parts):
            part.interrupt()
        return _close_all(self.parts[::-1], timeout)


class Chain:
    """A source and the stages after it, with all that they keep from one pass to the next."""

    def __init__(self, source: Source, specs: Sequence[StageSpec], *, is_seeded: bool = False) -> None:
        self.source, self.specs = source, specs
        self._policy = RngPolicy.SEEDED if is_seeded else RngPolicy.SAVED
        self.signature = [spec.signature for spec in specs if spec.is_keyed or spec.position_type]
        is_replayed = any(spec.replays for spec in specs)
        self.source_context = StageContext("source", _SOURCE_NUMBER, is_replayed, _items_per_output(specs))
        self.contexts: list[StageContext] = []
        for index, spec in enumerate(specs):
            number = sum(earlier.is_keyed for earlier in specs[:index])
            is_replayed = spec.replays_itself or any(later.replays for later in specs[index + 1 :])
            self.contexts.append(
                StageContext(spec.name, number, is_replayed, _items_per_output(specs[index + 1 :]))
            )
        self.all_contexts = [self.source_context, *self.contexts]

    @property
    def obstacle(self) -> str | None:
        """Why it cannot resume exactly."""
        for spec in self.specs:
            if spec.replays and self.source.is_unordered:
                return f"{spec.signature} must read some items again, but the source has in_order=False"
            if spec.obstacle:
                return spec.obstacle
        return None

    @property
    def limits_read_ahead(self) -> bool:
        """What is read ahead would be lost on leaving the pass, or would miss a change to a shared value."""
        functions = [context.function.inner.contents for context in self.all_contexts if context.function]
        return self.source.is_used_up or any(each.shared for each in (self.source.state.contents, *functions))

    def length(self) -> int:
        length = len(self.source.value)
        for spec in self.specs:
            length = spec.length(length)
        return length

    def look(self) -> None:
        """Between passes: find what the source and the functions hold."""
        self.source.look()
        for context, spec in zip(self.all_contexts, (None, *self.specs), strict=True):
            if context.function:
                context.function.look()
            elif spec:
                context.function = spec.function_state(self._policy)
            elif self.source.is_function:
                context.function = FunctionState(self.source.value, self._policy, skip_own_state=True)
        take_turns([context.function for context in self.all_contexts if context.function])

    def first_position(self, at_source: SourcePosition | None = None) -> Position:
        """Where a pass would start, with the user's objects as they are now."""
        position: Position = self.source_context.noted(at_source or self.source.first_position())
        for spec, context in zip(self.specs, self.contexts, strict=True):
            position = context.noted(spec.first_position(position, context))
        return position

    def fits(self, position: Position) -> bool:
        kinds = [SourcePosition, *(spec.position_type for spec in self.specs if spec.position_type)]
        return list(map(type, layers(position))) == kinds

    def restore(self, position: Position, *, abandon: bool = False, is_left: bool = False) -> None:
        """Put back the objects of the stages, but not the source. `is_left`: they gave this position."""
        inner = function_states(position)
        self.source_context.restore(inner.get(_SOURCE_NUMBER), is_left=is_left)
        for spec, context, own in self._at(position):
            spec.restore(own, context, abandon)
            context.restore(inner.get(context.number), is_left=is_left)

    def build(self, running: OpenChain, start: Position) -> None:
        """Connect the stages. Processes are forked here, before any thread of the pass is started."""
        items, device, feed, last = running.items, None, None, None
        relayed = self._relayed()
        for index, (spec, context, own) in enumerate(self._at(start)):
            if index in relayed:
                last = relayed[index]
                items = feed = Feed(items, self.all_contexts[index], device)
                for earlier in self.all_contexts[: index + 1]:
                    earlier.feeds_threads = True
            context.upstream_device = device
            items = spec.run(items, own, context)
            device = context.device or device
            if feed and index == last:
                relay = copy.copy(context)
                relay.upstream_device = device
                items = across_thread(
                    items, context.items_per_output, relay, StageCounters("relay"), partial(Relay, feed)
                )
        running.items = items

    def _relayed(self) -> dict[int, int]:
        """The runs of stages that take what is tied to the consumer's thread to others, as first: last."""
        runs: dict[int, int] = {}
        has_threads = any(spec.has_thread for spec in self.specs)
        first = 0 if has_threads and self.source.state.contents.is_tied else None
        for index, spec in enumerate(self.specs):
            if spec.is_tied:
                first = index + 1
            elif spec.has_thread and first is not None:
                runs[first] = index
        return runs

    def close(self, timeout: float | None) -> bool:
        """Stop what was kept from pass to pass."""
        has_stopped = _close_all([context.kept for context in self.contexts[::-1] if context.kept], timeout)
        for context in self.contexts:
            if has_stopped and context.device:
                context.device.close()
        return has_stopped

    def stats(self, consumer: ConsumerCounters) -> Stats:
        loop, counters = consumer.loop_seconds, [context.counters for context in self.all_contexts]
        pools = [each.workers for each in counters]
        devices = [context.device.counters for context in self.contexts if context.device]
        busy = [context.busy_seconds for context in self.all_contexts]
        stages = tuple(
            StageStats(
                each.name,
                each.items,
                each.num_workers,
                seconds,
                share(seconds, loop * max(1, each.num_workers)),
                each.put_seconds,
                each.get_seconds,
            )
            for each, seconds in zip(counters, busy, strict=True)
        )
        slow = [
            replace(entry, place=stage_name(number, each.name))
            for number, each in enumerate(counters)
            for entry in each.slowest.entries
        ]
        stats = Stats.of(
            consumer,
            consumer.batches,
            restarts=sum(pool.restarts for pool in pools),
            buffered_bytes=sum(pool.buffered_bytes for pool in pools),
            fetch_seconds=stages[0].busy_seconds,
            collate_seconds=sum(stage.busy_seconds for stage in stages if stage.name == Batch.name),
            device_seconds=sum(stage.busy_seconds for stage in stages if stage.name == ToDevice.name),
            device_copy_seconds=sum(each.copy_seconds for each in devices),
            device_wait_seconds=devices[-1].wait_seconds if devices else 0.0,
            worker_busy=tuple(
                share(pool.busy_seconds.get(worker, 0.0), loop)
                for pool, stage in zip(pools, stages, strict=True)
                for worker in range(stage.workers)
            ),
            stages=stages,
            slowest=tuple(sorted(slow, key=lambda entry: -entry.seconds)[:SLOWEST]),
        )
        return explained(stats)

    def _at(self, position: Position) -> Iterator[tuple[StageSpec, StageContext, Position]]:
        own, *later = layers(position)
        for spec, context in zip(self.specs, self.contexts, strict=True):
            own = later.pop(0) if spec.position_type else own
            yield spec, context, own


def _items_per_output(specs: Sequence[StageSpec]) -> int:
    """How many items these stages take for each that they give."""
    return reduce(lambda outputs, spec: spec.inputs_for(outputs), reversed(specs), 1)


def _close_all(parts: Sequence[Closable], timeout: float | None) -> bool:
    deadline = Deadline(timeout)
    stopped = [part.close(deadline.left()) for part in parts]
    return all(stopped)
