"""A loader's job for a `Stream`, as it runs in one worker."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from stoker.call_context import Context
from stoker.engine.protocol import Result
from stoker.fetch.batch import is_for_trainer, refusal
from stoker.fetch.messages import BatchMeta
from stoker.fetch.runner import LoaderRunner
from stoker.state.progress import WorkerState
from stoker.stream import samples
from stoker.stream.tasks import BatchTask, ChunkTask, ReadTask
from stoker.stream.worker import StreamWorker, call_seeded, describe


class ChunkRunner(LoaderRunner):
    """Adds a loader's seeding, collation and measurements to a `StreamWorker`."""

    _worker: StreamWorker | None = None

    def go_to(self, state: WorkerState, *, load: bool) -> None:
        if self._worker and self.epoch.keeps_readers:
            return
        self.close()
        env = self.env
        encode: Any = partial(samples.encode, peer=env.peer, arena=env.arena) if env.own_process else list
        self._worker = StreamWorker(
            self.dataset, self._call_seeded, self.status, self.config.on_error, encode
        )

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    def run(self, payload: ReadTask | ChunkTask | BatchTask, deaths: int) -> Result:
        worker, started, probe = self._worker, time.monotonic(), self.probe
        assert worker is not None
        self.collate_seconds = self.transform_seconds = 0.0
        worker.where, worker.bad, self._count = "", [], 0
        work: Callable[[Any], Any] = partial(self._attempt, worker)
        result = Result()
        try:
            result.value = probe.measure(work, payload) if started >= probe.measure_at else work(payload)
            if self.inner.follow_changes() and type(payload) is not ReadTask:
                result.value = work(payload)  # it has made a generator, which was not seeded
            if self.epoch.draw_check and type(payload) is BatchTask:
                self.epoch.draw_check.finish()
        except BaseException as error:
            if isinstance(error, SystemExit) if self.env.own_process else is_for_trainer(error):
                raise
            self.collator.discard()
            result.value, result.error = None, error
            result.where = worker.where or describe(self.dataset, payload)
        fetch = time.monotonic() - started - self.collate_seconds - self.transform_seconds
        result.timings = (self._count, fetch, self.collate_seconds, self.transform_seconds)
        is_empty = type(payload) is BatchTask and result.error is None and not self._count
        readings = probe.finish_batch(0.0, 0)[1]
        result.meta = BatchMeta(is_empty=is_empty, readings=readings, bad=tuple(worker.bad))
        return result

    def _attempt(self, worker: StreamWorker, task: ReadTask | ChunkTask | BatchTask) -> Any:
        if isinstance(task, ReadTask):
            return worker.read(task)
        if isinstance(task, ChunkTask):
            return worker.process(task)
        good = worker.transform(task, self.epoch.epoch, self.collator if self.has_stock_collate else None)
        self._count = len(good)
        if not good and (self.config.replicas > 1 or self.config.on_error == "replace"):
            raise refusal(worker.bad[-1].failure.rebuild(), "the whole batch is bad, and cannot be left out")
        if not good:
            return None
        context = self.context(task.number, task.partitions[0], task.indices[0])
        finish = partial(self.finish, context=context, started=0.0)
        return self._call_seeded(context, finish, good if self.config.is_batched else good[0])

    def _call_seeded(self, context: Context, function: Callable[[Any], Any], argument: Any) -> Any:
        env = self.env
        context.worker_id, context.num_workers = env.worker_id, env.num_workers
        context.cache_use = self.probe.cache_use
        return call_seeded(context, function, argument, self.randomness, self.inner, is_copy=env.own_process)
